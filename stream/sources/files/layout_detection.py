"""Detects the columns that identify a series: the device and, in long format, the channel.

A wide file has one column per channel. A long file has one reading per line.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, IntArray
from stream.config import Config
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import matches_name
from stream.sources.files.raw_table import RawTable
from stream.sources.files.series_analysis import (
    SeriesAnalyzer,
)
from stream.sources.files.series_separation import (
    check_conflicts,
    find_separating_columns,
    is_mostly_filled,
    is_text_column,
)
from stream.sources.text_formatting import format_names, quote_value

#: Numeric columns with these names are not measurements.
_METADATA_NAMES = field_names.QUALITY + field_names.LABEL + field_names.ROW_NUMBER


@dataclass(frozen=True)
class ColumnLayout:
    """Column names by role. `channels` and `value` are set only in long format."""

    #: The columns whose values, joined, are the device's name.
    devices: list[str]
    #: Likewise for the channel. The first is the one that `file.channel` names.
    channels: list[str]
    value: str | None

    @property
    def key_columns(self) -> list[str]:
        return self.devices + self.channels


def detect_layout(
    raw_table: RawTable,
    candidates: list[str],
    time: IntArray,
    may_repeat: BoolArray,
    config: Config,
    labels: Collection[str],
) -> ColumnLayout:
    """Return the layout, choosing among `candidates` by settings, then names, then content.

    `may_repeat` selects the local times that one series can have twice. The columns in `labels` are
    neither channels nor values, but may be a part of the device.
    """
    configured_devices = _get_configured_devices(raw_table, config)
    channel, value = _get_configured_long_columns(raw_table, config)
    configured_channels = list(filter(None, map(raw_table.find_column, config.channels)))
    quality = raw_table.find_column(config.input.quality or "")
    assigned = {*configured_devices, channel, value, quality, *configured_channels}
    candidates = [name for name in candidates if name not in assigned and raw_table[name].count()]
    text = [name for name in candidates if name in labels or is_text_column(raw_table[name])]
    numeric = [name for name in candidates if name not in text]
    analyzer = SeriesAnalyzer(raw_table, time, np.argsort(time, kind="stable"))

    devices = configured_devices or _find_device_by_name(raw_table, analyzer, text, numeric)
    text, numeric = ([name for name in names if name not in devices] for names in (text, numeric))
    if not channel:
        unlabelled = [name for name in text if name not in labels]
        channel, value = _find_long_columns(raw_table, analyzer, devices, unlabelled, numeric)
    text, numeric = ([n for n in names if n not in (channel, value)] for names in (text, numeric))
    layout = ColumnLayout(devices, [channel] if channel else [], value)

    ids = [name for name in numeric if matches_name(name, field_names.POSSIBLE_DEVICE)]
    measured = [n for n in numeric if n not in ids and not matches_name(n, _METADATA_NAMES)]
    values = [value] if value else configured_channels or measured
    analyzer = SeriesAnalyzer.sample_around_duplicates(
        raw_table, time, ~may_repeat, layout.key_columns, values
    )
    added = find_separating_columns(
        raw_table, analyzer, layout.key_columns, text + ids, values, is_long_format=bool(channel)
    )
    layout = _add_key_columns(raw_table, layout, added)
    if configured_devices and layout.devices != configured_devices:
        # `run` would merge them, so extending the setting here would give other devices than it.
        missing = [name for name in layout.devices if name not in configured_devices]
        raise UserError(
            f"lines of one device differ in {format_names(missing)}, so several series would be "
            f"merged. Set input.device to [{format_names(layout.devices)}], or add "
            f"{quote_value(missing[0])} to input.ignore to average them."
        )
    others = [name for name in text + numeric if name not in added]
    check_conflicts(raw_table, analyzer, layout.key_columns, others, values, config)
    return layout


def _get_configured_devices(raw_table: RawTable, config: Config) -> list[str]:
    """Return the columns of `input.device`, or none if the file has none of them."""
    names = config.input.device_fields
    if len(names) > 1 and (column := _find_joined_device_column(raw_table, names)):
        return [column]
    if not any(raw_table.find_optional_column(name, "input.device") for name in names):
        return []
    return [raw_table.require_column(name, "input.device") for name in names]


def _find_joined_device_column(raw_table: RawTable, names: tuple[str, ...]) -> str | None:
    """Return the column `device` if it has the parts `names` already joined, as `export` writes."""
    if not (column := raw_table.find_column("device")):
        return None
    parts = [part for part in map(raw_table.find_column, names) if part not in (None, column)]
    ids = pl.DataFrame(
        {name: raw_table.join_columns([name]) for name in {column, *filter(None, parts)}}
    )
    is_joined = all(
        line[column].count("/") >= len(names) - 1
        and all(f"/{value}/" in f"/{line[column]}/" for value in line.values())
        for line in ids.unique().drop_nulls().iter_rows(named=True)
    )
    return column if is_joined and raw_table[column].count() else None


def _get_configured_long_columns(
    raw_table: RawTable, config: Config
) -> tuple[str | None, str | None]:
    """Return the channel and value columns that the `file` or else the `input` settings specify."""
    if config.file.channel and config.file.value:
        return (
            raw_table.require_column(config.file.channel, "file.channel"),
            raw_table.require_column(config.file.value, "file.value"),
        )
    channel = raw_table.find_column(config.input.channel or "")
    value = raw_table.find_column(config.input.value or "")
    return (channel, value) if channel and value else (None, None)


def _find_device_by_name(
    raw_table: RawTable, analyzer: SeriesAnalyzer, text: list[str], numeric: list[str]
) -> list[str]:
    """Return the column with a device-like name that gives the most regular series, if any."""
    ids = [name for name in numeric if matches_name(name, field_names.NUMERIC_DEVICE)]
    candidates = [
        name
        for name in text + ids
        if matches_name(name, field_names.LIKELY_DEVICE)
        and not raw_table[name].dtype.is_nested()
        and raw_table[name].drop_nulls().is_duplicated().any()
    ]
    return sorted(candidates, key=lambda name: -analyzer.compute_regularity([name]))[:1]


def _find_long_columns(
    raw_table: RawTable,
    analyzer: SeriesAnalyzer,
    devices: list[str],
    text: list[str],
    numeric: list[str],
) -> tuple[str | None, str | None]:
    """Return the channel and value columns, or (None, None) if the file is wide."""
    ids = [name for name in numeric if matches_name(name, field_names.NUMERIC_CHANNEL)]
    measured = [n for n in numeric if n not in ids and not matches_name(n, _METADATA_NAMES)]
    # The value column may consist mostly of text, such as "Bad".
    value = next((name for name in measured + text if matches_name(name, field_names.VALUE)), None)
    if not value and len(measured) <= 1:
        names = measured or text
        value = next((n for n in names if matches_name(n, field_names.POSSIBLE_VALUE)), None)
    is_only_measurement, is_regular = measured in ([], [value]), analyzer.is_regular(devices)
    if not value or (is_regular and not is_only_measurement):
        return None, None
    candidates = [n for n in text + ids if n != value and not raw_table[n].dtype.is_nested()]
    if is_regular:
        # If a logger polls its tags round-robin, both the device and each tag are regular.
        candidates = [name for name in candidates if analyzer.is_regular([*devices, name])]
    fallback = [field_names.POSSIBLE_CHANNEL] if is_only_measurement else []
    for patterns in (field_names.CHANNEL, *fallback):
        if channel := next((name for name in candidates if matches_name(name, patterns)), None):
            return channel, value
    if devices and is_only_measurement:
        for name in find_separating_columns(
            raw_table, analyzer, devices, candidates, [value], is_long_format=False
        ):
            if not matches_name(name, field_names.POSSIBLE_DEVICE) or "sensor" in name.lower():
                return name, value
    return None, None


def _add_key_columns(raw_table: RawTable, layout: ColumnLayout, names: list[str]) -> ColumnLayout:
    """Return `layout` with each of `names` as a part of the channel or of the device."""
    channels = [
        name
        for name in names
        if layout.channels
        and (
            matches_name(name, field_names.CHANNEL + field_names.MEASUREMENT)
            or not is_mostly_filled(raw_table[name])
        )
    ]
    devices = layout.devices + [name for name in names if name not in channels]
    if devices != layout.devices:
        devices.sort(key=raw_table.column_names.index)
    return ColumnLayout(devices, layout.channels + channels, layout.value)
