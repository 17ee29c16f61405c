"""Entry points for reading files and data frames. Explicit settings override inferred ones."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from stream.config import Config
from stream.errors import UserError
from stream.sources.channel_inference import infer_channel_settings
from stream.sources.files.formats.dataframe import convert_to_polars
from stream.sources.files.group_tables import build_group_tables
from stream.sources.files.loader import load_raw_table
from stream.sources.files.raw_table import IGNORED_REASON, NOT_CONFIGURED_REASON, RawTable
from stream.sources.table import GroupTables, ReadingTable
from stream.sources.text_formatting import format_names, quote_value

log = logging.getLogger(__name__)


def read_group_tables(data: Any, config: Config, label: str | None = None) -> GroupTables:
    """Return the readings of each group. `label` is a ground-truth column.

    `data` is a polars or pandas data frame, or the path of a file, which may be compressed.
    """
    with open_raw_table(data, config) as raw_table:
        tables = build_group_tables(raw_table, config, label)
    group_configs = config.resolve_groups()
    finalized = {
        name: _finalize_table(table, group_configs[name]) for name, table in tables.items()
    }
    if not config.groups:
        return GroupTables(finalized, config, finalized[config.group_name].summary)
    for note in tables.summary["notes"]:
        log.info("%s", note)
    return GroupTables(finalized, config, tables.summary)


def read_table(data: Any, config: Config, label: str | None = None) -> ReadingTable:
    """Like `read_group_tables`, for a config without `groups`."""
    return read_group_tables(data, config, label)[config.group_name]


@contextmanager
def open_raw_table(data: Any, config: Config) -> Iterator[RawTable]:
    """Yield the cells of a file or data frame. A `UserError` in the block gains its name."""
    is_path = isinstance(data, str | Path)
    try:
        yield (
            load_raw_table(Path(data), config.file)
            if is_path
            else RawTable(convert_to_polars(data))
        )
    except UserError as error:
        raise UserError(f"Cannot read {data if is_path else 'the data frame'}: {error}") from None


def _finalize_table(table: ReadingTable, user_config: Config) -> ReadingTable:
    """Return `table` with the confidently inferred channel settings, and log its notes.

    If `user_config` lists channels, the settings are only suggested, as `run` would not apply them.
    """
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    channels_by_setting: dict[str, list[str]] = defaultdict(list)
    for name, inferred in infer_channel_settings(table).items():
        for setting in (setting for setting in inferred if setting.is_confident):
            settings[name][setting.key] = setting.value
            channels_by_setting[f"`{setting.key}: {setting.value}`"].append(name)
    verb = "Consider" if user_config.channels else "Using"
    notes = table.summary["notes"] + [
        f"{verb} {text} for {format_names(names)}." for text, names in channels_by_setting.items()
    ]
    config = (
        table.config
        if user_config.channels
        else table.config.with_overrides({"channels": settings})
    )
    table = replace(table, config=config, summary=table.summary | {"notes": notes})
    for note in get_reader_notes(table.summary):
        log.info("%s%s", f"In group {config.group_name}: " if config.group_name else "", note)
    return table


def get_reader_notes(summary: dict[str, Any]) -> list[str]:
    """Return sentences for the user on how a table was read, including unrequested exclusions."""
    columns = [
        f"{quote_value(name)} ({reason})"
        for name, reason in summary["left_out"].items()
        if reason not in (IGNORED_REASON, NOT_CONFIGURED_REASON)
    ]
    return ([f"Left out: {', '.join(columns)}."] if columns else []) + summary["notes"]
