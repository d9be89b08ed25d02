"""The server: its devices, their jobs, the run loop and the run folder."""
