"""The receiver's bookkeeping for one transfer.

The receiver asks for chunks, so it sets the pace and a sender keeps no state. Requests are
numbered and the path keeps messages in order, so an answer to request n shows that whatever is
still missing from earlier requests was lost. When nothing comes, the receiver sends an empty
request as a fence. A slow link delays the fence's answer as much as the chunks, so slowness is
never taken for loss; and if messages are reordered after all, a chunk merely travels twice.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from fedmq.protocol.limits import WINDOW_CHUNKS

# What is in flight also delays heartbeats and keepalives, so it is kept to seconds of the link.
_GROW_BELOW_SECONDS = 1.0
_SHRINK_ABOVE_SECONDS = 2.0


def chunk_count(size: int, chunk_bytes: int) -> int:
    return -(-size // chunk_bytes)


@dataclass
class Window:
    """How many chunks may be in flight from one peer. It outlives a transfer, as the link does."""

    size: int = 1

    def delivered(self, seconds: float) -> None:
        if seconds < _GROW_BELOW_SECONDS:
            self.size = min(self.size + 1, WINDOW_CHUNKS)
        elif seconds > _SHRINK_ABOVE_SECONDS:
            self.size = max(self.size - 1, 1)

    def lost(self) -> None:
        self.size = max(self.size // 2, 1)


class Ledger:
    """Which chunks are here, in flight, lost, or not yet asked for."""

    def __init__(self, count: int, have: Iterable[int] = ()) -> None:
        self.count = count
        self.serial = 0
        self._have = set(have)
        self._in_flight: dict[int, tuple[int, float]] = {}
        self._lost: list[int] = []
        self._next = 0

    @property
    def complete(self) -> bool:
        return len(self._have) == self.count

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def lacks(self, index: int) -> bool:
        return 0 <= index < self.count and index not in self._have

    def ask(self, most: int, now: float) -> list[int]:
        """Up to `most` chunks for the request numbered `serial`, lost ones first."""
        self.serial += 1
        chosen: list[int] = []
        while len(chosen) < most and (self._lost or self._next < self.count):
            if self._lost:
                index = heapq.heappop(self._lost)
            else:
                index, self._next = self._next, self._next + 1
            if self.lacks(index):
                self._in_flight[index] = (self.serial, now)
                chosen.append(index)
        return chosen

    @property
    def can_ask(self) -> bool:
        return len(self._have) + len(self._in_flight) < self.count

    def arrived(self, index: int, now: float) -> float | None:
        """Record a chunk. Returns how long it took, if it was in flight."""
        self._have.add(index)
        asked = self._in_flight.pop(index, None)
        return None if asked is None else now - asked[1]

    def answered(self, serial: int) -> list[int]:
        """Record an answer to request `serial`. Returns the chunks that it shows to be lost."""
        if serial > self.serial:
            return []
        lost = [index for index, (asked, _) in self._in_flight.items() if asked < serial]
        for index in lost:
            del self._in_flight[index]
            heapq.heappush(self._lost, index)
        return lost
