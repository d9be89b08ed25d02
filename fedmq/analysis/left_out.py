"""Whose data the rounds went without, and how often."""

from collections import Counter, defaultdict
from typing import NamedTuple

from fedmq.analysis.timeline import Run


class LeftOut(NamedTuple):
    client: int
    devices: list[str]
    """Those that had its job in such a round. A job may also be left in the queue."""
    rounds: int
    used: int
    """The rounds in which its update was."""


def left_out(run: Run) -> list[LeftOut]:
    """The most often first."""
    missed: Counter[int] = Counter()
    used: Counter[int] = Counter()
    devices: dict[int, set[str]] = defaultdict(set)
    for round in run.rounds:
        missing = set(round.left_out)
        missed.update(missing)
        used.update({job.client for job in round.jobs if job.done} - missing)
        for job in round.jobs:
            if job.client in missing:
                devices[job.client].add(job.device)
    clients = sorted(missed, key=lambda client: (-missed[client], client))
    return [LeftOut(c, sorted(devices[c]), missed[c], used[c]) for c in clients]
