"""Updates made comparable where clients have taken unequal numbers of steps.

Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization" (FedNova), 2020. Each update is divided by the length of its local training and
multiplied by the mean length, weighted by samples. The usual mean of these is FedNova's step.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fedmq.algorithms import Reply
from fedmq.learning.payloads import Payload
from fedmq.learning.statistics import is_statistic

# The rule takes an update to grow in step with its length. A few noisy steps do not, and would
# swamp the mean if they were stretched without limit.
_LONGEST_STRETCH = 4.0


def normalised(
    replies: Sequence[Reply],
    bases: Mapping[int, Payload],
    buffers: Collection[str],
    momentum: float,
) -> list[Reply]:
    """`bases` is by client. A reply without one, or without a step, stays as it is."""
    trained = [reply for reply in replies if reply.steps and reply.client in bases]
    lengths = {reply.client: _length(reply.steps, momentum) for reply in trained}
    if len(set(lengths.values())) < 2:
        return list(replies)
    mean = sum(r.samples * lengths[r.client] for r in trained) / sum(r.samples for r in trained)

    def scaled(reply: Reply) -> Reply:
        factor = min(mean / lengths[reply.client], _LONGEST_STRETCH)
        return replace(reply, load=partial(_load, reply.load, bases[reply.client], factor, buffers))

    return [scaled(reply) if reply.client in lengths else reply for reply in replies]


def _length(steps: int, momentum: float) -> float:
    """The summed weights of the gradients in an update, as momentum applies each many times."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


def _load(
    load: Callable[[], Payload], base: Payload, factor: float, buffers: Collection[str]
) -> Payload:
    def scale(value: Any, start: Any, name: str) -> Any:
        if isinstance(value, dict) and isinstance(start, Mapping):
            return {key: scale(item, start.get(key), key) for key, item in value.items()}
        if isinstance(value, list) and isinstance(start, list) and len(value) == len(start):
            return [scale(*pair, name) for pair in zip(value, start, strict=True)]
        alike = isinstance(start, Tensor) and isinstance(value, Tensor)
        if alike and value.shape == start.shape and not is_statistic(name, value, buffers):
            start = start.cpu()
            return value.sub_(start).mul_(factor).add_(start)
        return value

    payload: Payload = scale(load(), base, "")
    return payload
