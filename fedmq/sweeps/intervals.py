"""A mean over seeds, with Student's 95% interval."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

_CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    error: float | None
    """Half the interval. One run has none."""
    runs: int


def estimate(values: Sequence[float]) -> Estimate:
    runs = len(values)
    error = critical_t(runs - 1) * stdev(values) / math.sqrt(runs) if runs > 1 else None
    return Estimate(fmean(values), error, runs)


@cache
def critical_t(freedom: int) -> float:
    """With t = √freedom × tan θ, the density is a power of cos θ, on a finite range."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    density = np.cos(angles) ** (freedom - 1)
    covered = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE * covered[-1], covered, angles))
