"""Real jobs, many at once in one thread, each computing as it would in a worker of its own."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from device_agent.jobs import perform
from fedmq.executors import Done, Work
from fedmq.settings import Processor
from fedmq.simulation.machines import Charge


class _Numerics:
    """Swaps the process's generators and floating-point mode between a job and all else."""

    def __init__(self) -> None:
        self._other = self._generators()

    def swap(self, *, into_job: bool) -> None:
        (python, numpy, cpu, cuda), self._other = self._other, self._generators()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)
        torch.set_flush_denormal(into_job)  # Workers flush denormals, and the server does not.

    @staticmethod
    def _generators() -> tuple[Any, ...]:
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


@dataclass(frozen=True)
class Trainer:
    processor: Processor

    async def __call__(self, work: Work, charge: Charge, *, whole: bool = True) -> Done:
        """Do `work`, or without `whole` only its first batch."""
        numerics = _Numerics()

        async def tick(samples: int) -> bool:
            numerics.swap(into_job=False)
            try:
                await charge(samples)
            finally:
                numerics.swap(into_job=True)
            return whole

        numerics.swap(into_job=True)
        try:
            return await perform(work, self.processor, tick)
        finally:
            numerics.swap(into_job=False)
