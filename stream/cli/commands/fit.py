"""`sensorcast fit`"""

from pathlib import Path

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config


@sensorcast.command()
@options.file_argument
@options.make_output_file_option("The model file to write.")
@options.config_option
@options.make_train_rows_option("Use only each device's first N rows.")
@options.pass_config
def fit(config: Config, file: Path, output_file: Path, train_rows: int | None) -> None:
    """Train a model file from history."""
    from stream import api

    models = api.fit(file, config, train_rows=train_rows)
    models.save(output_file)
    versions = models if isinstance(models, api.GroupModels) else {"": models}
    for name, version in versions.items():
        metadata = version.metadata
        click.echo(
            f"Wrote {output_file}: model {version.id}{name and f' for group {name}'}, "
            f"{version.network} on {metadata.rows:,} rows of {len(metadata.channels)} channels, "
            f"validation loss {metadata.validation_loss:.4f}."
        )
