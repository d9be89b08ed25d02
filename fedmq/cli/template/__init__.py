"""The files that `fedmq new` writes."""
