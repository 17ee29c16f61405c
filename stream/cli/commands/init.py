"""`sensorcast init`"""

from pathlib import Path

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config
from stream.errors import UserError


@sensorcast.command()
@click.argument("file", type=options.EXISTING_FILE, required=False)
@options.brokers_option
@click.option("--topic", "topics", multiple=True, help="A topic of readings. Repeatable.")
@options.pass_config
def init(config: Config, file: Path | None, brokers: str | None, topics: tuple[str, ...]) -> None:
    """Inspect a FILE or a topic, and print a config for it."""
    config = options.apply_kafka_options(config, brokers, topics)
    if not file and not config.input.topics:
        raise UserError("No input: give a FILE, or a topic with --brokers HOST:PORT --topic NAME.")

    from stream.autoconfig import generate_file_config, generate_topic_config

    text = generate_file_config(file, config) if file else generate_topic_config(config)
    # Config files are read as UTF-8, regardless of the terminal's encoding.
    click.echo(text.encode(), nl=False)
