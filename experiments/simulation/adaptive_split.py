"""Round times of adaptive-split, FedAvg and SplitFed v1 on the survey's testbed, by timing only.

As in the survey's section 6, each of 14 devices trains the Large model for 2 epochs of 1,000
images, in batches of 12. Blank images of CIFAR-10's shape stand in for the data.
"""

import logging
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import click
from pi_study import write_blank_cifar

from fedmq.simulation.profile import built_in
from fedmq.simulation.trials import try_out

SETTINGS = {
    "dataset": "cifar10",
    "model": "allconv",
    "clients": 14,
    "devices": 14,
    "pin_clients": True,
    "epochs": 2,
    "batch_size": 12,
    "partition.max_samples": 1000,
}
# The survey's Table 10: seconds of training with SplitFed v1, plain and U-shaped.
TABLE_10 = {
    "agx-orin": (22.93, 27.37),
    "orin-nano": (17.45, 20.10),
    "lattepanda": (27.84, 29.68),
    "orange-pi": (30.39, 34.47),
}
JETSONS = {"agx-orin": 1, "orin-nano": 3}
# splitfed-v1 narrows allconv's first layer, as the survey does. With one fixed cut, adaptive-split
# is SplitFed v1 on the model as it is.
COMPARED = {
    "allconv": {
        "FedAvg": {"algorithm.name": "fedavg"},
        "SplitFed v1": {"algorithm.name": "adaptive-split", "algorithm.cut": "conv2"},
        "adaptive-split": {"algorithm.name": "adaptive-split"},
    },
    "allconv-split": {
        "FedAvg": {"algorithm.name": "fedavg"},
        "SplitFed v1": {"algorithm.name": "splitfed-v1"},
        "adaptive-split": {"algorithm.name": "adaptive-split"},
    },
}
ROUNDS = 5


def kind(device):
    return next(name for name in TABLE_10 if device.startswith(name))


def split_seconds(settings, profile, u_shaped=False):
    """The mean time in training steps of each kind of device, after the first round."""
    chosen = {"algorithm.name": "splitfed-v1", "algorithm.u_shaped": u_shaped}
    seconds = defaultdict(list)
    for job in try_out(settings | chosen, profile, rounds=2).run.rounds[1].jobs:
        seconds[kind(job.device)].append(sum(job.phases()[p] for p in ("train", "call", "serve")))
    return {name: fmean(values) for name, values in seconds.items()}


def fit_server(settings, profile):
    """The speed at which the Jetsons, which mostly wait for the server, take Table 10's time."""
    target = fmean([TABLE_10[name][0] for name in JETSONS], JETSONS.values())
    low, high = 200, 20_000
    while high / low > 1.02:
        middle = (low * high) ** 0.5
        server = profile.server.model_copy(update={"gflops": middle})
        seconds = split_seconds(settings, profile.model_copy(update={"server": server}))
        too_slow = fmean([seconds[name] for name in JETSONS], JETSONS.values()) > target
        low, high = (middle, high) if too_slow else (low, middle)
    return (low * high) ** 0.5


def compare(settings, profile):
    print("| Model | Algorithm | Round 1, s | Later rounds, s | Offloading | MB a round |")
    print("|---|---|--:|--:|--:|--:|")
    for model, algorithms in COMPARED.items():
        for name, chosen in algorithms.items():
            records, run = try_out(settings | chosen | {"model": model}, profile, ROUNDS)
            later = fmean(record.seconds for record in records[1:])
            moved = (records[-1].bytes_down + records[-1].bytes_up) / 1e6
            offloading = sum(bool(job.calls) for job in run.rounds[-1].jobs)
            cells = [f"{records[0].seconds:.1f}", f"{later:.1f}", offloading, f"{moved:,.0f}"]
            print(f"| `{model}` | {name} | {' | '.join(map(str, cells))} |", flush=True)


def check(settings, profile):
    print(
        "\n| Device | SplitFed v1, s | Simulated | U-shaped, s | Simulated |\n|---|--:|--:|--:|--:|"
    )
    plain, shaped = (split_seconds(settings, profile, u_shaped) for u_shaped in (False, True))
    for name, (first, second) in TABLE_10.items():
        print(f"| {name} | {first} | {plain[name]:.1f} | {second} | {shaped[name]:.1f} |")


@click.command(help=__doc__)
@click.option(
    "--fit", is_flag=True, help="Only find the server's speed from the survey's Table 10."
)
def main(fit):
    logging.disable(logging.INFO)
    profile = built_in("survey-testbed")
    with tempfile.TemporaryDirectory() as scratch:
        write_blank_cifar(Path(scratch, "cifar-10-batches-bin"))
        settings = SETTINGS | {"data_dir": scratch}
        if fit:
            print(f"The server computes at {fit_server(settings, profile):,.0f} GFLOPS.")
        else:
            compare(settings, profile)
            check(settings, profile)


if __name__ == "__main__":
    main()
