"""The command group. Each module in this package is imported, and registers its commands."""

import importlib
import pkgutil

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sensorcast")
def sensorcast() -> None:
    """Rolling forecasts and anomaly scores for sensor streams on Kafka."""


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
