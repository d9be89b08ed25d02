"""The daemon on a device. Only its worker process imports torch."""
