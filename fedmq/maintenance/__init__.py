"""The operator's side of updates, restarts, logs and the doctor. No torch."""
