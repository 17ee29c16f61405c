"""Helpers for code that completes or runs the configs of `Config.resolve_groups` one by one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from stream.config.groups import SHARED_SETTINGS
from stream.config.root import Config
from stream.errors import UserError


def merge_group_configs(config: Config, group_configs: Mapping[str | None, Config]) -> Config:
    """Return `config` with the settings that `group_configs`, its resolved groups, have gained."""
    if not config.groups:
        return group_configs[config.group_name]
    originals, groups = config.resolve_groups(), {}
    for name, group_config in group_configs.items():
        original = originals[name].get_explicit_settings()
        groups[name] = {
            key: value
            for key, value in group_config.get_explicit_settings().items()
            if key not in SHARED_SETTINGS and value != original.get(key)
        }
    return config.with_overrides({"groups": groups})


def combine_group_configs(config: Config) -> Config:
    """Return a config without groups that has the channels of all, and the shortest step."""
    groups = config.resolve_groups().values()
    update = {
        "groups": {},
        "channels": {name: each for group in groups for name, each in group.channels.items()},
        "step": min((group.step for group in groups if group.step), default=None),
    }
    return config.model_copy(update=update)


@contextmanager
def name_group_in_errors(group_name: str | None) -> Iterator[None]:
    """Add `group_name`, if there is one, to the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        if group_name is None:
            raise
        raise UserError(f"In group {group_name}: {error}") from None
