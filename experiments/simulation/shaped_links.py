"""Record a real run over a shaped link, fit a profile, predict other runs, and then run them.

The agents are in a network namespace behind one link that `tc` shapes, so this needs root,
iproute2 and Mosquitto. It also needs an idle machine. Modelled devices do not compete for cores,
so no more than two train at once: the runs with more devices or other sizes of model use `echo`.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import click

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from hard_links import shaped_namespace
from harness import Bench, echo

RATE = "16mbit"
RECORDED = ["--devices", 2, "--clients", 2, "--epochs", 1, "--rounds", 8]
ROUNDS = 4
SIMULATED_ROUNDS = 30
VARIANTS = {
    "1 device for the 2 clients": ["--devices", 1],
    "3 epochs": ["--devices", 2, "--epochs", 3],
    "6 epochs": ["--devices", 2, "--epochs", 6],
    "`echo`, 150,000 parameters": echo(2, ROUNDS, 150_000),
    "`echo`, 600,000 parameters": echo(2, ROUNDS, 600_000),
    "`echo`, 300,000 parameters, 4 devices": echo(4, ROUNDS, 300_000),
}


def later_rounds(folder):
    """The first also starts the workers, or not, as earlier runs have left them."""
    lines = (folder / "rounds.jsonl").read_text().splitlines()
    return fmean(json.loads(line)["seconds"] for line in lines[1:])


def training_speed(folder):
    """Steps a second, which shows whether the machine kept the speed that was fitted."""
    lines = (folder / "mqtt.jsonl").read_text().splitlines()
    messages = (json.loads(line)["fields"] or {} for line in lines)
    jobs = {m["job"]: m for m in messages if m.get("steps") and m["round"] > 1}.values()
    if not jobs:
        return ""
    return f"{sum(job['steps'] for job in jobs) / sum(j['seconds']['train'] for j in jobs):.0f}"


class Fleet:
    def __init__(self, bench, inside):
        self._bench, self._inside, self._agents = bench, inside, []

    def run(self, *settings):
        wanted = settings[len(settings) - settings[::-1].index("--devices")]
        while len(self._agents) > wanted:
            agent = self._agents.pop()
            agent.terminate()
            agent.wait()
        for number in range(len(self._agents), wanted):
            self._agents.append(self._bench.agent(f"pi-{number}", "--threads", 1, via=self._inside))
        self._bench.finish(self._bench.server(*settings))
        return self._bench.out


def predict(recorded, out, settings):
    command = ["-m", "fedmq", "simulate", "--timing-only", "--profile", recorded, "--out", out]
    words = map(str, [*command, *settings, "--rounds", SIMULATED_ROUNDS])
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
    return later_rounds(out)


@click.command(help=__doc__)
def main():
    with shaped_namespace(RATE) as (host, inside), Bench() as bench:
        bench.mosquitto("set_tcp_nodelay true", host=host)
        fleet = Fleet(bench, inside)
        recorded = fleet.run(*RECORDED)
        runs = {label: [*RECORDED, "--rounds", ROUNDS, *more] for label, more in VARIANTS.items()}
        predictions = {
            label: predict(recorded, bench.folder / f"predicted-{number}", settings)
            for number, (label, settings) in enumerate(runs.items())
        }
        print((bench.folder / "predicted-0" / "profile.toml").read_text(), file=sys.stderr)
        print("| Run | Real steps/s | Real, s | Simulated, s | Error |\n|---|--:|--:|--:|--:|")
        speed, real = training_speed(recorded), later_rounds(recorded)
        print(f"| Recorded: 2 devices, 1 epoch | {speed} | {real:.2f} | | |")
        for label, settings in runs.items():
            out = fleet.run(*settings)
            speed, real, simulated = training_speed(out), later_rounds(out), predictions[label]
            error = simulated / real - 1
            print(
                f"| {label} | {speed} | {real:.2f} | {simulated:.2f} | {error:+.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
