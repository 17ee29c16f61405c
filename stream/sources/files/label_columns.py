"""Reads the columns of `input.labels`, and assigns lines to `groups` by them."""

import numpy as np
import polars as pl

from stream.batches.base import IntArray
from stream.batches.readings import Labels
from stream.config import Config
from stream.errors import UserError
from stream.sources.files.raw_table import RawTable
from stream.sources.text_formatting import format_names


def find_label_columns(raw_table: RawTable, config: Config) -> dict[str, str]:
    """Return the column of each label that the file has. For `tags.site`, `site` serves too."""
    columns = {
        name: raw_table.find_column(name)
        or raw_table.find_column(name.rpartition(".")[2])
        or raw_table.find_optional_column(name, "input.labels")
        for name in config.input.labels
    }
    return {name: column for name, column in columns.items() if column}


def read_line_labels(
    raw_table: RawTable, columns: dict[str, str], device: IntArray, time: IntArray
) -> pl.DataFrame:
    """Return `device` and each label by line. An empty cell takes the device's adjacent value."""
    lines = pl.DataFrame({"device": device})
    for name, column in columns.items():
        text = raw_table.join_columns([column])
        if text.has_nulls():
            filled = pl.col("text").forward_fill().backward_fill().over("device", order_by="time")
            text = pl.DataFrame({"text": text, "device": device, "time": time}).select(filled)[
                "text"
            ]
        lines = lines.with_columns(text.alias(name))
    return lines


def get_latest_labels(lines: pl.DataFrame, time: IntArray, device_count: int) -> list[Labels]:
    """Return each device's labels in its newest line. `lines` is from `read_line_labels`."""
    labels: list[Labels] = [{} for _ in range(device_count)]
    latest = lines[np.argsort(time, kind="stable")].unique("device", keep="last")
    for line in latest.iter_rows(named=True):
        device = line.pop("device")
        labels[device] = {name: value for name, value in line.items() if value is not None}
    return labels


def match_lines_to_groups(
    raw_table: RawTable, lines: pl.DataFrame, device_names: list[str], config: Config
) -> pl.Series:
    """Return each line's group name, or null. `lines` is from `read_line_labels`."""
    keys = {key for group in config.groups.values() for key in group.match}
    if "topic" in keys:
        lines = lines.with_columns(topic=_read_topics(raw_table, config))
    if missing := sorted(keys.difference(lines.columns)):
        raise UserError(
            f"the groups match on {format_names(missing)}, "
            f"but the columns are {format_names(raw_table.column_names)}."
        )
    combination = lines.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy()
    _, first_lines, combination_index = np.unique(combination, True, True)
    names = [
        config.find_group(device_names[line.pop("device")], line.pop("topic", None), line)
        for line in lines[first_lines].iter_rows(named=True)
    ]
    return pl.Series(names, dtype=pl.String).gather(combination_index)


def _read_topics(raw_table: RawTable, config: Config) -> pl.Series | pl.Expr:
    if column := raw_table.find_column("topic"):
        return raw_table.join_columns([column])
    if len(config.input.topics) != 1:
        raise UserError("the groups match on `topic`, so each line needs one in a column `topic`.")
    return pl.lit(config.input.topics[0])
