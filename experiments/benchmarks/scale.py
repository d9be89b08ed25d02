"""Rounds of 1.6 MB `echo` updates from 100 and from 1,000 agents, through stock Mosquitto."""

from statistics import median

from harness import MB, Bench, echo
from safetensors.numpy import load_file

ROUNDS = 3


def round_seconds(agents):
    with Bench() as bench:
        bench.mosquitto()
        bench.swarm(agents)
        bench.finish(bench.server(*echo(agents, ROUNDS)))
        rounds = bench.rounds()
        values = load_file(bench.out / "model.safetensors")["values"]
    exact = bool((values == ROUNDS * (agents + 1) / 2).all())
    seconds = ", ".join(f"{r['seconds']:.2f}" for r in rounds)
    print(
        f"{agents:>5} agents: rounds of {seconds} s; {rounds[-1]['bytes_down'] / MB:,.0f} MB down; "
        f"{sum(r['reported'] for r in rounds)} of {ROUNDS * agents} updates; exact mean: {exact}"
    )
    return median(r["seconds"] for r in rounds)


if __name__ == "__main__":
    few, many = round_seconds(100), round_seconds(1000)
    print(f"Ratio of median rounds: {many / few:.1f}")
