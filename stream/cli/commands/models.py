"""`sensorcast models`"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.cli.tables import print_table
from stream.clock import format_time
from stream.config import Config
from stream.errors import UserError

if TYPE_CHECKING:
    from stream.kafka import Message
    from stream.models.version import ModelVersion
    from stream.topics.model_registry import ModelRegistry

#: By column heading.
_DESCRIPTION_KEYS = {
    "network": "network",
    "validation loss": "validation_loss",
    "rows": "rows",
    "parent": "parent",
    "source": "source",
}
_COLUMN_NAMES = ("version", "state", "trained to", *_DESCRIPTION_KEYS)


@sensorcast.group()
def models() -> None:
    """List, publish and roll back the model versions that workers serve."""


def _register_models_command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator for a subcommand that takes CONFIG, --group and --set."""
    return lambda function: models.command(name)(
        options.config_argument(options.group_option(function))
    )


@dataclass
class _GroupSession:
    """One group's config, and its view of the models topic."""

    config: Config
    registry: ModelRegistry
    #: Committed when `_open_groups` exits.
    messages: list[Message] = field(default_factory=list)

    def print_line(self, text: str) -> None:
        click.echo(f"{name}: {text}" if (name := self.config.group_name) else text)


@contextmanager
def _open_groups(config: Config, group_name: str | None) -> Iterator[list[_GroupSession]]:
    """Yield the groups that --group selects, then commit their messages in one transaction."""
    from stream.topics.cli_session import commit_messages, load_model_registry, open_topic_session

    configs = options.select_groups(config, group_name).values()
    with open_topic_session(config, "models") as topics:
        registry = load_model_registry(config, topics)
        groups = [_GroupSession(each, registry.select_group(each)) for each in configs]
        yield groups
        if messages := [message for group in groups for message in group.messages]:
            commit_messages(config, topics, messages)


def _find_version(
    groups: list[_GroupSession], version_id: str
) -> tuple[_GroupSession, ModelVersion]:
    """Return the one group that has the version, and the version, or raise `UserError`."""
    from stream.topics.active_model import load_version, resolve_worker_config

    owners = [group for group in groups if version_id in group.registry.get_descriptions()]
    if len(owners) > 1:
        raise UserError(f"Several groups have model version {version_id}. Select one with --group.")
    group = (owners or groups)[0]
    config = resolve_worker_config(group.config, group.registry)
    return group, load_version(config, group.registry, version_id)


@_register_models_command("list")
@options.pass_config
def list_versions(config: Config, group_name: str | None) -> None:
    """Show the retained versions, oldest first."""
    from stream.topics.model_registry import PINNED_ALIAS

    lines, group_columns = [], ["group"] * bool(config.groups)
    with _open_groups(config, group_name) as groups:
        for group in groups:
            registry = group.registry
            state = "serving, pinned" if registry.get_alias(PINNED_ALIAS) else "serving"
            for version_id, description in (descriptions := registry.get_descriptions()).items():
                is_serving = version_id == registry.serving_version_id
                cells = _get_version_cells(description, state if is_serving else "")
                lines.append(cells + [group.config.group_name] * len(group_columns))
            if not descriptions:
                progress = registry.warm_up_progress
                group.print_line(f"No version yet: received {progress:.0%} of the training rows.")
    if lines:
        print_table((*_COLUMN_NAMES, *group_columns), lines)


def _get_version_cells(description: dict[str, Any], state: str) -> list[object]:
    cells = [description["id"], state, format_time(description["time"])]
    return cells + [description.get(key) for key in _DESCRIPTION_KEYS.values()]


@_register_models_command("export")
@click.argument("version")
@options.make_output_file_option("The model file to write.")
@options.pass_config
def export_version(config: Config, group_name: str | None, version: str, output_file: Path) -> None:
    """Write VERSION to a model file, for `backtest --model` or another pipeline."""
    from stream.models.group_models import collect_models

    with _open_groups(config, group_name) as groups:
        group, model = _find_version(groups, version)
    contents = collect_models(config, {group.config.group_name: model})
    assert contents
    contents.save(output_file)
    click.echo(f"Wrote model {version} to {output_file}.")


@_register_models_command("publish")
@click.argument("model_file", metavar="MODEL", type=options.EXISTING_FILE)
@options.pass_config
def publish(config: Config, group_name: str | None, model_file: Path) -> None:
    """Publish a MODEL file from `fit` to all workers."""
    from stream.models.group_models import GroupModels, load_models
    from stream.topics.active_model import encode_publication, resolve_worker_config
    from stream.topics.model_registry import PINNED_ALIAS

    contents, names = load_models(model_file), options.select_groups(config, group_name)
    if (
        isinstance(contents, GroupModels)
        and len(contents) == 1
        and contents.keys().isdisjoint(names)
    ):
        # An export from a group that has since been renamed, or from another pipeline.
        (contents,) = contents.values()
    if isinstance(contents, GroupModels):
        versions: dict[str | None, ModelVersion] = {
            name: contents[name] for name in names if name and name in contents
        }
        if not versions:
            raise UserError(
                f"{model_file} has models only for the groups {', '.join(contents)}, none of "
                "which the config and --group select."
            )
    elif len(names) > 1:
        raise UserError(f"{model_file} has one model. Select its group with --group.")
    else:
        versions = dict.fromkeys(names, contents)
    with _open_groups(config, group_name) as groups:
        published = [
            (g, versions[g.config.group_name]) for g in groups if g.config.group_name in versions
        ]
        for group, version in published:
            version.check_config(resolve_worker_config(group.config, group.registry))
            group.messages += encode_publication(group.registry, version)
    for group, version in published:
        group.print_line(f"Published {version.id}.")
        if (pinned := group.registry.get_alias(PINNED_ALIAS)) and pinned != version.id:
            group.print_line(f"{pinned} is pinned, and serves until `sensorcast models unpin`.")


@_register_models_command("pin")
@click.argument("version")
@options.pass_config
def pin(config: Config, group_name: str | None, version: str) -> None:
    """Serve VERSION, and pause its group's training, until `unpin`. Use this to roll back."""
    from stream.topics.model_registry import PINNED_ALIAS

    with _open_groups(config, group_name) as groups:
        group, _ = _find_version(groups, version)
        group.messages += group.registry.encode_alias(PINNED_ALIAS, version)
    group.print_line(f"Pinned {version}.")


@_register_models_command("unpin")
@options.pass_config
def unpin(config: Config, group_name: str | None) -> None:
    """Serve the version that was published last, and resume training."""
    from stream.topics.model_registry import LATEST_ALIAS, PINNED_ALIAS

    with _open_groups(config, group_name) as groups:
        for group in groups:
            group.messages += group.registry.encode_alias(PINNED_ALIAS, None)
    for group in groups:
        latest_id = group.registry.get_alias(LATEST_ALIAS)
        group.print_line(f"Nothing is pinned. Serving: {latest_id or 'no version yet'}.")
