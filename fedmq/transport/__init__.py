"""Moving messages and blobs: the bus, MQTT, transfers and a local broker. No torch."""
