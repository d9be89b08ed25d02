"""Data sets, partitions, models and the local training loop. No MQTT."""
