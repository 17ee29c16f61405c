"""Builds a `ReadingTable` from a `RawTable`: times, devices, channels, labels, then the step."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.config import Config
from stream.config.base import WEEK, format_duration
from stream.errors import UserError
from stream.sources.files.channel_columns import read_long_values, read_wide_values
from stream.sources.files.label_columns import (
    find_label_columns,
    get_latest_labels,
    read_line_labels,
)
from stream.sources.files.layout_detection import ColumnLayout, detect_layout
from stream.sources.files.number_parsing import cast_to_floats, normalize_numeric_text
from stream.sources.files.raw_table import IGNORED_REASON, RawTable, can_drop_lines, normalize_name
from stream.sources.files.time_columns import LineTimes, read_line_times
from stream.sources.messages.validation import MAX_NAME_LENGTH
from stream.sources.step_inference import infer_step
from stream.sources.table import ReadingTable
from stream.sources.text_formatting import format_names, quote_value
from stream.sources.timestamps import convert_local_times, find_repeated_local_times

_DEFAULT_DEVICE = "device"
#: An outlier time is at least this far from the median of a device with at least this many lines.
_MIN_OUTLIER_DISTANCE_MS, _MIN_OUTLIER_LINE_COUNT = 52 * WEEK, 20
_LABEL_WORDS = {"normal": "0", "ok": "0"} | dict.fromkeys(
    ("anomaly", "anomalous", "abnormal", "attack", "fault", "outlier"), "1"
)


@dataclass(frozen=True)
class LineKeys:
    """The device and UTC time of each line that is not dropped, and the roles of the columns."""

    #: Index into `device_names`.
    device: IntArray
    time: IntArray
    device_names: list[str]
    layout: ColumnLayout
    time_columns: list[str]
    #: By label name.
    label_columns: dict[str, str]
    #: The columns that have no role yet.
    remaining_columns: list[str]
    #: The time zone that a column's name specifies.
    timezone: str | None


def identify_lines(
    raw_table: RawTable, config: Config, label: str | None, layout: ColumnLayout | None = None
) -> LineKeys:
    """Return the keys of the lines, after dropping those with none. Detects an absent `layout`."""
    label = label and raw_table.require_column(label, "--label")
    line_times = read_line_times(raw_table, config)
    ignored = list(filter(None, map(raw_table.find_column, config.input.ignore)))
    raw_table.excluded_columns |= dict.fromkeys(ignored, IGNORED_REASON)
    label_columns = find_label_columns(raw_table, config)
    assigned = {*line_times.column_names, *ignored, label}
    candidates = [name for name in raw_table.column_names if name not in assigned]
    timezone = line_times.timezone or config.timezone
    if layout is None:
        may_repeat = np.zeros_like(line_times.is_local)
        if timezone != "UTC":
            may_repeat = line_times.is_local & find_repeated_local_times(line_times.time, timezone)
        layout = detect_layout(
            raw_table, candidates, line_times.time, may_repeat, config, label_columns.values()
        )
        if len(layout.devices) > 1:
            raw_table.notes.append(f"Devices are identified by {format_names(layout.devices)}.")
    assigned = {*layout.key_columns, layout.value, *label_columns.values()}
    remaining = [name for name in candidates if name not in assigned]
    time = _filter_lines_and_convert_times(raw_table, layout, line_times, timezone)
    device_names, device = _factorize_names(raw_table, layout.devices)
    return LineKeys(
        device, time, device_names, layout, line_times.column_names, label_columns, remaining,
        line_times.timezone,
    )  # fmt: skip


def build_table(
    raw_table: RawTable, config: Config, label: str | None, layout: ColumnLayout | None = None
) -> ReadingTable:
    """Return the parsed readings, with a completed config and a summary. Modifies `raw_table`."""
    label = label and raw_table.require_column(label, "--label")
    keys = identify_lines(raw_table, config, label, layout)
    device, time, layout, candidates = keys.device, keys.time, keys.layout, keys.remaining_columns
    if keys.timezone:
        config = config.with_defaults({"timezone": keys.timezone})
    device_labels = None
    if keys.label_columns:
        lines = read_line_labels(raw_table, keys.label_columns, device, time)
        device_labels = get_latest_labels(lines, time, len(keys.device_names))
    if layout.channels:
        raw_table.excluded_columns |= dict.fromkeys(candidates, "beside one reading a line")
        channels = read_long_values(raw_table, layout, device, time, config)
    else:
        for name in config.input.ignore:
            raw_table.find_optional_column(name, "input.ignore")
        channels = read_wide_values(raw_table, candidates, device, time, config)

    def compute_row_maxima(line_values: Any) -> Any:
        maxima = np.full(len(channels.values), line_values.min())
        np.maximum.at(maxima, channels.row_index, line_values)
        return maxima

    labels = compute_row_maxima(_parse_labels(raw_table, label)) if label else None
    device, time = compute_row_maxima(device), compute_row_maxima(time)
    is_empty = np.isnan(channels.values).all(axis=1)
    if is_empty.all():
        raise UserError(
            f"the channels {format_names(channels.channel_names)} have no numeric values."
        )
    raw_table.drop_lines(is_empty[channels.row_index], "no reading")
    order = np.argsort(time, kind="stable")
    table = ReadingTable(
        device, time, channels.values, labels, keys.device_names, config, {}, device_labels
    )
    table = table[order[~is_empty[order]]]
    return replace(
        table,
        config=_complete_config(table, channels.channel_names, keys.time_columns, layout),
        summary=build_summary(raw_table, len(table), keys),
    )


def _filter_lines_and_convert_times(
    raw_table: RawTable, layout: ColumnLayout, line_times: LineTimes, timezone: str
) -> IntArray:
    """Drop lines with no device, no channel or an outlier time. Return the others' UTC times."""
    time, is_local = line_times.time, line_times.is_local
    for names, role in ((layout.devices, "device"), (layout.channels[:1], "channel")):
        if names:
            is_missing = np.any([raw_table[name].is_null().to_numpy() for name in names], axis=0)
            if not can_drop_lines(is_missing):
                raise UserError(
                    f"{is_missing.sum():,} lines have no {role} in column {format_names(names)}, "
                    f"first line {raw_table.get_line_number(is_missing)}. Fill in the values, or "
                    "add the column to input.ignore."
                )
            raw_table.drop_lines(is_missing, f"no {role}")
            time, is_local = time[~is_missing], is_local[~is_missing]
    if np.ptp(time) > _MIN_OUTLIER_DISTANCE_MS and can_drop_lines(
        is_outlier := _find_outlier_times(raw_table, layout.devices, time)
    ):
        raw_table.drop_lines(is_outlier, "a time far from all others")
        time, is_local = time[~is_outlier], is_local[~is_outlier]
    if timezone == "UTC" or not is_local.any():
        return time
    _, device_index = _factorize_names(raw_table, layout.devices)
    tags, tag_index = _factorize_names(raw_table, layout.channels)
    # Line order disambiguates repeated local times, and some files are in descending order.
    intervals = np.diff(time)
    ascending = slice(None, None, -1 if np.sum(intervals < 0) > np.sum(intervals > 0) else 1)
    series_index = device_index * len(tags) + tag_index
    utc_time = convert_local_times(time[ascending], timezone, series_index[ascending])[ascending]
    return np.where(is_local, utc_time, time)


def _find_outlier_times(
    raw_table: RawTable, device_columns: list[str], times: IntArray
) -> BoolArray:
    """Return which times are outliers. Once sorted, those of an unset clock resemble a long gap."""
    time = pl.col("time")
    limit = pl.max_horizontal(
        _MIN_OUTLIER_DISTANCE_MS, 10 * (time.quantile(0.9) - time.quantile(0.1))
    )
    is_outlier = ((time - time.median()).abs() > limit) & (pl.len() >= _MIN_OUTLIER_LINE_COUNT)
    lines = pl.DataFrame({"device": _factorize_names(raw_table, device_columns)[1], "time": times})
    return lines.select(is_outlier.over("device")).to_series().to_numpy()


def _factorize_names(raw_table: RawTable, columns: list[str]) -> tuple[list[str], IntArray]:
    """Return the sorted distinct names in the joined `columns`, and each line's index into them."""
    if not columns:
        return [_DEFAULT_DEVICE], np.zeros(raw_table.kept_line_count, np.int64)
    text = raw_table.join_columns(columns)
    name_by_cell = {cell: normalize_name(cell) for cell in text.unique()}
    if len(longest_name := max(name_by_cell.values(), key=len)) > MAX_NAME_LENGTH:
        raise UserError(
            f"the name {quote_value(longest_name)} in column {format_names(columns)} exceeds "
            f"the limit of {MAX_NAME_LENGTH} characters. Shorten it."
        )
    index_by_name = {name: index for index, name in enumerate(sorted(set(name_by_cell.values())))}
    indices = text.replace_strict(
        {cell: index_by_name[name] for cell, name in name_by_cell.items()}
    )
    return list(index_by_name), indices.cast(pl.Int64).to_numpy()


def _parse_labels(raw_table: RawTable, column_name: str) -> FloatArray:
    """Return each line's label. An empty cell is 0, which means normal."""
    text = normalize_numeric_text(raw_table[column_name].cast(pl.String))
    text = text.str.to_lowercase().replace(_LABEL_WORDS)
    labels = cast_to_floats(text.str.replace(",", ".", literal=True))
    if (is_invalid := (labels.is_null() & text.is_not_null()).to_numpy()).any():
        raise UserError(
            f"the label {quote_value(text.filter(is_invalid)[0])} on line "
            f"{raw_table.get_line_number(is_invalid)} is not a number. "
            "Use 0 for normal and 1 for anomalous."
        )
    return labels.fill_nan(0).fill_null(0).to_numpy()


def _complete_config(
    table: ReadingTable, channel_names: list[str], time_columns: list[str], layout: ColumnLayout
) -> Config:
    """Return the config with all inferred settings, so that it reads the file identically again."""
    step = table.config.step or infer_step(table.device, table.time, table.values)
    if step is None:
        raise UserError("no device has readings at two times, so the step is unknown. Set `step`.")
    is_single_column = len(time_columns) == 1
    device = layout.devices[0] if len(layout.devices) == 1 else layout.devices or None
    inferred: dict[str, dict[str, Any]] = {
        "input": {"time": time_columns[0] if is_single_column else None, "device": device},
        "file": {
            "time": None if is_single_column else time_columns,
            "channel": next(iter(layout.channels), None),
            "value": layout.value,
        },
    }
    sections = {key: {k: v for k, v in section.items() if v} for key, section in inferred.items()}
    settings = {"step": format_duration(step), "channels": channel_names, **sections}
    return table.config.with_defaults({key: value for key, value in settings.items() if value})


def build_summary(raw_table: RawTable, row_count: int, keys: LineKeys) -> dict[str, Any]:
    """Return the `file` section of summary.json."""
    return {
        **raw_table.format_details,
        "lines": raw_table.kept_line_count + raw_table.dropped_line_counts.total(),
        "used": raw_table.kept_line_count,
        "dropped": dict(raw_table.dropped_line_counts),
        "rows": row_count,
        "layout": "one reading a line" if keys.layout.channels else "wide",
        "time": keys.time_columns,
        "device": "/".join(keys.layout.devices) or None,
        "left_out": raw_table.excluded_columns,
        "notes": raw_table.notes,
    }
