"""The server's peak memory with a 45 MB `echo` model, from 5 and from 20 agents."""

from harness import MB, PARAMETERS_IN_45_MB, Bench, echo, peak_rss_at_exit


def peak(agents):
    with Bench() as bench:
        bench.mosquitto()
        bench.swarm(agents)
        most = peak_rss_at_exit(bench.server(*echo(agents, 3, PARAMETERS_IN_45_MB)))
        seconds = ", ".join(f"{r['seconds']:.1f}" for r in bench.rounds())
    print(f"{agents:>2} agents: {most / MB:.0f} MB at the peak; rounds of {seconds} s")
    return most


if __name__ == "__main__":
    few, many = peak(5), peak(20)
    print(f"Ratio: {many / few:.2f}")
