"""The `sensorcast` command. Commands defer slow imports, so that `--help` is fast."""

import logging
import sys

import click

from stream.errors import UserError


def main() -> None:
    from stream.cli.commands import sensorcast

    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("stream").setLevel(logging.INFO)
    try:
        sensorcast(prog_name="sensorcast")
    except UserError as error:
        click.echo(f"sensorcast: {error}", err=True)
        sys.exit(2)
