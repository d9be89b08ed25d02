"""Memory and an agent's disk use over 1,000 rounds of 1.6 MB `echo` updates."""

import time
from statistics import median

import psutil
from harness import MB, Bench, echo, rss

ROUNDS = 1000
SPANS = [range(100, 300), range(400, 600), range(780, 980)]


def main():
    with Bench() as bench:
        bench.mosquitto("set_tcp_nodelay true")
        agent, _ = (bench.agent(name, "--threads", 1) for name in ("a", "b"))
        server = bench.server(*echo(2, ROUNDS))
        samples = []
        while server.poll() is None and (done := len(bench.rounds())) < SPANS[-1].stop:
            if done:
                (worker,) = psutil.Process(agent.pid).children()
                watched = {"server": server, "agent": agent, "worker": worker}
                sample = {f"{name} memory": rss(process.pid) for name, process in watched.items()}
                sample["broker memory"] = rss(bench.broker.pid)
                files = (path for path in (bench.folder / "a").rglob("*") if path.is_file())
                sample["agent's state folder"] = sum(path.stat().st_size for path in files)
                writers = (psutil.Process(agent.pid), worker)
                sample["agent's writes so far"] = sum(p.io_counters().write_bytes for p in writers)
                samples.append((done, sample))
            time.sleep(0.25)
        bench.finish(server)
    print(f"{'Median MB in rounds':<24}" + "".join(f"{s.start:>8}-{s.stop}" for s in SPANS))
    for name in samples[0][1]:
        medians = (median(sample[name] for done, sample in samples if done in s) for s in SPANS)
        print(f"{name:<24}" + "".join(f"{value / MB:>12.1f}" for value in medians))


if __name__ == "__main__":
    main()
