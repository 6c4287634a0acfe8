"""What the tasks that train an encoder share: its settings, its start, and what comes of it."""
