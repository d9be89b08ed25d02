"""`fedmq top`."""

from contextlib import suppress

import click


@click.command()
@click.option(
    "--broker", envvar="FEDMQ_BROKER", metavar="URL", help="[default: mqtt://localhost:1883]"
)
@click.option("--prefix", default="fedmq/default", metavar="TOPIC", help="The fleet's topics.")
@click.option("--once", is_flag=True, help="Listen for a moment, print one view and leave.")
def top(broker: str | None, prefix: str, once: bool) -> None:
    """Watch a fleet: its round, each device's phase, and who is awaited."""
    from fedmq.analysis.listening import connect
    from fedmq.analysis.live import Top
    from fedmq.cli.signals import Interrupted, run_until_signal
    from fedmq.protocol.topics import Topics, check_prefix

    view = Top(connect(broker), Topics(check_prefix(prefix)))
    with suppress(Interrupted):
        run_until_signal(view.glance() if once else view.watch())
