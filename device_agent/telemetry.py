"""How the machine is doing. A reading that it cannot give is left out."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from fedmq.concurrency import now
from fedmq.protocol.messages import Telemetry

_FRESH_SECONDS = 1


class Sensors:
    """Agents that share a machine share one of these, and with it each reading."""

    def __init__(self, worker_rss: Callable[[], int]) -> None:
        self._worker_rss = worker_rss
        self._last: Telemetry | None = None
        psutil.cpu_percent()  # Each call gives the load since the one before.

    def __call__(self) -> Telemetry:
        if self._last is None or now() - self._last.clock > _FRESH_SECONDS:
            readings: dict[str, Any] = {"worker_rss": self._worker_rss()}
            for read in (_load, _network, _temperature):
                with suppress(OSError, AttributeError, ValueError, psutil.Error):
                    readings.update(read())
            self._last = Telemetry(clock=now(), **readings)
        return self._last


def _load() -> dict[str, Any]:
    return {
        "cpu_percent": psutil.cpu_percent(),
        "memory_available": psutil.virtual_memory().available,
        "agent_rss": psutil.Process().memory_info().rss,
    }


def _network() -> dict[str, Any]:
    counters = psutil.net_io_counters()
    return (
        {"net_received": counters.bytes_recv, "net_sent": counters.bytes_sent} if counters else {}
    )


def _temperature() -> dict[str, Any]:
    sensors = psutil.sensors_temperatures().values()
    return {"temperature": float(max(one.current for sensor in sensors for one in sensor))}
