"""One seed, run five ways: each should end with the same `model_sha256`."""

from harness import Bench

JOB = ["--clients", 10, "--per-round", 5, "--alpha", 1, "--rounds", 3, "--seed", 1]


def main():
    hashes = {}
    with Bench() as bench:
        for broker in ("mosquitto", "embedded"):
            for devices in (1, 5):
                setup = ["--devices", devices, "--set", f"machine.broker_program={broker}"]
                summary = bench.finish(bench.train("run", *JOB, *setup))
                hashes[f"run, {broker}, {devices} devices"] = summary["model_sha256"]
        bench.mosquitto()
        for name in ("a", "b", "c"):
            bench.agent(name, "--threads", 1)
        summary = bench.finish(bench.server(*JOB, "--devices", 3))
        hashes["server, 3 agents"] = summary["model_sha256"]
    for way, digest in hashes.items():
        print(f"{way:<28}{digest[:16]}")
    print(f"Distinct hashes: {len(set(hashes.values()))}")


if __name__ == "__main__":
    main()
