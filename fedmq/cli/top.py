"""`fedmq top`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

_LISTENER_OPTIONS = [
    click.option(
        "--join",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="This command's join file, or the broker's folder.",
    ),
    click.option(
        "--broker", envvar="FEDMQ_BROKER", metavar="URL", help="[default: mqtt://localhost:1883]"
    ),
    click.option("--prefix", metavar="TOPIC", help="The fleet's topics.  [default: fedmq/default]"),
]


def listener_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that `listening.connect` takes."""
    for option in reversed(_LISTENER_OPTIONS):
        command = option(command)
    return command


@click.command()
@listener_options
@click.option("--once", is_flag=True, help="Listen for a moment, print one view and leave.")
def top(once: bool, **where: Any) -> None:
    """Watch a fleet: its round, each device's phase, and who is awaited."""
    from fedmq.analysis.listening import connect
    from fedmq.analysis.live import Top
    from fedmq.cli.signals import Interrupted, run_until_signal
    from fedmq.security.roles import Role

    view = Top(*connect(Role.TOP, **where))
    with suppress(Interrupted):
        run_until_signal(view.glance() if once else view.watch())
