"""What a piece of work computes, counted in the multiply-accumulates of its layers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.module import register_module_forward_hook

PASSES_IN_A_STEP = 3
"""The backward pass finds the gradients of both inputs and weights, so it counts twice."""


class Exchange(NamedTuple):
    """A call to the server: its bytes each way, and what the server computed for it."""

    sent: int
    returned: int
    served: float


@dataclass(frozen=True)
class Cost:
    rows: int = 0
    """The size of the first batch that was computed."""
    trained: float = 0.0
    predicted: float = 0.0
    """Those of forward passes that no backward pass follows."""
    calls: tuple[Exchange, ...] = ()

    @property
    def total(self) -> float:
        return self.trained + self.predicted

    def __add__(self, other: "Cost") -> "Cost":
        sums = self.trained + other.trained, self.predicted + other.predicted
        return Cost(self.rows or other.rows, *sums, self.calls + other.calls)

    def __mul__(self, factor: float) -> "Cost":
        """Of a batch that is `factor` times the size."""
        calls = tuple(
            Exchange(max(round(sent * factor), 1), max(round(back * factor), 1), served * factor)
            for sent, back, served in self.calls
        )
        rows = round(self.rows * factor)
        return Cost(rows, self.trained * factor, self.predicted * factor, calls)


class Meter:
    def __init__(self, *, rehearsing: bool = False) -> None:
        """`rehearsing` lets each loop compute its first batch only; see `Repeats`."""
        self.rehearsing = rehearsing
        self.counted: list[Cost] = []
        self.went_back: bool | None = None
        """Set it to False to learn whether a backward pass goes through what is counted."""

    def take(self) -> Cost:
        """All that has been counted since the last time."""
        counted, self.counted = self.counted, []
        return sum(counted, Cost())

    @contextmanager
    def running(self) -> Iterator["Meter"]:
        """Within `metering`, count what this task computes."""
        token = _METER.set(self)
        try:
            yield self
        finally:
            _METER.reset(token)


_METER: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextmanager
def metering() -> Iterator[None]:
    """The hook is on every module of the process, so only a simulation sets it."""

    def count(layer: nn.Module, inputs: Any, outputs: Any) -> None:
        if (meter := _METER.get()) and (cost := cost_of(layer, inputs, outputs)):
            meter.counted.append(cost)
            if meter.went_back is False and cost.trained and isinstance(outputs, Tensor):
                outputs.register_hook(lambda _: setattr(meter, "went_back", True))  # type: ignore[no-untyped-call]

    with register_module_forward_hook(count):
        yield


def cost_of(layer: nn.Module, inputs: Any, outputs: Any) -> Cost | None:
    """Each entry of its own matrices is used once for each position. Other work is left out."""
    owner = layer.parameters() if isinstance(layer, nn.MultiheadAttention) else None
    own: Iterable[Tensor | None] = owner or layer._parameters.values()
    weights = sum(weight.numel() for weight in own if weight is not None and weight.ndim > 1)
    values = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
    looks_up = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    if looks_up or not (weights and isinstance(values, Tensor) and values.ndim and values.numel()):
        return None
    if not isinstance(layer, _ConvNd):
        positions = values.numel() / values.shape[-1]
    elif layer.transposed and inputs:
        positions = inputs[0].numel() / layer.in_channels
    else:
        positions = values.numel() / layer.out_channels
    if values.requires_grad:
        return Cost(len(values), trained=PASSES_IN_A_STEP * weights * positions)
    return Cost(len(values), predicted=weights * positions)


class Repeats:
    """For one loop over batches. In a rehearsal, the cost of its first stands for the others."""

    def __init__(self) -> None:
        meter = _METER.get()
        self._meter = meter if meter and meter.rehearsing else None
        self._begun = 0
        self._first: tuple[Cost, int] | None = None

    def skips(self, rows: int) -> bool:
        """Whether a batch of `rows` has been counted, and is not to be computed."""
        if self._meter is None:
            return False
        if self._first is None:
            self._begun = len(self._meter.counted)
            return False
        cost, size = self._first
        self._meter.counted.append(cost * (rows / size))
        return True

    def computed(self, rows: int) -> None:
        if self._meter:
            self._first = sum(self._meter.counted[self._begun :], Cost()), rows
