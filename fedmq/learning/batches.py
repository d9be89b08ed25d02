"""What the training loop needs from data, wherever that data lives."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from fedmq.protocol.codec import map_leaves


class Batches(Protocol):
    """Samples that can be drawn in any order, a batch at a time."""

    def __len__(self) -> int: ...

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        """The model's input and the targets for the samples numbered in `rows`."""


@dataclass(frozen=True)
class TensorBatches:
    """Samples held in memory, ready for the model."""

    inputs: Any
    """A tensor, or a dict or list of them."""
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor) -> tuple[Any, Tensor]:
        inputs = map_leaves(lambda values: values.index_select(0, rows), self.inputs)
        return inputs, self.targets.index_select(0, rows)
