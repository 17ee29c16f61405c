"""`sensorcast demo`"""

import os
import sys

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config


@sensorcast.command()
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    help="Stop this long after the pumps start. If absent, run until Ctrl-C.",
)
@options.pass_config
def demo(config: Config, seconds: float | None) -> None:
    """Run the whole pipeline on simulated pumps, with a live page. Needs no broker."""
    from stream.process.signals import stop_on_signals

    stop_event = stop_on_signals(shutdown_timeout_seconds=2)
    click.echo("Loading the engine.")

    from stream.demo import run_demo

    run_demo(config, seconds, stop_event, click.echo)
    # Joining the training thread is slow, and torch aborts if Python shuts down while it runs.
    sys.stdout.flush()
    os._exit(0)
