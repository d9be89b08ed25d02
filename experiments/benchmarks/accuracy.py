"""The quick start, and the Pi study's E = 1 job (48.0 ± 0.9% in its Table 2)."""

import time

import click
from harness import PI_STUDY, Bench


@click.command(help=__doc__)
@click.option("--data-dir", required=True, help="Holds CIFAR-10.")
@click.option("--seeds", default=1)
def main(data_dir, seeds):
    with Bench() as bench:
        began = time.monotonic()
        summary = bench.finish(bench.train("run"))
        first = next((r["round"] for r in bench.rounds() if r["accuracy"] >= 0.7), None)
        print(
            f"fedmq run: {summary['accuracy']:.1%} after {time.monotonic() - began:.0f} s in all; "
            f"70% first passed in round {first}"
        )
        for seed in range(seeds):
            job = [*PI_STUDY, "--rounds", 20, "--data-dir", data_dir, "--seed", seed]
            summary = bench.finish(bench.train("run", *job))
            print(f"CIFAR-10, seed {seed}: {summary['accuracy']:.1%}, {summary['elapsed_s']:.0f} s")


if __name__ == "__main__":
    main()
