"""A 45 MB model through grudging brokers, and training over 1 Mbit/s with every core busy.

The slow link is a network namespace shaped with `tc`, so that part needs root and iproute2.
"""

import json
import os
import subprocess
from contextlib import contextmanager

import click
from harness import MB, PARAMETERS_IN_45_MB, Bench, echo

BROKERS = {
    "stock": [],
    "10-message queue": ["max_queued_messages 10"],
    "128 KB packets": ["max_packet_size 128000"],
    "32 KB packets": ["max_packet_size 32000"],
}


@contextmanager
def shaped_namespace(rate, number=0):
    """Yields the address of our end, and the prefix that runs a command at the other.

    Links that exist at once need a `number` each, and can all reach the address of any.
    """
    name = f"fq{os.getpid()}-{number}"
    near, far = (f"198.18.7.{4 * number + end}" for end in (1, 2))
    inside = ["ip", "netns", "exec", name]
    shape = f"root tbf rate {rate} burst 16kb latency 400ms"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for where, command in [
            ([], f"ip link add {name} type veth peer name far netns {name}"),
            ([], f"ip address add {near}/30 dev {name}"),
            ([], f"ip link set {name} up"),
            ([], f"tc qdisc add dev {name} {shape}"),
            (inside, f"ip address add {far}/30 dev far"),
            (inside, "ip link set far up"),
            (inside, f"ip route add 198.18.7.0/24 via {near}"),
            (inside, f"tc qdisc add dev far {shape}"),
        ]:
            subprocess.run([*where, *command.split()], check=True)
        yield near, inside
    finally:
        # It would go with the namespace, but too late for a next link of the same name.
        subprocess.run(["ip", "link", "delete", name], check=False)
        subprocess.run(["ip", "netns", "delete", name], check=True)


def reconnections(log):
    """After the first job: before it, an agent reconnects if its new link has only just come up."""
    connections, before = set(), None
    for line in log.read_text().splitlines():
        fields = json.loads(line)["fields"] or {}
        if before is None and "job" in fields:
            before = len(connections)
        if fields.get("type") == "status":
            connections.add((fields["boot"], fields["connection"]))
    return len(connections) - before


def report(label, bench):
    (record,) = bench.rounds()
    print(
        f"{label:<18}{record['seconds']:7.1f} s  down {record['bytes_down'] / MB:6.1f} MB  "
        f"up {record['bytes_up'] / MB:6.1f} MB  missing {len(record['missing'])}  "
        f"agents' reconnections {reconnections(bench.out / 'mqtt.jsonl')}"
    )


@click.command(help=__doc__)
@click.option("--slow-45mb", is_flag=True, help="Also send 45 MB over 1 Mbit/s: 13 minutes.")
def main(slow_45mb):
    for label, lines in BROKERS.items():
        with Bench() as bench:
            bench.mosquitto(*lines)
            bench.swarm(5)
            bench.finish(bench.server(*echo(5, 1, PARAMETERS_IN_45_MB)))
            report(label, bench)
    with shaped_namespace("1mbit") as (host, inside), Bench() as bench:
        bench.mosquitto(host=host)
        for name in ("a", "b"):
            bench.agent(name, "--threads", os.cpu_count(), via=inside)
        bench.finish(bench.server("--devices", 2, "--clients", 2, "--rounds", 1, "--epochs", 30))
        report("1 Mbit/s, training", bench)
        if slow_45mb:
            bench.finish(bench.server(*echo(1, 1, PARAMETERS_IN_45_MB)))
            report("1 Mbit/s, 45 MB", bench)


if __name__ == "__main__":
    main()
