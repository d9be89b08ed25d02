"""What a device pays: an agent's memory, its worker's peak on CIFAR-10, and start-up time."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import click
import psutil
from harness import MB, PI_STUDY, Bench, peak_rss, rss


def seconds_for(*command):
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


@click.command(help=__doc__)
@click.option("--data-dir", required=True, help="Holds CIFAR-10.")
def main(data_dir):
    fedmq = Path(sys.executable).with_name("fedmq")
    pairs = [(seconds_for(fedmq, "-h"), seconds_for(sys.executable, "-c", "")) for _ in range(9)]
    ours, bare = map(median, zip(*pairs, strict=True))
    print(f"fedmq --help: {ours:.3f} s; Python doing nothing: {bare:.3f} s")

    with Bench() as bench:
        bench.mosquitto()
        agent = bench.agent("pi", "--data-dir", data_dir, "--threads", 1)
        server = bench.server(*PI_STUDY, "--rounds", 2, "--data-dir", data_dir)
        worker_peak = 0
        while server.poll() is None:
            for worker in psutil.Process(agent.pid).children():
                try:
                    worker_peak = max(worker_peak, peak_rss(worker.pid))
                except (OSError, IndexError):
                    continue  # It has just ended.
            time.sleep(0.2)
        bench.finish(server)
        psutil.wait_procs(psutil.Process(agent.pid).children(), timeout=10)
        torch = any("torch" in mapped.path for mapped in psutil.Process(agent.pid).memory_maps())
        print(f"Agent, idle after a run: {rss(agent.pid) / MB:.1f} MB; torch loaded: {torch}")
        print(f"Agent, peak: {peak_rss(agent.pid) / MB:.1f} MB")
        print(f"Worker, peak: {worker_peak / MB:.0f} MB")


if __name__ == "__main__":
    main()
