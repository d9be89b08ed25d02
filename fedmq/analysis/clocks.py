"""Putting other machines' clocks on the run's one time line."""

import math

from fedmq.analysis.entries import Entry

# Two quartz clocks, each within 50 parts per million.
_DRIFT = 1e-4


class DeviceClock:
    """Bounds on how far a device's clock is ahead of the run's.

    A report is stamped after its order was sent and before it arrived, so each round trip gives
    an interval that holds the offset, however uneven its two ways. Intervals are intersected,
    and older knowledge is widened by what the clocks may have drifted since.
    """

    def __init__(self) -> None:
        self._low, self._high = -math.inf, math.inf
        self._updated = 0.0

    @property
    def offset(self) -> float:
        """With no order seen, the way back is taken to cost nothing."""
        return self._low if self._high == math.inf else (self._low + self._high) / 2

    @property
    def error(self) -> float:
        return (self._high - self._low) / 2

    def observe(self, ordered: float, stamp: float, arrived: float) -> None:
        high = stamp - ordered
        low = min(stamp - arrived, high)  # A recorder knows arrivals only roughly.
        drift = _DRIFT * abs(arrived - self._updated)
        both = max(low, self._low - drift), min(high, self._high + drift)
        # No overlap means that a clock has jumped, as one does across a suspend.
        self._low, self._high = both if both[0] <= both[1] else (low, high)
        self._updated = arrived


class RunClock:
    """The run's time at each line of the log.

    A recorder sees messages late, and perhaps by a wall clock that is stepped. Orders carry the
    server's own clock, so they set the time, and the least delayed one of a round dates the
    lines between them.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.ahead_of_server = 0.0
        self._ahead_of_log: float | None = None
        self._pinned = self._calibrated = False

    def restart(self) -> None:
        """Go on from the present time, by the clocks of the next line."""
        self._ahead_of_log, self._pinned = None, False

    def new_round(self) -> None:
        self._calibrated = False

    def peek(self, entry: Entry) -> float:
        return self.now if self._ahead_of_log is None else entry["clock"] + self._ahead_of_log

    def read(self, entry: Entry) -> float:
        if self._ahead_of_log is None:
            self._ahead_of_log = self.now - entry["clock"]
        self.now = entry["clock"] + self._ahead_of_log
        return self.now

    def ordered(self, entry: Entry, stamp: float) -> float:
        """When the order in `entry`, the line last read, left the server."""
        if entry["direction"] == "sent":
            self.ahead_of_server = self.now - entry["clock"]
            return self.now
        if not self._pinned:
            self.ahead_of_server, self._pinned = self.now - stamp, True
        sent = stamp + self.ahead_of_server
        if sent > self.now or not self._calibrated:
            self.now, self._ahead_of_log, self._calibrated = sent, sent - entry["clock"], True
        return sent
