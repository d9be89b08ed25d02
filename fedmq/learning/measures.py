"""The loss and metrics that apply when a task names none. The targets' type decides."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedmq.learning.training import accuracy
from fedmq.learning.userdata import Schema

Measure = Callable[[Any, Tensor], Tensor | float]


def default_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if not targets.is_floating_point():
        return F.cross_entropy(outputs, targets.long())
    # Reshaped, since (N, 1) against (N,) would broadcast to N × N and train on nonsense.
    return F.mse_loss(outputs, targets.to(outputs.dtype).reshape(outputs.shape))


def metrics(own: Mapping[str, Measure], schema: Schema | None) -> Mapping[str, Measure]:
    """A regression's metrics are in the label's own units, though it trains on scaled ones."""
    chosen = {"accuracy": _accuracy, "mae": _absolute_error, **own}
    if schema is None or schema.target_scale is None:
        return chosen

    def unscaled(measure: Measure) -> Measure:
        return lambda outputs, targets: measure(schema.unscale(outputs), schema.unscale(targets))

    return {name: unscaled(measure) for name, measure in chosen.items()}


def applicable(scores: Mapping[str, float], own: Collection[str]) -> Mapping[str, float]:
    """Without the default metrics that did not fit the task."""
    unfit = {name for name in ("accuracy", "mae") if name not in own and math.isnan(scores[name])}
    return {name: value for name, value in scores.items() if name not in unfit}


def _accuracy(outputs: Any, targets: Tensor) -> Tensor | float:
    scores_classes = isinstance(outputs, Tensor) and outputs.ndim == targets.ndim + 1
    if scores_classes and outputs.shape[1] > 1 and not targets.is_floating_point():
        return accuracy(outputs, targets)
    return math.nan


def _absolute_error(outputs: Any, targets: Tensor) -> Tensor | float:
    one_each = isinstance(outputs, Tensor) and outputs.numel() == targets.numel()
    if one_each and targets.is_floating_point():
        error: Tensor = (outputs - targets.reshape(outputs.shape)).abs().mean()
        return error
    return math.nan
