"""The runtime on a virtual clock and an in-memory broker, with no sockets or processes."""
