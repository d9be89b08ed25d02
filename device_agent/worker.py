"""The worker process: `python -m device_agent.worker SOCKET_FD OPTIONS_JSON`."""

import asyncio
import faulthandler
import json
import os
import queue
import signal
import socket
import sys
import threading
import time

from device_agent import frames
from fedmq.executors import Work, WorkFailed

_REPORT_SECONDS = 0.2


class _Cancelled(BaseException):
    """Passes through an algorithm's own `except Exception`."""


class _Agent:
    """The other end of the socket. A thread listens, so it is heard in the middle of a job."""

    def __init__(self, connection: socket.socket) -> None:
        self.jobs: queue.SimpleQueue[tuple[Work, threading.Event]] = queue.SimpleQueue()
        self._connection = connection
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, fields: frames.Frame | None = None) -> None:
        self._connection.sendall(frames.pack(kind, fields))

    def _listen(self) -> None:
        cancelled = threading.Event()
        try:
            with self._connection.makefile("rb") as stream:
                while head := stream.read(frames.LENGTH.size):
                    kind, fields = frames.unpack(stream.read(*frames.LENGTH.unpack(head)))
                    if kind == "work":
                        cancelled = threading.Event()
                        self.jobs.put((frames.to_work(fields), cancelled))
                    else:
                        cancelled.set()
        finally:
            os._exit(0)  # The agent is gone, and nobody wants what is being trained.


class _Progress:
    def __init__(self, agent: _Agent, cancelled: threading.Event) -> None:
        self._agent = agent
        self._cancelled = cancelled
        self._samples = 0
        self._reported = -_REPORT_SECONDS

    async def tick(self, samples: int) -> bool:
        if self._cancelled.is_set():
            raise _Cancelled
        self._samples += samples
        if (now := time.monotonic()) - self._reported >= _REPORT_SECONDS:
            self._reported = now
            self._agent.send("progress", {"samples": self._samples})
        return True


async def _serve(agent: _Agent, options: frames.Frame) -> None:
    # Imported late, so that a crash while loading torch already leaves its Python stack.
    from device_agent.jobs import perform
    from fedmq.learning.hardware import configure

    configure(options["threads"])
    while True:
        work, cancelled = agent.jobs.get()
        try:
            done = await perform(work, options["processor"], _Progress(agent, cancelled).tick)
            agent.send("done", vars(done))
            del done
        except WorkFailed as failure:
            agent.send("failed", vars(failure))
        except _Cancelled:
            agent.send("cancelled")
        del work


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    connection.set_inheritable(False)
    asyncio.run(_serve(_Agent(connection), json.loads(sys.argv[2])))


if __name__ == "__main__":
    main()
