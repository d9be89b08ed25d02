"""How often each side repeats itself."""

SERVER_BEAT_SECONDS = 5
"""The server republishes its status, which is also how agents learn of it after a loss."""

TELEMETRY_SECONDS = 10

REPORTS_PER_TIMEOUT = 8
"""A device with a job reports this often within the timeout, so single losses do not matter."""
