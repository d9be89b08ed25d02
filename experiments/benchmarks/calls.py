"""A split-learning call against a bare chunked aiomqtt echo, on loopback Mosquitto.

The call goes from a worker through its agent and the broker to the server's thread, and back. The
echo is two plain aiomqtt clients, each in a process of its own. The two take turns, and the
medians are compared.
"""

import asyncio
import socket
import statistics
import sys
import time
from pathlib import Path
from urllib.parse import urlparse

import aiomqtt
from harness import Bench

LARGE, SMALL = 12 * 24_576 * 4, 256
CALLS, TURNS = 100, 5
CHUNK = 256 * 1024

ALGORITHM = """
import statistics, time
import torch
import fedmq

class Mirror:
    def answer(self, request):
        return request

    def result(self):
        return {}

class Calls(fedmq.Algorithm):
    needs_data = False
    size: int
    calls: int
    report: str

    def init(self, task):
        return {"weights": {}}

    async def step(self, state, fleet):
        (reply,) = await fleet.gather({0: fedmq.Offer(serve=Mirror)})
        open(self.report, "w").write(str(reply.load()["seconds"]))
        return state

    async def train(self, payload, device):
        seconds = []
        for _ in range(self.calls):
            values = torch.rand(self.size // 4)
            began = time.perf_counter()
            await device.call({"activations": values})
            seconds.append(time.perf_counter() - began)
        return {"seconds": statistics.median(seconds)}
"""


def client(url):
    no_delay = (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return aiomqtt.Client("127.0.0.1", urlparse(url).port, socket_options=[no_delay])


async def send(mqtt, topic, data):
    for start in range(0, len(data), CHUNK):
        await mqtt.publish(topic, data[start : start + CHUNK])


async def receive(mqtt, size):
    chunks = [(await anext(mqtt.messages)).payload for _ in range(0, size, CHUNK)]
    return b"".join(chunks)


async def mirror(url, size):
    """As a server must, it answers once it has the whole."""
    async with client(url) as mqtt:
        await mqtt.subscribe("ping")
        await mqtt.publish("ready", b"1", retain=True)
        for _ in range(CALLS):
            await send(mqtt, "pong", await receive(mqtt, size))
        await mqtt.publish("ready", b"", retain=True)


async def ping(url, size):
    async with client(url) as mqtt:
        await mqtt.subscribe([("ready", 0), ("pong", 0)])
        await anext(mqtt.messages)
        await mqtt.unsubscribe("ready")
        data, seconds = bytes(size), []
        for _ in range(CALLS):
            began = time.perf_counter()
            await send(mqtt, "ping", data)
            await receive(mqtt, size)
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def echo_seconds(bench, size):
    other = bench.start(sys.executable, __file__, bench.url, size)
    seconds = asyncio.run(ping(bench.url, size))
    other.wait()
    return seconds


def call_seconds(bench, file, size):
    report = bench.folder / "seconds"
    given = {"size": size, "calls": CALLS, "report": report}
    settings = [word for key, v in given.items() for word in ("--set", f"algorithm.{key}={v}")]
    bench.finish(bench.server("--algorithm", file, "--clients", 1, "--rounds", 1, *settings))
    return float(report.read_text())


def main():
    with Bench() as bench:
        bench.mosquitto("set_tcp_nodelay true")
        (file := Path(bench.folder, "calls.py")).write_text(ALGORITHM)
        bench.agent("pi", "--algorithm", file, "--threads", 1, "--priority", "normal")
        for size, turns in ((LARGE, TURNS), (SMALL, 1)):
            pairs = [
                (echo_seconds(bench, size), call_seconds(bench, file, size)) for _ in range(turns)
            ]
            echo, call = map(statistics.median, zip(*pairs, strict=True))
            print(
                f"{size:>9,} bytes each way: call {1000 * call:.2f} ms, "
                f"echo {1000 * echo:.2f} ms, ratio {call / echo:.2f}"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(mirror(sys.argv[1], int(sys.argv[2])))
    else:
        main()
