"""The built-in models, by their `--model` name.

`width` scales every hidden layer. `head_width` overrides it for the head and for the features that
enter the head, so that models of all widths can share one.
"""

import math
from collections.abc import Callable

from torch import nn

from fedmq.errors import InputError
from fedmq.learning.pi_cnn import PiCnn
from fedmq.learning.tiers import narrowed

Shape = tuple[int, ...]


def mlp(
    input_shape: Shape, outputs: int, width: float = 1, head_width: float | None = None
) -> nn.Module:
    hidden, features = narrowed(128, width), narrowed(64, head_width or width)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden),
        nn.ReLU(),
        nn.Linear(hidden, features),
        nn.ReLU(),
        nn.Linear(features, outputs),
    )


def pi_cnn(
    input_shape: Shape, outputs: int, width: float = 1, head_width: float | None = None
) -> nn.Module:
    if len(input_shape) != 3:
        raise InputError("pi-cnn takes images; for tables, give --model mlp.")
    channels, rows, columns = input_shape
    sizes = narrowed(16, width), narrowed(32, width), narrowed(64, head_width or width)
    return PiCnn(rows, columns, outputs, channels, sizes)


MODELS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "pi-cnn": pi_cnn}
