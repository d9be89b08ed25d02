"""`fedmq record`."""

from contextlib import suppress
from pathlib import Path

import click

from fedmq.cli.terminal import say


@click.command()
@click.argument("file", type=Path)
@click.option(
    "--broker", envvar="FEDMQ_BROKER", metavar="URL", help="[default: mqtt://localhost:1883]"
)
@click.option("--prefix", default="fedmq/default", metavar="TOPIC", help="The fleet's topics.")
@click.option("--no-chunks", is_flag=True, help="Spare the network a second copy of each model.")
def record(file: Path, broker: str | None, prefix: str, no_chunks: bool) -> None:
    """Write a fleet's messages to FILE, for `fedmq replay`."""
    from fedmq.analysis.listening import Recorder, connect, control_topics
    from fedmq.analysis.text import count
    from fedmq.cli.signals import Interrupted, run_until_signal
    from fedmq.protocol.topics import Topics, check_prefix

    topics, bus, recorder = Topics(check_prefix(prefix)), connect(broker), Recorder(file)
    filters = control_topics(topics) if no_chunks else [f"{topics.prefix}/#"]
    with suppress(Interrupted):
        run_until_signal(recorder.run(bus, filters))
    if recorder.messages:
        say(f"Recorded {count(recorder.messages, 'message')} in {file}.")
    else:
        say(f"Nothing was published under {topics.prefix}, so {file} is not kept; check --prefix.")
