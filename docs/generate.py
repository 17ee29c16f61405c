"""Regenerates the files derived from the source: the config reference and the JSON Schemas."""

import inspect
import re
from datetime import date
from pathlib import Path, PurePath
from types import NoneType
from typing import Annotated, Literal, get_args, get_origin

import yaml
from pydantic import ByteSize, SecretStr

from stream.config import Config
from stream.config.base import ConfigSection, Duration
from stream.config.channels import ChannelConfig
from stream.config.groups import GroupConfig
from stream.config.overrides import OverrideConfig
from stream.outputs.message_types import MESSAGE_TYPES, SCHEMA_DIRECTORY, build_json_schema

REFERENCE_PATH = Path(__file__).parent / "configuration.md"
INTRODUCTION = """\
# Configuration

<!-- Generated from stream/config/ by `make generate`. Edit the settings' docstrings instead. -->

A config is a YAML file. `sensorcast init` writes one from your data. Unknown keys are rejected.

```yaml
name: pumps
kafka: {brokers: "127.0.0.1:9092"}
input: {topics: [sensors], time: time, device: device}
step: 1m
channels:
  temp: {range: [-40, 150], limits: [null, 90]}
  rpm: {input_only: true}
forecast: {horizon: 24}
```

Each of these overrides the one before it:

| source | example |
|---|---|
| the file | `forecast: {horizon: 48}` |
| the environment, with `__` for the dot | `SENSORCAST_FORECAST__HORIZON=48` |
| `--set`, on any command; the value is read as YAML | `--set forecast.horizon=48` |

A duration has a unit: `500ms`, `10s`, `1h30m`, `7d`, `2w`. A size is in bytes or has a unit, as in
`256MiB`.
"""
TYPE_NAMES = {
    bool: "`true`, `false`",
    int: "integer",
    float: "number",
    str: "text",
    SecretStr: "secret",
    ByteSize: "size",
    ChannelConfig: "settings",
    GroupConfig: "settings",
    OverrideConfig: "[`match`, `detection` and `channels`](tuning.md#overrides)",
    date: "date",
}
BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "multiple_of": "a multiple of"}
DURATION_METADATA = get_args(Duration)[1:]


def describe_type(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == Duration:
        return "duration"
    if origin is Annotated:
        return describe_type(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"{'list' if arguments[-1] is ... else 'pair'} of {describe_type(arguments[0])}"
    if origin is dict:
        return f"mapping to {describe_type(arguments[1])}"
    if arguments:
        return " or ".join(describe_type(choice) for choice in arguments if choice is not NoneType)
    return "path" if issubclass(annotation, PurePath) else TYPE_NAMES[annotation]


def describe_values(field):
    name = "duration" if DURATION_METADATA[0] in field.metadata else describe_type(field.annotation)
    unit = {"duration": " ms", "size": " B"}.get(name, "")
    bounds = [
        f"{symbol} {getattr(constraint, bound):,}{unit}"
        for constraint in field.metadata
        for bound, symbol in BOUND_SYMBOLS.items()
        if hasattr(constraint, bound)
    ]
    return ", ".join([name, *bounds])


def format_default(field):
    value = field.get_default(call_default_factory=True)
    if value in (None, (), {}, (None, None)):
        return ""
    text = yaml.safe_dump(
        [list(value) if isinstance(value, tuple) else value], None, default_flow_style=True
    )
    return f"`{text.strip()[1:-1]}`"


def escape_cell(text):
    return re.sub(r"\s+", " ", text).replace("|", "\\|")


def render_tables(section, prefix=""):
    """Return the Markdown lines for the settings of `section`, then for its subsections."""
    lines = ["", f"## `{prefix[:-1]}`" if prefix else "## General", ""]
    if section.__doc__:
        lines += [inspect.cleandoc(section.__doc__), ""]
    lines += ["| key | values | default | meaning |", "|---|---|---|---|"]
    nested_lines = []
    for name, field in section.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, ConfigSection):
            nested_lines += render_tables(field.annotation, f"{prefix}{name}.")
            continue
        if not field.description:
            raise SystemExit(f"The setting {prefix}{name} has no docstring.")
        cells = f"`{name}`", describe_values(field), format_default(field), field.description
        lines.append(f"| {' | '.join(map(escape_cell, cells))} |")
        for entry_section in {ChannelConfig, GroupConfig}.intersection(get_args(field.annotation)):
            nested_lines += render_tables(entry_section, f"{prefix}{name}.<name>.")
    return lines + nested_lines


def generate_files():
    """Return the content of each generated file, by path."""
    files = {
        SCHEMA_DIRECTORY / f"{topic}.json": build_json_schema(topic) for topic in MESSAGE_TYPES
    }
    return files | {
        REFERENCE_PATH: (INTRODUCTION + "\n".join(render_tables(Config)) + "\n").encode()
    }


if __name__ == "__main__":
    for path, content in generate_files().items():
        path.write_bytes(content)
