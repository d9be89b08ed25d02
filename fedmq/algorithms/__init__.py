"""Algorithms, and the interface that they are written against. No MQTT."""

from fedmq.algorithms.averaging import Mean, average
from fedmq.algorithms.device import Device
from fedmq.algorithms.interface import Algorithm, Fleet, Missing, Offer, Reply

__all__ = ["Algorithm", "Device", "Fleet", "Mean", "Missing", "Offer", "Reply", "average"]
