"""Three rounds of the quick start under each algorithm, or under those that are named."""

import sys

from harness import MB, Bench

from fedmq.algorithms.registry import ALGORITHMS

with Bench() as bench:
    for name in sys.argv[1:] or [name for name in ALGORITHMS if name != "echo"]:
        summary = bench.finish(bench.train("run", "--algorithm", name, "--rounds", 3))
        tiers = "".join(f", {tier} {value:.1%}" for tier, value in summary.get("tiers", {}).items())
        sent = bench.rounds()[-1]["bytes_up"] / MB
        print(f"{name}: {summary['accuracy']:.1%}{tiers}; {sent:.2f} MB up in round 3", flush=True)
