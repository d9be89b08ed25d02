"""Running a command's coroutine so that Ctrl-C and SIGTERM stop it in good order."""

import asyncio
import errno
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(Exception):
    pass


def run_until_signal(
    work: Coroutine[Any, Any, T], run: Callable[[Coroutine[Any, Any, T]], T] = asyncio.run
) -> T:
    """The first signal cancels `work` and raises `Interrupted`; a later one exits at once."""

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
        first: list[float] = []

        def stop(*_: object) -> None:
            if not first:
                first.append(time.monotonic())
                loop.call_soon_threadsafe(task.cancel)
            elif time.monotonic() - first[0] > 1:  # `timeout` and shells send one signal twice.
                os._exit(1)

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        # Not `loop.add_signal_handler`: it passes signals through a pipe that a busy MQTT client
        # fills, and then loses them.
        before = {number: signal.signal(number, stop) for number in numbers}
        loop.set_exception_handler(_ignore_closed_sockets)
        try:
            return await task
        except asyncio.CancelledError:
            raise Interrupted from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    return run(main())


def _ignore_closed_sockets(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """aiomqtt may ask to watch a socket that closed a moment before, or leave that unread."""
    error = context.get("exception")
    closed = isinstance(error, OSError) and error.errno == errno.EBADF
    if not closed and type(error).__module__ != "aiomqtt.exceptions":
        loop.default_exception_handler(context)
