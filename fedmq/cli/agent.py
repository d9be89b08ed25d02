"""`fedmq agent`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click


@click.command()
@click.option("--id", "name", metavar="NAME", help="This device's name; not needed with --join.")
@click.option(
    "--join",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="This device's join file: its name, broker and credentials.",
)
@click.option(
    "--broker", envvar="FEDMQ_BROKER", metavar="URL", help="[default: mqtt://localhost:1883]"
)
@click.option("--prefix", metavar="TOPIC", help="The fleet's topics.  [default: fedmq/default]")
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="This device's data. Without a benchmark set, it gets its shards from the server.",
)
@click.option(
    "--task",
    "--algorithm",
    "allowed",
    multiple=True,
    metavar="FILE_OR_MODULE",
    help="Your own code that this device may run. Repeat it for more.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="[default: ~/.local/state/fedmq/NAME]",
)
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="[default: one a core]")
@click.option(
    "--processor",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="auto uses CUDA where present.",
)
def agent(name: str | None, **options: Any) -> None:
    """Serve runs on this device, one after another."""
    from device_agent.daemon import serve
    from fedmq.cli.signals import Interrupted, run_until_signal

    with suppress(Interrupted):
        run_until_signal(serve(name, **options))
