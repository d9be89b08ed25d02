"""How much a job may train, as its worker is told, and the watch that holds it to that."""

import math
from dataclasses import dataclass

from fedmq.concurrency import now


@dataclass(frozen=True)
class Allowance:
    work: float = 1.0
    """The multiple of the set epochs to train for."""
    seconds: float | None = None
    """The longest that the training may take."""
    until: float | None = None
    """When it must have ended, on the monotonic clock that agent and worker have in common."""


class Stopwatch:
    """Start it as the training starts."""

    def __init__(self, allowance: Allowance) -> None:
        self.ran_out = False
        self._latest = now()
        self._step = math.inf
        seconds, until = allowance.seconds, allowance.until
        self.end = min(
            math.inf if seconds is None else self._latest + seconds,
            math.inf if until is None else until,
        )

    def step_taken(self) -> bool:
        """Whether there is time for another."""
        step, self._latest = now() - self._latest, now()
        expected, self._step = min(step, self._step), step  # Any one may have been held up.
        self.ran_out = self.ran_out or self._latest + expected > self.end
        return not self.ran_out
