"""Running a command's coroutine so that Ctrl-C and SIGTERM stop it in good order."""

import asyncio
import errno
import os
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(Exception):
    pass


def run_until_signal(work: Coroutine[Any, Any, T]) -> T:
    """The first signal cancels `work` and raises `Interrupted`; a later one exits at once."""

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
        first: list[float] = []

        def stop() -> None:
            if not first:
                first.append(loop.time())
                task.cancel()
            elif loop.time() - first[0] > 1:  # `timeout` and shells send one signal twice.
                os._exit(1)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, stop)
        loop.set_exception_handler(_ignore_closed_sockets)
        try:
            return await task
        except asyncio.CancelledError:
            raise Interrupted from None

    return asyncio.run(main())


def _ignore_closed_sockets(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """aiomqtt may ask to watch a socket that closed a moment before, or leave that unread."""
    error = context.get("exception")
    closed = isinstance(error, OSError) and error.errno == errno.EBADF
    if not closed and type(error).__module__ != "aiomqtt.exceptions":
        loop.default_exception_handler(context)
