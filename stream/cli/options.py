"""Arguments and options that several commands share."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from stream.config import Config, load_config
from stream.errors import UserError

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

file_argument = click.argument("file", type=EXISTING_FILE)
config_argument = click.argument("config_file", metavar="CONFIG", type=EXISTING_FILE)
config_option = click.option("--config", "config_file", type=EXISTING_FILE, help="A YAML config.")
model_option = click.option("--model", "model_file", type=EXISTING_FILE, help="A file from `fit`.")
brokers_option = click.option("--brokers", metavar="HOST:PORT", help="Kafka's bootstrap servers.")
device_pattern_option = click.option(
    "--device", "pattern", default="*", metavar="PATTERN", help="Only these, as in 'pump-*'."
)
group_option = click.option("--group", "group_name", metavar="NAME", help="Only this group.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")


def pass_config(command: Callable[..., None]) -> Callable[..., None]:
    """Add --set to `command`, and pass it the loaded config in place of `config_file`."""

    @click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a setting, as in forecast.horizon=48. Repeatable.",
    )
    @wraps(command)
    def run_command(
        assignments: tuple[str, ...], config_file: Path | None = None, **arguments: Any
    ) -> None:
        command(load_config(config_file, assignments), **arguments)

    return run_command


def make_output_file_option(help_text: str) -> Callable[[Any], Any]:
    path_type = click.Path(dir_okay=False, path_type=Path)
    return click.option("--out", "output_file", required=True, type=path_type, help=help_text)


def make_train_rows_option(help_text: str) -> Callable[[Any], Any]:
    return click.option("--train-rows", type=click.IntRange(min=1), metavar="N", help=help_text)


def apply_kafka_options(config: Config, brokers: str | None, topics: Sequence[str]) -> Config:
    """Return `config` with the values of --brokers and --topic, where they are given."""
    if brokers is not None:
        config = config.with_overrides({"kafka": {"brokers": brokers}})
    return config.with_overrides({"input": {"topics": topics}}) if topics else config


def require_step_and_channels(config: Config) -> None:
    """Raise `UserError` unless both are set, for commands with no file to infer them from."""
    for group in config.resolve_groups().values():
        _ = group.step_ms, group.channel_names


def select_groups(config: Config, group_name: str | None) -> dict[str | None, Config]:
    """Return the config of the group that --group names or, without it, of every group."""
    groups = config.resolve_groups()
    if group_name is None:
        return groups
    if group_name not in groups:
        names = ", ".join(config.groups) or "none"
        raise UserError(f"Invalid --group {group_name!r}. The config's groups are: {names}.")
    return {group_name: groups[group_name]}
