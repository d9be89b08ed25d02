"""Runs `fedmq simulate` until a rule says stop, and keeps each run's rounds for the next call."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
TARGET = 0.55
_LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class Curve:
    rounds: list[dict]

    @property
    def minutes(self):
        return self.rounds[-1]["elapsed_s"] / 60 if self.rounds else 0

    @property
    def points(self):
        """Minutes and accuracy at each evaluation."""
        scored = (record for record in self.rounds if record["accuracy"] is not None)
        return [(record["elapsed_s"] / 60, record["accuracy"]) for record in scored]

    def minutes_to(self, target):
        return next((minutes for minutes, accuracy in self.points if accuracy >= target), None)

    def until(self, target):
        end = self.minutes_to(target) or self.minutes
        return Curve([record for record in self.rounds if record["elapsed_s"] / 60 <= end])

    def accuracy_at(self, limit):
        """That of the last evaluation by then."""
        return [0, *(accuracy for minutes, accuracy in self.points if minutes <= limit)][-1]

    def on_clock_of(self, timing):
        """These accuracies, at the times of another run that trains the same clients alike."""
        pairs = zip(self.rounds, timing.rounds, strict=True)
        return Curve([{**timed, "accuracy": learned["accuracy"]} for learned, timed in pairs])


@dataclass(frozen=True)
class Simulation:
    file: str
    profile: str = "pi3b-wifi"
    settings: dict = field(default_factory=dict)
    timing_only: bool = False

    @property
    def arguments(self):
        words = [str(HERE / self.file), "--profile", self.profile]
        for name, value in self.settings.items():
            words += ["--set", f"{name}={json.dumps(value)}"]
        return words + ["--timing-only"] * self.timing_only

    def run(self, out, enough=lambda _: False):
        """A run that was interrupted starts again, since a simulation cannot resume."""
        if not is_finished(out):
            print(f"Simulating {out.name}", file=sys.stderr, flush=True)
            shutil.rmtree(out, ignore_errors=True)
            command = [sys.executable, "-m", "fedmq", "simulate", *self.arguments, "--out", out]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                try:
                    while process.poll() is None and not enough(read_curve(out)):
                        with suppress(subprocess.TimeoutExpired):
                            process.wait(_LOOK_SECONDS)
                    if process.returncode:
                        raise SystemExit(f"The simulation in {out} failed.")
                finally:
                    process.terminate()
            (out / "finished").touch()
        return read_curve(out)


def is_finished(folder):
    return (folder / "finished").exists()


def read_curve(folder):
    path = folder / "rounds.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return Curve([json.loads(line) for line in whole_lines])
