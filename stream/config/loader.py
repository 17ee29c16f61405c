"""Loads a config from a YAML file, the environment and `--set`, in rising order of precedence."""

import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args, get_origin

from stream.config.groups import GroupConfig
from stream.config.root import Config, merge_settings
from stream.config.yaml_parser import parse_yaml
from stream.errors import UserError

ENVIRONMENT_PREFIX = "SENSORCAST_"
_MAX_CONFIG_BYTES = 2**20


def load_config(path: str | Path | None = None, assignments: Sequence[str] = ()) -> Config:
    """Return the file at `path`, overridden by the environment and then by `assignments`.

    Each assignment is `dotted.key=value`. In an environment variable, `__` replaces the dot.
    """
    settings = _apply_environment(_read_config_file(Path(path)) if path else {})
    overrides = map(parse_assignment, assignments)
    return Config.from_settings(reduce(merge_settings, overrides, settings))


def nest_value(keys: Sequence[str], value: Any) -> dict[str, Any]:
    """Return nested mappings in which the path `keys` leads to `value`."""
    return reduce(lambda inner, key: {key: inner}, reversed(keys), value)


def parse_assignment(text: str) -> dict[str, Any]:
    """Return the nested settings of `dotted.key=value`. A channel name may contain dots."""
    dotted_key, separator, value = text.partition("=")
    if not separator or not dotted_key:
        raise UserError("Invalid --set: expected dotted.key=value, as in --set forecast.horizon=48")
    keys = dotted_key.strip().split(".")
    start = 3 if keys[0] == "groups" else 1
    if len(keys) > start + 2 and keys[start - 1] == "channels":
        keys[start:-1] = [".".join(keys[start:-1])]
    return nest_value(keys, parse_yaml(value, f"The value of --set {dotted_key}"))


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read config file {path}: {error.strerror}") from None
    if len(content) > _MAX_CONFIG_BYTES:
        raise UserError(f"Config file {path} exceeds the size limit of 1 MiB.")
    settings = parse_yaml(content, str(path)) or {}
    if not isinstance(settings, dict):
        raise UserError(
            f"Config file {path} must contain a mapping of `key: value`. "
            "`sensorcast init` generates one."
        )
    return settings


def _apply_environment(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings`, overridden by each `SENSORCAST_` variable.

    Only lists and mappings are parsed as YAML, and passwords never. A variable without `__` that
    names no setting is ignored: Kubernetes defines `SENSORCAST_PORT` and others for a service of
    this name. One with `__` is always kept, so that validation rejects a misspelled section,
    which pydantic-settings would ignore.
    """
    for variable, text in sorted(os.environ.items()):
        section, *other_parts = variable.removeprefix(ENVIRONMENT_PREFIX).split("__")
        if variable.startswith(ENVIRONMENT_PREFIX) and (
            other_parts or section.lower() in Config.model_fields
        ):
            keys = _resolve_keys(variable, [section, *other_parts], settings)
            is_yaml = text.startswith(("[", "{")) and "password" not in keys[-1]
            value = parse_yaml(text, variable) if is_yaml else text
            settings = merge_settings(settings, nest_value(keys, value))
    return settings


def _resolve_keys(variable: str, parts: Sequence[str], settings: Any) -> list[str]:
    """Return the keys that `parts` of `variable` denote: settings in lower case, names as typed."""
    keys: list[str] = []
    annotation: Any = Config
    for part in parts:
        if get_origin(annotation) is not dict and get_args(annotation):
            annotation = get_args(annotation)[0]
        if get_origin(annotation) is dict:
            key, annotation = _match_name(variable, part, settings), get_args(annotation)[1]
        else:
            key = part.lower()
            if annotation is GroupConfig and key not in GroupConfig.model_fields:
                annotation = Config
            field = getattr(annotation, "model_fields", {}).get(key)
            annotation = field and field.annotation
        keys.append(key)
        settings = settings.get(key) if isinstance(settings, dict) else None
    return keys


def _match_name(variable: str, name: str, known_names: Any) -> str:
    """Return the one of `known_names` that equals `name` except for letter case, or else `name`."""
    if not isinstance(known_names, dict | list) or name in known_names:
        return name
    matches = [key for key in known_names if isinstance(key, str) and key.lower() == name.lower()]
    if len(matches) > 1:
        raise UserError(f"{variable} matches {' and '.join(matches)}. Use the exact letter case.")
    return matches[0] if matches else name
