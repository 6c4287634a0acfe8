"""The one step and the one loop that every task shares."""
