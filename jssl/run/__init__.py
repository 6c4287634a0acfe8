"""A run from start to end: its config and stages, its work folder, and where it resumes."""
