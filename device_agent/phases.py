"""Where a job's time goes on its device."""

from collections import defaultdict

from fedmq.concurrency import now
from fedmq.protocol.messages import Phase


class Phases:
    def __init__(self) -> None:
        self.current: Phase = "download"
        self.seconds: dict[str, float] = defaultdict(float)
        self._began = now()

    def enter(self, phase: Phase) -> None:
        self.book(self.current)
        self.current = phase

    def book(self, name: str) -> float:
        """Count the time since the last booking under `name`, and return it."""
        spent, self._began = now() - self._began, now()
        self.seconds[name] += spent
        return spent

    def rounded(self) -> dict[str, float]:
        return {name: round(seconds, 6) for name, seconds in self.seconds.items()}
