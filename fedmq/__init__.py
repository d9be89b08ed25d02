"""Federated learning on real edge devices, over MQTT."""

__version__ = "0.1.0"
