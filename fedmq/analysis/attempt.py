"""A job under way, and how what was seen of it becomes phases."""

from collections import defaultdict
from collections.abc import Iterator

from fedmq.analysis.clocks import DeviceClock
from fedmq.analysis.entries import Fields
from fedmq.analysis.timeline import ON_DEVICE, Job
from fedmq.protocol.limits import INLINE_BYTES

_RANK = {phase: rank for rank, phase in enumerate(ON_DEVICE)}
_UNKNOWN_RANK = _RANK["train"] + 0.5
_SLACK_SECONDS = 0.01


class Attempt:
    def __init__(self, job: Job, task: Fields) -> None:
        self.job = job
        self.phase = "dispatch"
        self.phase_began = job.start
        self.transferred: float | None = None
        """The share of the blob in transfer that has been asked for."""
        refs = list(task.get("inputs", {}).values())
        if shard := task.get("shard"):
            refs += [shard["rows"], shard["samples"]]
        self._sizes = {ref["digest"]: ref["size"] for ref in refs}
        self._chunk_bytes = task.get("chunk_bytes", 0)
        self._asked: dict[str, set[int]] = defaultdict(set)
        self._heard = job.start
        self._offset: float | None = None
        self._error = 0.0
        self._ends: list[tuple[str, float]] = []
        self._measured: dict[str, float] | None = None
        self._answer_bytes = 0
        self._reply_arrived = 0.0
        self._slot: float | None = None
        self._last_chunk: float | None = None

    def reported(self, report: Fields, clock: DeviceClock, now: float) -> None:
        if self._offset is None:  # One offset for the whole job, so durations stay the device's.
            self._offset, self._error = clock.offset, clock.error
        job, sent = self.job, min(report["clock"] - self._offset, now)
        self._heard = now
        job.bytes_down = max(job.bytes_down, report.get("bytes_down", 0))
        if self._measured is not None:
            return
        job.samples = report.get("samples", job.samples)
        match report["type"]:
            case "progress":
                self._enter(report["phase"], sent)
            case "failure":
                job.error = report.get("summary")
            case "reply":
                blob = report["blob"]
                self._sizes[blob["digest"]] = self._answer_bytes = blob["size"]
                self._measured, self._reply_arrived = report.get("seconds", {}), now
                job.steps = report.get("steps", 0)
                self._enter("upload", sent)

    def wanted(self, want: Fields, by_server: bool, now: float) -> None:
        digest, chunks = want["digest"], want["chunks"]
        asked = self._asked[digest]
        self.job.resent += len(asked.intersection(chunks))
        asked.update(chunks)
        if self._chunk_bytes and (size := self._sizes.get(digest)):
            self.transferred = min(len(asked) * self._chunk_bytes / size, 1)
        if not by_server:
            self._heard = now
        elif self._slot is None and self._measured is not None:
            self._slot = max(now - self._reply_arrived, 0)

    def uploaded(self, size: int, now: float) -> None:
        self._heard = now
        if size:
            self.job.bytes_up += size
            self._last_chunk = now

    def close(self, outcome: str, end: float) -> Job:
        job = self.job
        job.outcome, job.end = outcome, max(end, job.start)
        if job.done:  # An answer may be inline, and a recording may lack the chunks.
            job.bytes_up = max(job.bytes_up, self._answer_bytes)
        # Phases are cut from one interval, so none can overlap another or be negative.
        cursor = job.start
        for phase, until in self._boundaries():
            if (until := min(until, job.end)) > cursor:
                job.seconds[phase] = job.seconds.get(phase, 0.0) + until - cursor
                cursor = until
        return job

    def _enter(self, phase: str, at: float) -> None:
        if phase != self.phase and (at >= self.phase_began or phase == "upload" or not self._ends):
            self._ends.append((self.phase, at))
            self.phase, self.phase_began, self.transferred = phase, at, None

    def _boundaries(self) -> Iterator[tuple[str, float]]:
        """Each phase, and when it ended."""
        job = self.job
        if self._measured:
            yield from self._measured_boundaries(self._measured)
        else:
            yield from self._ends
        if self._slot:
            yield "slot", self.phase_began + self._slot
        if job.outcome in ("absent", "restarted"):
            yield self.phase, self._heard
            yield "lost", job.end
        elif self._measured is not None and job.outcome in ("done", "rejected"):
            inline = self._answer_bytes <= INLINE_BYTES and self._slot is None
            yield "upload", self._last_chunk or (self._reply_arrived if inline else job.end)
            yield "check", job.end
        else:
            yield self.phase, job.end

    def _measured_boundaries(self, measured: dict[str, float]) -> Iterator[tuple[str, float]]:
        acknowledged, replied = self._ends[0][1], self.phase_began
        at = min(acknowledged, replied - sum(measured.values()))
        self.job.partial |= at < self.job.start - self._error - _SLACK_SECONDS
        yield "dispatch", at
        for phase in sorted(measured, key=lambda phase: _RANK.get(phase, _UNKNOWN_RANK)):
            at += measured[phase]
            yield phase, at
        yield "save", replied
