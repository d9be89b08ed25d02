"""Minutes to 55% on CIFAR-10, for the baselines and each remedy. Prints tables and draws the plot.

Finished simulations are kept in the work folder, so the command goes on where it was stopped.
"""

import json
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean

import click
import tuning
from plot import draw
from simulations import HERE, TARGET, Simulation, read_curve

BASELINE, TUNED, RECOMMENDED = "wifi-baseline.toml", "wifi-tuned.toml", "wifi-recommended.toml"
SLOW_FLEET = str(HERE / "pi3b-wifi-slow-fifth.toml")
LONG_MINUTES = 30
GIVE_UP_MINUTES = 120
NETWORK_REMEDIES = {"compress": "int8", "fit_work": True, "fleet.spread_clients": True}


@dataclass(frozen=True)
class Row:
    key: str
    label: str
    file: str
    settings: dict = field(default_factory=dict)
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
        "+ SGD, server momentum, E = 1: recommended",
        RECOMMENDED,
        {"evaluation.every": 2},
        minutes=LONG_MINUTES,
        timing_matters=True,
    ),
]
STUDY_INT8 = Row("study-int8", "", BASELINE, {"compress": "int8", "rounds": 15})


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


def table(header, lines):
    rule = "|---|" + "--:|" * (len(header) - 1)
    head, *body = ("| " + " | ".join(map(str, line)) + " |" for line in [header, *lines])
    return "\n".join([head, rule, *body])


def arrival(curve):
    minutes = curve.minutes_to(TARGET)
    return f"{minutes:.1f}" if minutes else f"over {curve.minutes:.1f}"


def summary_line(label, curves, slow_curves):
    """Minutes are given for each seed, and the rest for seed 0."""
    first = curves[0]
    later = first.until(TARGET).rounds[1:]
    return [
        label,
        f"{fmean(record['seconds'] for record in later):.1f}",
        f"{fmean(record['bytes_down'] + record['bytes_up'] for record in later) / 1e6:.1f}",
        len(later) + 1 if first.minutes_to(TARGET) else "",
        ", ".join(map(arrival, curves)),
        f"{first.accuracy_at(LONG_MINUTES):.1%}" if first.minutes >= LONG_MINUTES else "",
        ", ".join(map(arrival, slow_curves)),
    ]


def tuning_table(benchmark):
    lines = [
        [
            name,
            ", ".join(f"`{key}={value}`" for key, value in trial.settings.items()),
            len(trial.curve.rounds),
            f"{max(accuracy for _, accuracy in trial.curve.points):.1%}",
            arrival(trial.curve),
        ]
        for name, grid in tuning.read_grids().items()
        for trial in tuning.race(name, grid, benchmark.data_dir, benchmark.work)
    ]
    return table(["Grid", "Settings", "Rounds", "Best accuracy", "Minutes to 55%"], lines)


def compression_line(lossless, packed):
    pairs = list(zip(lossless.rounds, packed.rounds, strict=False))
    before, after = (
        sum(record["bytes_down"] + record["bytes_up"] for record in side[1:])
        for side in zip(*pairs, strict=True)
    )
    gaps = [100 * (lossy["accuracy"] - exact["accuracy"]) for exact, lossy in pairs]
    return (
        f"From round 2, int8 sends {before / after:.2f} times fewer bytes. After round {len(gaps)} "
        f"it is {gaps[-1]:+.1f} points from lossless, and never beyond {max(map(abs, gaps)):.1f}."
    )


def slow_clients_line(folder):
    homes = json.loads((folder / "clients.json").read_text())["devices"]
    slow = [client for client, device in homes.items() if device.startswith("slow")]
    rounds = read_curve(folder).rounds
    shares = [[r["work"][client] for r in rounds[1:] if client in r["work"]] for client in slow]
    return (
        f"Each of the {len(slow)} clients on slow devices trained in {min(map(len, shares))} to "
        f"{max(map(len, shares))} of the {len(rounds) - 1} rounds after the first, for "
        f"{fmean(chain(*shares)):.2f} epochs on average; "
        f"{sum(len(record['missing']) for record in rounds)} replies were left out."
    )


@click.command(help=__doc__)
@click.option("--data-dir", type=click.Path(path_type=Path), help="Where CIFAR-10 is.")
@click.option("--work", type=click.Path(path_type=Path), default="runs/stragglers")
@click.option("--seeds", type=click.IntRange(1), default=1, show_default=True)
@click.option("--tune", is_flag=True, help="First race the settings in grid.toml.")
@click.option("--plot", type=click.Path(path_type=Path), help="By default in the work folder.")
def main(data_dir, work, seeds, tune, plot):
    work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(data_dir and data_dir.absolute(), work.absolute())
    if tune:
        print(tuning_table(benchmark), end="\n\n", flush=True)
    lines, even, uneven = [], {}, {}
    for row in ROWS:
        curves = [benchmark.train(row, seed) for seed in range(seeds)]
        slow = [benchmark.on_slow_fleet(row, seed) for seed in range(seeds) if row.on_slow_fleet]
        lines.append(summary_line(row.label, curves, slow))
        even[row.label] = curves[0]
        if slow:
            uneven[row.label] = slow[0]
    rows = {row.key: row for row in ROWS}
    for row in rows["study-e1"], rows["tuned"]:
        free = [benchmark.retime(row, seed, "free", pin_clients=False) for seed in range(seeds)]
        slow = [
            benchmark.retime(row, seed, "free-slow", slow=True, pin_clients=False)
            for seed in range(seeds)
        ]
        lines.append(summary_line(f"{row.label}, not pinned", free, slow))
    header = ["Settings", "Round, s", "Round, MB", "Rounds to 55%", "Minutes to 55%"]
    header += [f"At {LONG_MINUTES} min", "Minutes, a fifth slow"]
    print(table(header, lines), end="\n\n")
    for lossless, packed in (rows["study-e1"], STUDY_INT8), (rows["tuned"], rows["int8"]):
        curves = benchmark.train(lossless, 0), benchmark.train(packed, 0)
        print(f"{lossless.label}. {compression_line(*curves)}")
    print(slow_clients_line(work / "recommended-seed0-slow"))
    panels = {"20 Pis on Wi-Fi": even, "Four of them five times slower": uneven}
    draw(panels, plot or work / "time-to-accuracy.png")


if __name__ == "__main__":
    main()
