"""Making, signing and checking update bundles. No MQTT, and no installing."""
