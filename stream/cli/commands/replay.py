"""`sensorcast replay`"""

import math
from pathlib import Path

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config
from stream.errors import UserError


@sensorcast.command()
@options.file_argument
@options.brokers_option
@click.option("--topic", help="The destination topic. Default: the first of input.topics.")
@options.config_option
@click.option(
    "--speed",
    type=click.FloatRange(min=0, min_open=True),
    help="The speed-up relative to the timestamps. Default: as fast as possible.",
)
@options.pass_config
def replay(
    config: Config, file: Path, brokers: str | None, topic: str | None, speed: float | None
) -> None:
    """Send a FILE's rows to a topic as flat JSON, keyed by device."""
    config = options.apply_kafka_options(config, brokers, [topic] if topic else [])
    if not config.input.topics:
        raise UserError("No destination topic: give --topic or set input.topics.")
    if speed is not None and math.isnan(speed):
        raise UserError(
            "Invalid --speed nan: expected a number, such as 60 for an hour per minute."
        )

    from stream.replay import replay_table
    from stream.sources.files.reader import read_group_tables

    replay_table(read_group_tables(file, config).combine_tables(), config, speed)
