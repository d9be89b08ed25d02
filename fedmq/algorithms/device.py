"""A device as an algorithm sees it during one job."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedmq.learning.batches import Batches
from fedmq.learning.optimizers import Optimizer
from fedmq.learning.task import Task
from fedmq.learning.training import Tick, fit


class Device:
    def __init__(
        self,
        task: Task,
        client: int,
        seed: int,
        data: Batches | None,
        test_data: Batches | None,
        tick: Tick,
    ) -> None:
        self.task = task
        self.client = client
        self.rng = np.random.default_rng(seed)
        """Seeded for this job, as torch's own generator is."""
        self.samples = 1 if data is None else len(data)
        """The reply's weight in an average."""
        self.steps = 0
        self.epochs: list[dict[str, float]] = []
        """Scores after each local epoch, if the run asks for them."""
        self._data = data
        self._test_data = test_data
        self._tick = tick

    @property
    def data(self) -> Batches:
        if self._data is None:
            raise RuntimeError("an algorithm with needs_data = False has no data")
        return self._data

    async def tick(self, samples: int) -> bool:
        """Report one step, and learn whether to go on. A loop of your own calls it each batch."""
        self.steps += 1
        return await self._tick(samples)

    async def fit(
        self,
        model: nn.Module,
        *,
        optimizer: Optimizer | None = None,
        loss: Callable[[Any, Tensor], Tensor] | None = None,
    ) -> float:
        """Train `model` on this client's data as the settings say. Returns the last mean loss."""
        method = self.task.method

        async def record_epoch(_: int) -> None:
            scores = {}
            for part, data in (("train", self._data), ("test", self._test_data)):
                if data is not None and len(data):
                    values = await self.task.score(model, data, self._alive)
                    scores.update({f"{part}_{name}": value for name, value in values.items()})
            self.epochs.append(scores)

        fitted = await fit(
            model,
            self.data,
            optimizer or self.task.optimizer(model),
            loss=loss or self.task.loss,
            epochs=method.epochs,
            batch_size=method.batch_size,
            decay=method.training.decay,
            tick=self.tick,
            after_epoch=record_epoch if method.training.epoch_accuracy else None,
        )
        return fitted.loss

    async def _alive(self, _: int) -> bool:
        return await self._tick(0)
