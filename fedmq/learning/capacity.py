"""What a device can train: how much memory a model takes, and how fast it goes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedmq.learning.batches import Batches
from fedmq.learning.own_data import Rows
from fedmq.learning.task import Task
from fedmq.learning.training import Tick, fit, outputs_of
from fedmq.protocol.codec import map_leaves

# Weights, gradients, Adam's two moments, and a payload in each direction.
_COPIES_OF_WEIGHTS = 6
# Each layer's output, and its gradient.
_COPIES_OF_OUTPUTS = 2
_MEMORY_SHARE = 0.8
_TIMED_SECONDS = 1.0
_TIMED_STEPS = 20


def training_bytes(model: nn.Module, data: Batches, batch_size: int) -> int:
    """An estimate, from one sample's pass forward."""
    outputs = 0

    def count(_: nn.Module, __: Any, output: Any) -> None:
        nonlocal outputs
        leaves: list[Any] = []
        map_leaves(leaves.append, output)
        outputs += sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

    layers = [module for module in model.modules() if not any(module.children())]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    try:
        next(outputs_of(model, data, batch_size=1))
    finally:
        for hook in hooks:
            hook.remove()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return _COPIES_OF_WEIGHTS * weights + _COPIES_OF_OUTPUTS * outputs * batch_size


async def time_tiers(
    task: Task, data: Batches, free_bytes: int, tick: Tick, clock: Callable[[], float]
) -> dict[str, float]:
    """Samples a second with each tier's model, from the narrowest up to the last that fits."""
    speeds: dict[str, float] = {}
    size = task.method.batch_size
    batch = Rows(data, torch.arange(size) % len(data))
    for tier in reversed(task.tiers.values()):
        model = task.model(width=tier.width)
        if training_bytes(model, data, size) > _MEMORY_SHARE * free_bytes:
            break
        speeds[tier.name] = size / await _step_seconds(task, model, batch, tick, clock)
    return speeds


async def _step_seconds(
    task: Task, model: nn.Module, batch: Batches, tick: Tick, clock: Callable[[], float]
) -> float:
    """The median, and without the first step, which sets up the kernels."""
    ends: list[float] = []

    async def timed(samples: int) -> bool:
        await tick(samples)
        ends.append(clock())
        return len(ends) < 3 or ends[-1] - ends[0] < _TIMED_SECONDS

    optimizer, size = task.optimizer(model), len(batch)
    await fit(
        model,
        batch,
        optimizer,
        loss=task.loss,
        epochs=_TIMED_STEPS,
        batch_size=size,
        decay=1,
        tick=timed,
    )
    return max(float(torch.tensor(ends, dtype=torch.float64).diff().median()), 1e-9)
