"""What a recorded job computed, which its log does not say: a simulation of the same run does."""

from collections import defaultdict
from statistics import median
from typing import NamedTuple

from fedmq.analysis.calls import serving
from fedmq.analysis.timeline import Job, Run
from fedmq.simulation.profile import Profile

# Jobs with one cut return about as many bytes.
_SAME_CUT = 0.1


class Workload(NamedTuple):
    """For each sample that a job trained on."""

    share: float
    """Of what training the run's full model on it computes."""
    served_gflop: float


class Workloads:
    def __init__(self, run: Run, profile: Profile) -> None:
        """`run` was simulated on `profile`, whose speeds are steady."""
        speeds = {device.name: device.samples_per_second or 0 for device in profile.devices}
        served, gflops = serving_seconds(run), profile.server.gflops or 0
        self._kinds: dict[tuple[str | None, int], list[Workload]] = defaultdict(list)
        latest: dict[tuple[str | None, int], int] = {}
        for job in (job for one in reversed(run.rounds) for job in one.jobs):
            kind = job.tier, job.moved("upload") + 1 if job.calls else 0
            # A first round may differ from the rest, as when there is nothing to distil yet.
            if job.done and job.trained and latest.setdefault(kind, job.round) == job.round:
                computed = job.seconds.get("train", 0) * speeds[job.device], served[job] * gflops
                self._kinds[kind].append(Workload(*(total / job.trained for total in computed)))

    def of(self, job: Job) -> Workload | None:
        """None if the simulation had no job of its tier and its cut."""
        size = job.moved("upload") + 1 if job.calls else 0
        alike = [
            workload
            for (tier, other), workloads in self._kinds.items()
            if tier == job.tier and abs(other - size) <= _SAME_CUT * size + 200 * bool(size * other)
            for workload in workloads
        ]
        return Workload(*map(median, zip(*alike, strict=True))) if alike else None


def serving_seconds(run: Run) -> dict[Job, float]:
    """What the server spent on each job's calls, without their wait in its queue."""
    calls = [(call, job) for job in run.jobs for call in job.calls or ()]
    calls.sort(key=lambda pair: pair[0].returned)
    seconds: dict[Job, float] = defaultdict(float)
    for (_, job), (start, end) in zip(calls, serving(call for call, _ in calls), strict=True):
        seconds[job] += end - start
    return seconds
