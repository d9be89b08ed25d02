"""Real jobs, many at once in one thread, each computing as it would in a worker of its own."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

import torch

from device_agent.jobs import perform
from fedmq.executors import Caller, Done, Work
from fedmq.learning.hardware import RandomState
from fedmq.settings import Processor
from fedmq.simulation.machines import Charge

T = TypeVar("T")


class _Numerics:
    """Swaps the process's generators and floating-point mode between a job and all else."""

    def __init__(self) -> None:
        self._other = RandomState()

    def swap(self, *, into_job: bool) -> None:
        coming, self._other = self._other, RandomState()
        coming.restore()
        torch.set_flush_denormal(into_job)  # Workers flush denormals, and the server does not.

    async def outside(self, wait: Awaitable[T]) -> T:
        self.swap(into_job=False)
        try:
            return await wait
        finally:
            self.swap(into_job=True)


@dataclass(frozen=True)
class Trainer:
    processor: Processor

    async def __call__(
        self, work: Work, charge: Charge, call: Caller, *, whole: bool = True
    ) -> Done:
        """Do `work`, or without `whole` only its first batch."""
        numerics = _Numerics()

        async def tick(samples: int) -> bool:
            await numerics.outside(charge(samples))
            return whole

        numerics.swap(into_job=True)
        try:
            return await perform(
                work, self.processor, tick, lambda request: numerics.outside(call(request))
            )
        finally:
            numerics.swap(into_job=False)
