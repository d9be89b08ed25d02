"""One side's run of one job, and the check that an `echo` run did its work."""

from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Lap:
    start_up: float
    """Seconds from starting the first process until round 1 begins."""
    ends: list[float]
    """When each round ended, in seconds from the beginning of round 1."""
    total: float
    """Seconds from starting the first process until the last round is scored and recorded."""
    memory: dict[str, int] = field(default_factory=dict)
    accuracy: float | None = None
    samples: int = 0

    @property
    def later_rounds(self):
        """From end to end, so that nothing between rounds goes uncounted. The first warms up."""
        return [end - before for before, end in pairwise(self.ends)]


def check_echo(side, lowest, highest, clients, rounds, tolerance=0.0):
    """Client k adds k + 1, so an update that is lost or counted twice moves every weight."""
    expected = rounds * (clients + 1) / 2
    if not all(abs(value - expected) <= tolerance * expected for value in (lowest, highest)):
        raise SystemExit(f"{side}'s weights are {lowest} to {highest}, and should be {expected}.")
