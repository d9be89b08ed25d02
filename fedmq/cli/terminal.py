"""Logging to the terminal, where text from other machines must stay text."""

import logging
import sys
from contextlib import suppress

import click

VERBOSE = "fedmq.verbose"


def printable(text: str) -> str:
    """`text` with control characters escaped, and later lines indented to show whose they are."""
    lines = (
        "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
        for line in text.split("\n")
    )
    return "\n    ".join(lines)


def say(text: str, *, err: bool = False) -> None:
    with suppress(OSError):  # A closed terminal or a full disk is no reason to end a run.
        print(printable(text), file=sys.stderr if err else sys.stdout, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        say(label + self.format(record), err=True)


def set_up_logging() -> None:
    handler = _Handler()
    for name in ("fedmq", "device_agent"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(min(logger.level or logging.INFO, logging.INFO))


def _be_verbose(ctx: click.Context, _: click.Parameter, verbose: bool) -> None:
    if verbose:
        ctx.meta[VERBOSE] = True
        for name in ("fedmq", "device_agent"):
            logging.getLogger(name).setLevel(logging.DEBUG)


verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_be_verbose,
    help="Say more, and show tracebacks.",
)
