"""Wires one agent to a real broker, its state folder and its worker process."""

import os
from collections.abc import Sequence
from pathlib import Path

from device_agent.agent import Agent
from device_agent.assignment import Resources
from device_agent.pool import WorkerPool
from device_agent.store import Store
from device_agent.telemetry import Sensors
from fedmq.executors import ThreadExecutor
from fedmq.files import own_folder
from fedmq.security.access import resolve_access
from fedmq.security.roles import Role
from fedmq.sources import check_reference
from fedmq.transport.mqtt import MqttBus


def default_state_dir(name: str) -> Path:
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(base, "fedmq", name)


async def serve(
    name: str | None,
    *,
    broker: str | None,
    join: Path | None,
    prefix: str | None,
    data_dir: Path | None,
    state_dir: Path | None,
    threads: int | None,
    processor: str,
    allowed: Sequence[str],
) -> None:
    access = resolve_access(Role.DEVICE, broker=broker, join=join, prefix=prefix)
    name = access.device_name(name)
    folder = (state_dir or default_state_dir(name)).absolute()
    in_use = (
        f"Another agent is already running with the state folder {folder}; "
        f"give this one its own {'join file' if join else '--id'} and --state-dir."
    )
    with own_folder(folder, in_use):
        async with (
            ThreadExecutor() as disk,
            WorkerPool(1, threads=threads, processor=processor) as pool,
        ):
            resources = Resources(Store(folder), pool, disk, data_dir and data_dir.absolute())
            resources.allowed += map(check_reference, allowed)
            bus = MqttBus(access.address)
            await Agent(name, bus, access.topics, resources, Sensors(lambda: pool.rss)).run()
