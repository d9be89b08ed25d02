"""The agent's handle on one worker process, which may crash or hang at any moment."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from device_agent import frames
from device_agent.watchdog import Watchdog
from fedmq.concurrency import cancel, race
from fedmq.executors import Done, Work, WorkFailed
from fedmq.processes import POLITE_THREADS, kill_child, start_child
from fedmq.protocol.messages import DETAIL_CHARACTERS

_CANCEL_SECONDS = 2
_LAST_WORDS_SECONDS = 0.3
_ENVIRONMENT = {
    # NumPy's pool would only take memory: torch has its own.
    "OPENBLAS_NUM_THREADS": "1",
    **POLITE_THREADS,
}
_SIGNAL_HINTS = {
    signal.SIGKILL: "most likely for want of memory",
    signal.SIGILL: "this torch build does not suit the CPU; on a Pi 4 install torch 2.9.1",
}


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.pid = process.pid
        self._process = process
        self._writer = writer
        self._frames: asyncio.Queue[tuple[str, frames.Frame]] = asyncio.Queue()
        self._stderr = b""
        self._readers = [
            asyncio.create_task(self._read_frames(reader)),
            asyncio.create_task(self._read_stderr()),
        ]
        self._busy = False
        self._broken = False

    @classmethod
    async def start(cls, options: frames.Frame) -> "WorkerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=2**20)
            try:
                process = await start_child(
                    *(sys.executable, "-P", "-m", "device_agent.worker"),
                    *(str(theirs.fileno()), json.dumps(options)),
                    pass_fds=[theirs.fileno()],
                    stderr=asyncio.subprocess.PIPE,
                    env={**_ENVIRONMENT, **os.environ},
                )
            except BaseException:
                writer.close()
                raise
        return cls(process, reader, writer)

    @property
    def usable(self) -> bool:
        return not self._broken and self._process.returncode is None

    @property
    def rss(self) -> int:
        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.Error:
            return 0

    async def run(self, work: Work, progress: Callable[[int], None]) -> Done:
        self._stderr = b""
        self._busy = True
        self._writer.write(frames.pack("work", vars(work)))
        watchdog = Watchdog(work.timeout)

        def note(samples: int) -> None:
            watchdog.batch_finished()
            progress(samples)

        kind, fields = await race(self._last_frame(note), self._watch(watchdog))
        if kind == "done":
            return frames.to_done(fields)
        if kind == "failed":
            raise WorkFailed(**fields)
        raise await self._cause_of_death()

    async def settle(self) -> None:
        """End a job that was abandoned. A worker that stops at its next batch stays warm."""
        if self._busy and self.usable:
            self._writer.write(frames.pack("cancel"))
            try:
                async with asyncio.timeout(_CANCEL_SECONDS):
                    await self._last_frame(lambda _: None)
            except TimeoutError:
                self._broken = True

    async def stop(self) -> None:
        kill_child(self._process)
        self._writer.close()
        await self._process.wait()
        await cancel(self._readers)

    async def _last_frame(self, progress: Callable[[int], None]) -> tuple[str, frames.Frame]:
        while (frame := await self._frames.get())[0] == "progress":
            progress(frame[1]["samples"])
        self._busy = False
        return frame

    async def _watch(self, watchdog: Watchdog) -> NoReturn:
        while True:
            await asyncio.sleep(watchdog.interval)
            if why := watchdog.check(self._activity()):
                self._broken = True
                with suppress(ProcessLookupError):
                    self._process.send_signal(signal.SIGUSR1)  # It prints where it is stuck.
                await asyncio.sleep(_LAST_WORDS_SECONDS)
                raise WorkFailed("hang", f"the worker hung: it {why}", self._last_words())

    def _activity(self) -> object:
        """Coarse, so that a library's idle threads do not pass for work."""
        try:
            process = psutil.Process(self.pid)
            times = process.cpu_times()
            read = process.io_counters().read_bytes if sys.platform == "linux" else 0
        except psutil.Error:
            return None
        return round(times.user + times.system, 1), read

    async def _cause_of_death(self) -> WorkFailed:
        await asyncio.wait(self._readers, timeout=_CANCEL_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await self._process.wait()
        status = self._process.returncode
        if status is not None and -status in set(signal.Signals):
            killer = signal.Signals(-status)
            hint = f" ({_SIGNAL_HINTS[killer]})" if killer in _SIGNAL_HINTS else ""
            summary = f"the worker was killed by {killer.name}{hint}"
        else:
            summary = f"the worker exited with status {status}"
        return WorkFailed("crash", summary, self._last_words())

    def _last_words(self) -> str:
        # The list of extension modules that follows a fatal error would crowd out the stack.
        return self._stderr.decode(errors="replace").partition("\nExtension modules:")[0].strip()

    async def _read_frames(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                (length,) = frames.LENGTH.unpack(await reader.readexactly(frames.LENGTH.size))
                self._frames.put_nowait(frames.unpack(await reader.readexactly(length)))
        self._broken = True
        self._frames.put_nowait(("died", {}))

    async def _read_stderr(self) -> None:
        while self._process.stderr and (text := await self._process.stderr.read(2**16)):
            self._stderr = (self._stderr + text)[-4 * DETAIL_CHARACTERS :]
            with suppress(OSError):
                print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)
