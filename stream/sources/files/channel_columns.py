"""Selects the channels of a file, and arranges their values in rows."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from stream.batches.base import FloatArray, IntArray
from stream.config import Config
from stream.config.root import MAX_CHANNELS
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import matches_name
from stream.sources.files.layout_detection import ColumnLayout
from stream.sources.files.number_parsing import parse_numeric_columns
from stream.sources.files.quality_columns import find_quality_columns, mask_bad_quality
from stream.sources.files.raw_table import (
    IGNORED_REASON,
    NOT_CONFIGURED_REASON,
    RawTable,
    check_table_shape,
    find_matching_name,
    normalize_name,
)
from stream.sources.files.units import compute_unit_factors
from stream.sources.table import assign_row_indices
from stream.sources.text_formatting import format_names, quote_value

_ROW_COUNTER_REASON = "a row counter"


@dataclass(frozen=True)
class ChannelValues:
    channel_names: list[str]
    #: [row, channel]
    values: FloatArray
    #: The row of each line of the `RawTable` that is not dropped.
    row_index: IntArray


def read_wide_values(
    raw_table: RawTable, candidates: list[str], device: IntArray, time: IntArray, config: Config
) -> ChannelValues:
    """Return the values of a file with one column per channel, selected from `candidates`."""
    quality_columns = find_quality_columns(raw_table, candidates, config, is_long=False)
    candidates = [name for name in candidates if name not in quality_columns]
    if config.channels:
        columns = {name: raw_table.find_column(name) for name in config.channels}
        present_columns = list(filter(None, dict.fromkeys(columns.values())))
        numbers = parse_numeric_columns(raw_table, present_columns, config.file.decimal)
        missing = [name for name, column in columns.items() if column not in numbers]
        _check_missing_channels(raw_table, missing, candidates)
        raw_table.excluded_columns |= {
            name: NOT_CONFIGURED_REASON for name in candidates if name not in numbers
        }
        numbers = mask_bad_quality(raw_table, numbers, quality_columns, config)
        channels = {name: numbers[str(column)] for name, column in columns.items()}
    else:
        numbers = parse_numeric_columns(raw_table, candidates, config.file.decimal)
        channels = _select_measurements(raw_table, numbers, device, time)
        channels = mask_bad_quality(raw_table, channels, quality_columns, config)
    _check_channel_count(raw_table, len(channels))
    return ChannelValues(
        list(channels), np.column_stack(list(channels.values())), np.arange(len(time))
    )


def _select_measurements(
    raw_table: RawTable, columns: dict[str, FloatArray], device: IntArray, time: IntArray
) -> dict[str, FloatArray]:
    """Return `columns` without empty ones, labels, time components and row counters."""
    order = np.lexsort([time, device])
    is_same_device = np.diff(device[order]) == 0
    reasons = {
        name: _get_exclusion_reason(name, values, np.diff(values[order])[is_same_device])
        for name, values in columns.items()
    }
    if all(reasons.values()):
        # If nothing else remains, a linear ramp is the measurement.
        reasons = {
            name: reason for name, reason in reasons.items() if reason != _ROW_COUNTER_REASON
        }
    raw_table.excluded_columns |= {name: reason for name, reason in reasons.items() if reason}
    return {name: values for name, values in columns.items() if not reasons.get(name)}


def _get_exclusion_reason(name: str, values: FloatArray, differences: FloatArray) -> str | None:
    """Return why a column is not a channel, or None. `differences` are per device in time order."""
    if np.isnan(values).all():
        return "empty"
    # As a channel, an undeclared label column would leak the ground truth to the detector.
    if matches_name(name, field_names.LABEL) and np.isin(values[~np.isnan(values)], (0, 1)).all():
        return "a label"
    has_fractions = np.any(values > np.floor(values))
    if (matches_name(name, field_names.CALENDAR_FEATURE) and not has_fractions) or (
        matches_name(name, field_names.TIME) and np.all(differences >= 0)
    ):
        return "part of the time"
    if len(differences) < 2 or np.any(values != np.floor(values)):
        return None
    counts_lines = (np.all(differences == 1) or np.all(np.diff(values) == 1)) and values.min() <= 2
    is_row_id = matches_name(name, field_names.ROW_NUMBER) and (
        np.mean(differences > 0) > 0.98 or len(np.unique(values)) == len(values) > 100
    )
    return _ROW_COUNTER_REASON if counts_lines or is_row_id else None


def read_long_values(
    raw_table: RawTable, layout: ColumnLayout, device: IntArray, time: IntArray, config: Config
) -> ChannelValues:
    """Return the values of a file with one reading per line, pivoted to rows."""
    assert layout.channels and layout.value
    numbers = parse_numeric_columns(raw_table, [layout.value], config.file.decimal)
    if not numbers:
        raise UserError(
            f"the value column {quote_value(layout.value)} is not numeric: "
            f"it is {raw_table.excluded_columns[layout.value]}."
        )
    others = [name for name in raw_table.column_names if name not in layout.key_columns]
    quality_columns = find_quality_columns(raw_table, others, config, is_long=True)
    value = mask_bad_quality(raw_table, numbers, quality_columns, config)[layout.value]
    tags = _build_tags(raw_table, layout.channels, config)
    tags = tags.replace({tag: normalize_name(tag) for tag in tags.unique().drop_nulls()})
    tags = _merge_misspelled_tags(raw_table, tags, device, time)
    for name in others:
        is_unit = matches_name(name, field_names.UNIT) and raw_table[name].dtype == pl.String
        if is_unit and raw_table.excluded_columns.get(name) != IGNORED_REASON:
            # Devices may use different units, if each keeps to one.
            series = (
                tags + " of " + raw_table.join_columns(layout.devices) if layout.devices else tags
            )
            value = value * compute_unit_factors(series, raw_table[name])
    index_by_tag = _select_tags(raw_table, tags, value, config)
    # Each excluded tag gets its own negative index, so that two of them are not duplicates.
    excluded_index = -tags.rank("dense").cast(pl.Int64)
    channel = tags.replace_strict(
        index_by_tag, default=excluded_index, return_dtype=pl.Int64
    ).to_numpy()
    row_index, is_selected = assign_row_indices(device, time, channel), channel >= 0
    check_table_shape(int(row_index.max()) + 1, len(index_by_tag))
    values = np.full((row_index.max() + 1, len(index_by_tag)), np.nan)
    values[row_index[is_selected], channel[is_selected]] = value[is_selected]
    return ChannelValues(list(config.channels or index_by_tag), values, row_index)


def _build_tags(raw_table: RawTable, columns: list[str], config: Config) -> pl.Series:
    """Return each line's channel name. A measurement is its prefix, as in messages: `mem.used`."""
    measurements = [name for name in columns[1:] if matches_name(name, field_names.MEASUREMENT)]
    tags = raw_table.join_columns([name for name in columns if name not in measurements])
    for name in measurements:
        prefix = raw_table.join_columns([name])
        is_prefixed = prefix.is_not_null() & (prefix != (config.input.main_measurement or ""))
        tags = (prefix + "." + tags).zip_with(is_prefixed, tags)
    return tags


def _select_tags(
    raw_table: RawTable, tags: pl.Series, value: FloatArray, config: Config
) -> dict[str, int]:
    """Return the channel index of each selected tag, keyed by its name in the file."""
    numeric_tags = sorted(tags.filter(~np.isnan(value)).unique().drop_nulls())
    if config.channels:
        matches = {name: find_matching_name(name, numeric_tags) for name in config.channels}
        missing = [name for name, tag in matches.items() if tag is None]
        _check_missing_channels(raw_table, missing, numeric_tags)
        selected, reason = [str(tag) for tag in matches.values()], NOT_CONFIGURED_REASON
    else:
        ignored = {find_matching_name(name, numeric_tags) for name in config.input.ignore}
        selected, reason = [tag for tag in numeric_tags if tag not in ignored], IGNORED_REASON
    _check_channel_count(raw_table, len(selected))
    numeric_tag_set = set(numeric_tags)
    for tag in sorted(set(tags.unique().drop_nulls()) - set(selected)):
        raw_table.excluded_columns[tag] = reason if tag in numeric_tag_set else "text"
    return {tag: index for index, tag in enumerate(selected)}


def _merge_misspelled_tags(
    raw_table: RawTable, tags: pl.Series, device: IntArray, time: IntArray
) -> pl.Series:
    """Return `tags` with a rare spelling, such as `Flow.` among `flow`, as the usual one.

    Similar tags that are frequent, short as `P` and `p` are, or share a time remain apart.
    """
    counts = dict(tags.drop_nulls().alias("tag").value_counts().sort("tag").rows())
    groups = defaultdict(list)
    for tag in counts:
        groups[unicodedata.normalize("NFKC", tag).casefold().strip(".,;:")].append(tag)
    for group in [group for group in groups.values() if len(group) > 1][:MAX_CHANNELS]:
        commonest_tag = max(group, key=counts.__getitem__)
        is_rare = (
            10 * sum(counts[tag] for tag in group if tag != commonest_tag) < counts[commonest_tag]
        )
        lines = pl.DataFrame({"device": device, "time": time, "tag": tags})
        lines = lines.filter(tags.is_in(group)).unique()
        if is_rare and len(commonest_tag) > 2 and not lines.drop("tag").is_duplicated().any():
            tags = tags.replace(dict.fromkeys(group, commonest_tag))
            raw_table.notes.append(
                f"{format_names(group)} are read as {quote_value(commonest_tag)}."
            )
        else:
            raw_table.notes.append(
                f"{format_names(group)} look alike, but are read as different channels."
            )
    return tags


def _check_missing_channels(raw_table: RawTable, missing: list[str], present: list[str]) -> None:
    if missing:
        raise UserError(
            f"the configured channels {format_names(missing)} have no numeric values. Available: "
            f"{format_names(name for name in present if name not in raw_table.excluded_columns)}."
        )


def _check_channel_count(raw_table: RawTable, channel_count: int) -> None:
    if channel_count > MAX_CHANNELS:
        raise UserError(
            f"{channel_count:,} channels exceed the limit of {MAX_CHANNELS:,}. "
            "List the required ones under `channels`."
        )
    if not channel_count:
        reasons = [
            f"{quote_value(n)} is {reason}" for n, reason in raw_table.excluded_columns.items()
        ]
        raise UserError("; ".join(["there is no numeric column to model", *reasons[:10]]) + ".")
