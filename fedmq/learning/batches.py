"""What the training loop needs from data, wherever that data lives."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


class Batches(Protocol):
    """Samples that can be drawn in any order, a batch at a time."""

    def __len__(self) -> int: ...

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        """The model's input and the targets for the samples numbered in `rows`."""


@dataclass(frozen=True)
class TensorBatches:
    """Samples held in memory, ready for the model."""

    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.inputs.index_select(0, rows), self.targets.index_select(0, rows)
