"""Minutes to 55% on CIFAR-10, for the baselines and each remedy. Prints tables and draws the plot.

Finished simulations are kept in the work folder, so the command goes on where it was stopped.
"""

from dataclasses import dataclass, field
from pathlib import Path

import click
import tuning
from plot import draw
from simulations import HERE, TARGET, Simulation

BASELINE, TUNED, RECOMMENDED = "wifi-baseline.toml", "wifi-tuned.toml", "wifi-recommended.toml"
SLOW_FLEET = str(HERE / "pi3b-wifi-slow-fifth.toml")
LONG_MINUTES = 50
GIVE_UP_MINUTES = 120
NETWORK_REMEDIES = {"compress": "int8", "fit_work": True, "fleet.spread_clients": True}


@dataclass(frozen=True)
class Row:
    key: str
    label: str
    file: str
    settings: dict = field(default_factory=dict)
    seeds: int = 1
    minutes: float = 0
    """Seed 0 lasts this long even if it reaches the target sooner."""
    timing_matters: bool = False
    """If not, it learns the same bits on any fleet, and the slow one needs only its clock."""
    on_slow_fleet: bool = True


ROWS = [
    Row("study-e1", "The study's settings, E = 1", BASELINE, minutes=LONG_MINUTES),
    Row("study-e10", "The study's settings, E = 10", BASELINE, {"epochs": 10}),
    Row("tuned", "Tuned FedAvg", TUNED, minutes=LONG_MINUTES),
    Row("int8", "+ int8", TUNED, {"compress": "int8"}, on_slow_fleet=False),
    Row("network", "+ spread clients, fitted work", TUNED, NETWORK_REMEDIES, on_slow_fleet=False),
    Row(
        "recommended",
        "+ SGD, server momentum: recommended",
        RECOMMENDED,
        {"evaluation.every": 2},
        minutes=LONG_MINUTES,
        timing_matters=True,
    ),
]


@dataclass(frozen=True)
class Benchmark:
    data_dir: Path | None
    work: Path

    def train(self, row, seed, *, slow=False):
        minutes = 0 if seed or slow else row.minutes
        return self._simulation(row, seed, slow, {"max_minutes": GIVE_UP_MINUTES}).run(
            self.work / f"{row.key}-seed{seed}{'-slow' * slow}",
            lambda curve: curve.minutes >= minutes and curve.minutes_to(TARGET),
        )

    def on_slow_fleet(self, row, seed):
        if row.timing_matters:
            return self.train(row, seed, slow=True)
        return self.retime(row, seed, "slow", slow=True)

    def retime(self, row, seed, name, *, slow=False, **changes):
        learned = self.train(row, seed)
        length = {"rounds": len(learned.rounds), "max_minutes": 1e6}
        timing = self._simulation(row, seed, slow, length | changes, timing_only=True)
        return learned.on_clock_of(timing.run(self.work / f"{row.key}-seed{seed}-{name}-clock"))

    def _simulation(self, row, seed, slow, changes, *, timing_only=False):
        settings = {"seed": seed, **row.settings, **changes}
        if self.data_dir:
            settings["data_dir"] = str(self.data_dir)
        return Simulation(row.file, SLOW_FLEET if slow else "pi3b-wifi", settings, timing_only)
