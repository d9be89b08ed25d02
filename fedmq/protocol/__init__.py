"""What travels on the wire: topics, messages, payloads and chunks. No I/O, no torch."""
