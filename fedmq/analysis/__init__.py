"""Message logs to timelines, reports and the live view. `replay.read_runs` is the way in."""
