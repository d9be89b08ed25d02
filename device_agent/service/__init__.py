"""The agent and the server as systemd services."""
