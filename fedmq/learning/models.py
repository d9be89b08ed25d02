"""The built-in models, by their `--model` name."""

import math
from collections.abc import Callable

from torch import nn

from fedmq.errors import InputError
from fedmq.learning.pi_cnn import PiCnn

Shape = tuple[int, ...]


def mlp(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, outputs),
    )


def pi_cnn(input_shape: Shape, outputs: int) -> nn.Module:
    if len(input_shape) != 3:
        raise InputError("pi-cnn takes images; for tables, give --model mlp.")
    channels, height, width = input_shape
    return PiCnn(height, width, outputs, channels)


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {"mlp": mlp, "pi-cnn": pi_cnn}
