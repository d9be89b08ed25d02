"""Credentials, broker configuration and signed updates."""
