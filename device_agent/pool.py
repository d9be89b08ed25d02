"""Worker processes, kept warm between jobs and ended when idle."""

import asyncio
from collections.abc import Callable
from typing import Self

from device_agent.worker_process import WorkerProcess
from fedmq.concurrency import cancel
from fedmq.executors import Done, Work, WorkFailed
from fedmq.processes import return_freed_memory

# Loading torch takes a Pi many seconds, so a worker outwaits a long round's straggler.
_IDLE_SECONDS = 600
_TRIM_SECONDS = 3


class WorkerPool:
    """At most `size` workers, for one agent or for all those of `fedmq run`."""

    def __init__(
        self,
        size: int,
        *,
        threads: int | None,
        processor: str,
        started: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`started` gets each new worker's process id."""
        self._size = size
        self._started = started
        self._options = {"threads": threads, "processor": processor}
        self._slots = asyncio.Semaphore(size)
        self._all: set[WorkerProcess] = set()
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._trim: asyncio.TimerHandle | None = None
        self._chores: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._chores)
        for timer in self._idle.values():
            timer.cancel()
        await asyncio.gather(*(worker.stop() for worker in self._all))

    @property
    def rss(self) -> int:
        return sum(worker.rss for worker in self._all)

    async def warm_up(self) -> None:
        for _ in range(self._size - len(self._all)):
            self._park(await self._start())

    async def run(self, work: Work, progress: Callable[[int], None]) -> Done:
        await self._slots.acquire()
        worker = None
        try:
            worker = self._take_idle() or await self._start()
            progress(0)
            return await worker.run(work, progress)
        finally:
            self._chore(asyncio.create_task(self._give_back(worker)))

    def rest(self) -> None:
        for worker in list(self._idle):
            self._retire(worker)

    async def _start(self) -> WorkerProcess:
        try:
            worker = await WorkerProcess.start(self._options)
        except OSError as error:
            raise WorkFailed("crash", f"no worker could be started: {error.strerror}") from None
        self._all.add(worker)
        self._started(worker.pid)
        return worker

    def _take_idle(self) -> WorkerProcess | None:
        for worker in list(self._idle):
            if worker.usable:
                self._idle.pop(worker).cancel()
                return worker
            self._retire(worker)
        return None

    async def _give_back(self, worker: WorkerProcess | None) -> None:
        try:
            if worker:
                await worker.settle()
                if worker.usable:
                    self._park(worker)
                else:
                    await self._stop(worker)
        finally:
            self._slots.release()

    def _park(self, worker: WorkerProcess) -> None:
        loop = asyncio.get_running_loop()
        self._idle[worker] = loop.call_later(_IDLE_SECONDS, self._retire, worker)
        if self._trim:
            self._trim.cancel()
        self._trim = loop.call_later(_TRIM_SECONDS, return_freed_memory)

    def _retire(self, worker: WorkerProcess) -> None:
        self._idle.pop(worker).cancel()
        self._chore(asyncio.create_task(self._stop(worker)))

    async def _stop(self, worker: WorkerProcess) -> None:
        await worker.stop()
        self._all.discard(worker)
        if not self._all:
            return_freed_memory()

    def _chore(self, task: asyncio.Task[None]) -> None:
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
