"""Many agents in one process. Each has its own connection; they share one pool of workers."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from device_agent.agent import Agent
from device_agent.assignment import Resources
from device_agent.pool import WorkerPool
from device_agent.store import Store
from device_agent.telemetry import Sensors
from fedmq.executors import ThreadExecutor
from fedmq.protocol.topics import Topics
from fedmq.transport.address import Address
from fedmq.transport.mqtt import MqttBus


@asynccontextmanager
async def swarm(
    count: int, address: Address, topics: Topics, pool: WorkerPool, shards: Path | None = None
) -> AsyncIterator[list[Agent]]:
    """With `shards`, they read those where the server keeps them, as devices with the set would."""
    sensors = Sensors(lambda: pool.rss)
    with tempfile.TemporaryDirectory(prefix="fedmq-devices-") as scratch:
        async with ThreadExecutor() as disk:
            agents = []
            for name in (f"device-{number + 1}" for number in range(count)):
                resources = Resources(Store(Path(scratch, name), shards), pool, disk)
                agents.append(Agent(name, MqttBus(address), topics, resources, sensors))
            yield agents
