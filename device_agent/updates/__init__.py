"""Installing signed updates beside what runs, and going back when they fail."""
