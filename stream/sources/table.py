"""The readings of a file or data frame, held in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from stream.batches.base import ColumnBatch, FloatArray, IntArray
from stream.batches.readings import Labels, Readings
from stream.config import Config
from stream.config.group_completion import combine_group_configs, merge_group_configs


@dataclass(frozen=True)
class ReadingTable(ColumnBatch):
    """Rows of readings, sorted by time. Rows with equal times keep the order of the file."""

    #: Index into `devices`.
    device: IntArray
    time: IntArray
    #: [row, channel], NaN where the row has no value.
    values: FloatArray
    #: The label column, if one was specified. Zero is normal.
    label: FloatArray | None
    devices: Sequence[str]
    #: The caller's config, completed with the inferred channels, step and column roles.
    config: Config
    #: JSON-serializable statistics of the lines read and dropped and the columns excluded.
    summary: dict[str, Any]
    #: One entry for each of `devices`, or None if the input has no labels.
    device_labels: Sequence[Labels] | None = None

    @classmethod
    def from_readings(cls, readings: Readings, config: Config) -> Self:
        readings = readings.merge_duplicate_devices()
        row_index = assign_row_indices(readings.device_index, readings.time, readings.channel)
        device, time = np.zeros((2, row_index.max() + 1), np.int64)
        values = np.full((len(time), len(config.channels)), np.nan)
        device[row_index], time[row_index] = readings.device_index, readings.time
        values[row_index, readings.channel] = readings.value
        names, labels = readings.device_names, readings.device_labels
        return cls(device, time, values, None, names, config, {}, labels)

    def to_readings(self) -> Readings:
        readings = Readings.from_table(self.devices, self.device, self.time, self.values)
        return replace(readings, device_labels=self.device_labels)

    def get_device_labels(self, device_index: int) -> Labels:
        return self.device_labels[device_index] if self.device_labels else {}


class GroupTables(dict[str | None, ReadingTable]):
    """By `Config.group_name`, the table of each group that has readings in a file."""

    def __init__(
        self, tables: Mapping[str | None, ReadingTable], config: Config, summary: dict[str, Any]
    ) -> None:
        super().__init__(tables)
        #: The caller's config, with the settings that were inferred for each table.
        self.config = merge_group_configs(
            config, {name: each.config for name, each in self.items()}
        )
        #: Like `ReadingTable.summary`, for the whole file.
        self.summary = summary

    def combine_tables(self) -> ReadingTable:
        """Return the rows of all groups as one table, which has the channels of all."""
        if not self.config.groups:
            return self[self.config.group_name]
        config, parts = combine_group_configs(self.config), []
        channel_indices = {name: index for index, name in enumerate(config.channels)}
        devices: list[str] = []
        labels: list[Labels] = []
        for table in self.values():
            values = np.full((len(table), len(channel_indices)), np.nan)
            values[:, [channel_indices[name] for name in table.config.channels]] = table.values
            parts.append(replace(table, device=table.device + len(devices), values=values))
            devices += table.devices
            labels += map(table.get_device_labels, range(len(table.devices)))
        combined = replace(
            ReadingTable.concatenate(parts),
            devices=devices, device_labels=labels, config=config, summary=self.summary,
        )  # fmt: skip
        return combined[np.argsort(combined.time, kind="stable")]


def assign_row_indices(device: IntArray, time: IntArray, channel: IntArray) -> IntArray:
    """Return each reading's row index. A row has one device and time, and no duplicate channel."""
    readings = pl.DataFrame({"device": device, "time": time, "channel": channel})
    occurrence = pl.int_range(pl.len()).over("device", "time", "channel")
    rank = readings.select(pl.struct("time", "device", occurrence=occurrence).rank("dense"))
    return rank.to_series().to_numpy().astype(np.int64) - 1
