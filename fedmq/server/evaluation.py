"""Scores each round from its checkpoint while the next one trains, and records it."""

import asyncio
from collections import deque
from collections.abc import Callable
from statistics import fmean
from typing import NoReturn

from fedmq.algorithms import Algorithm
from fedmq.concurrency import run_without_loop
from fedmq.executors import Executor
from fedmq.learning.batches import Batches
from fedmq.learning.hardware import seeded
from fedmq.learning.task import Task
from fedmq.server.observer import Round
from fedmq.server.run_folder import RunFolder

# Each waiting round holds a checkpoint on disk, so training may run only this far ahead.
_MOST_WAITING = 8


class TestSet:
    def __init__(self, task: Task, data: Batches, algorithm: Algorithm, folder: RunFolder) -> None:
        self._task = task
        self._data = data
        self._algorithm = algorithm
        self._checkpoints = folder.checkpoints
        # Built now: building draws on torch's one generator, which a step may be using later.
        with seeded(0):
            self._model = task.model()

    def score(self, number: int) -> dict[str, float]:
        """Blocks. Several models are scored by their mean."""
        results = []
        for weights in self._algorithm.export(self._checkpoints.load(number).state).values():
            self._model.load_state_dict({**self._task.base, **weights})
            results.append(run_without_loop(self._task.score(self._model, self._data)))
        names = results[0] if results else ()
        return {name: fmean(result[name] for result in results) for name in names}


class Evaluator:
    def __init__(
        self,
        folder: RunFolder,
        last: Round | None,
        test_set: TestSet | None,
        executor: Executor,
        recorded: Callable[[Round], None],
    ) -> None:
        self.last = last
        """The last line of `rounds.jsonl`."""
        self._folder = folder
        self._test_set = test_set
        self._executor = executor
        self._recorded = recorded
        self._waiting: deque[Round] = deque()
        self._changed = asyncio.Condition()

    async def add(self, record: Round) -> None:
        async with self._changed:
            self._waiting.append(record)
            self._changed.notify_all()
            await self._changed.wait_for(lambda: len(self._waiting) <= _MOST_WAITING)

    async def catch_up(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: not self._waiting)

    async def run(self) -> NoReturn:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._waiting)
            self._recorded(await self._executor.run(self._record, self._waiting[0]))
            async with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    def _record(self, record: Round) -> Round:
        if self._test_set:
            record = record.scored(self._test_set.score(record.round))
        self._folder.add_round(record)
        self.last = record
        self._folder.checkpoints.keep(first=record.round - 1)
        return record
