"""The calls that a job makes to the server's segment, as the log shows them."""

from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fedmq.protocol.limits import INLINE_BYTES

# A device repeats its call with each heartbeat, which may cross the answer on its way.
_CROSSING_SECONDS = 0.5


class Answered(NamedTuple):
    """When a call was announced, when all of it was there, and when its answer was announced."""

    announced: float
    arrived: float
    returned: float
    bytes_up: float
    bytes_down: float


class Calls:
    """Those that were answered are in an array, because a night has millions."""

    __slots__ = ("_answered", "_fetching", "_size", "bytes_down", "bytes_up", "number", "since")

    def __init__(self) -> None:
        self.number = 0
        self.since: float | None = None
        """When the latest was announced, until it is answered."""
        self.bytes_up = self.bytes_down = 0
        self._answered = array("d")
        self._size = 0
        self._fetching = False

    def __iter__(self) -> Iterator[Answered]:
        return map(Answered._make, zip(*[iter(self._answered)] * 5, strict=True))

    def called(self, number: int, size: int, now: float) -> bool:
        """Returns whether it is a new one."""
        if new := number > self.number:
            self.number, self.since, self._size, self._fetching = number, now, size, False
        return new

    def returned(self, number: int, size: int, seconds: float, now: float) -> bool:
        """Returns whether it makes up for an answer that was lost."""
        if number != self.number or not (self.since is not None or self._answered):
            return False
        if self.since is None:
            return not self._fetching and now - self._answered[-3] > _CROSSING_SECONDS
        self._answered.extend((self.since, max(now - seconds, self.since), now, self._size, size))
        self.since = None
        self.bytes_up += self._size
        self.bytes_down += size
        return False

    def fetched(self) -> None:
        """The device asks for the answer's chunks, so it has heard of it."""
        self._fetching = True

    @property
    def inline(self) -> bool:
        return self._size <= INLINE_BYTES


def serving(calls: Iterable[Answered]) -> Iterator[tuple[float, float]]:
    """When the server began and ended each answer. It works on one at a time."""
    free = 0.0
    for call in sorted(calls, key=lambda call: call.returned):
        yield max(call.arrived, free), call.returned
        free = call.returned
