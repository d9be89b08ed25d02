"""Wires the server, and for `run` its agents too, to a real broker, threads and processes."""

import os
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from device_agent.notify import notifying
from device_agent.pool import WorkerPool
from device_agent.swarm import swarm
from fedmq import config, resume
from fedmq.concurrency import race
from fedmq.errors import InputError
from fedmq.executors import ThreadExecutor
from fedmq.processes import raise_open_file_limit
from fedmq.protocol.topics import Topics
from fedmq.security.access import resolve_access
from fedmq.security.roles import Role
from fedmq.server.observer import Observer
from fedmq.settings import Settings
from fedmq.transport.local_broker import answers, local_broker
from fedmq.transport.mqtt import MqttBus

if TYPE_CHECKING:
    from fedmq.server.run import Run
    from fedmq.server.run_folder import Summary

LOCAL_DEVICES = 4


def resolve_settings(given: config.Layer, *, local: bool) -> tuple[Settings, Settings | None]:
    """The settings of a run, and if it is resumed, those that it was saved with."""
    defaults = {"devices": LOCAL_DEVICES} if local else {}
    if config.resolve({"resume": given.get("resume", False)}).resume:
        saved = resume.saved_layer(config.resolve({"out": given.get("out")}).out)
        return config.resolve(config.merge(saved, given)), config.resolve(saved)
    return config.resolve({"out": _new_folder(), **defaults, **given}), None


def _new_folder() -> Path:
    folder = resume.RUNS / time.strftime("%Y%m%d-%H%M%S")
    return folder.with_name(f"{folder.name}-{os.getpid()}") if folder.exists() else folder


class Launch:
    """One `fedmq server`, or with `local` one `fedmq run`."""

    def __init__(self, given: config.Layer, *, local: bool) -> None:
        self.settings, self._saved = resolve_settings(given, local=local)
        self.out = self.settings.out or _new_folder()
        broker, join, prefix = self.settings.broker, self.settings.join, self.settings.prefix
        if local and join:
            raise InputError("A join file admits a server but no agents; use `fedmq server`.")
        access = resolve_access(Role.SERVER, broker=broker, join=join, prefix=prefix)
        self.address = access.address
        self.settings = self.settings.model_copy(update={"prefix": access.topics.prefix})
        self._run: Run | None = None
        self._local = local

    @property
    def resumable(self) -> bool:
        """Whether the run got as far as writing its folder."""
        return self._run is not None and self._run.resumable

    async def serve(self, observer: Observer) -> "Summary":
        raise_open_file_limit()
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(notifying(f"Server for the run in {self.out}"))
            pool = await self._start_workers(stack) if self._local else None
            # Imported only now, so that the workers load torch while this process does.
            from fedmq.learning.hardware import limited_threads
            from fedmq.server.run import Executors, Run, settle
            from fedmq.server.run_folder import RunFolder

            if pool:
                stack.enter_context(limited_threads(1))  # The workers have the cores.
            folder = RunFolder(self.out)
            stack.enter_context(folder.owned(resume=self.settings.resume))
            threads = [await stack.enter_async_context(ThreadExecutor()) for _ in range(2)]
            run = self._run = Run(self.settings, folder, Executors(*threads), observer)
            if self._saved:
                resume.check_unchanged(settle(self._saved)[0], run.settings)
            await run.prepare()
            await self._find_broker(stack)
            agents = []
            if pool:
                topics, shards = Topics(self.settings.prefix), folder.spool.lasting.absolute()
                local = swarm(self.settings.devices, self.address, topics, pool, shards)
                agents = await stack.enter_async_context(local)
            return await race(run.serve(MqttBus(self.address)), *(agent.run() for agent in agents))

    async def _start_workers(self, stack: AsyncExitStack) -> WorkerPool:
        settings = self.settings
        jobs = min(settings.devices, settings.per_round or settings.clients)
        size = settings.machine.workers or min(_cores(), jobs)
        # One thread each, so that the result does not depend on the number of cores.
        pool = WorkerPool(size, threads=1, processor=settings.machine.processor)
        await stack.enter_async_context(pool)
        await pool.warm_up()
        return pool

    async def _find_broker(self, stack: AsyncExitStack) -> None:
        named = self.settings.broker or self.settings.join
        if named or (not self._local and await answers(self.address)):
            return
        port = None if self._local else self.address.port
        broker = local_broker(self.settings.machine.broker_program, port)
        self.address = await stack.enter_async_context(broker)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
