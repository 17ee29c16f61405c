"""Measures how readings arrive: whether rows are complete, and how far out of order."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from stream.batches.readings import Readings
from stream.config import Config
from stream.config.base import format_duration
from stream.config.grid import DEFAULT_GRACE_STEPS
from stream.errors import UserError
from stream.sources.step_inference import infer_step, iter_channel_series
from stream.sources.table import ReadingTable

#: A greater lag indicates a backlog or an outlier timestamp, which the grace should not cover.
_MAX_LAG_STEPS = 30


@dataclass(frozen=True)
class ArrivalStatistics:
    """A sample of the input, with the statistics that determine the `grid` settings."""

    table: ReadingTable
    messages_per_row: float = 1
    #: The 99.9th percentile of a reading's lag behind its device's newest.
    lag_steps: float = 0

    @classmethod
    def from_file(cls, table: ReadingTable) -> Self:
        is_wide = table.config.file.channel is None
        return cls(table, 1 if is_wide else float(np.mean(np.sum(~np.isnan(table.values), axis=1))))

    @classmethod
    def from_messages(cls, readings: Readings, timestamps: list[int], config: Config) -> Self:
        """Measure `readings`, which have no NaN and are from Kafka records with `timestamps`."""
        table = ReadingTable.from_readings(readings, config)
        step_ms = config.step or infer_step(table.device, table.time, table.values)
        if step_ms is None:
            raise UserError(
                "Cannot infer the step: no device has sent readings at two different times yet. "
                "Wait for more messages, or set it, as in --set step=10s."
            )
        table = replace(table, config=config.with_defaults({"step": format_duration(step_ms)}))
        records = pl.DataFrame(
            {
                "message": readings.source_index,
                "device": readings.device_index,
                "time": readings.time,
                "send_time": np.array(timestamps)[readings.source_index],
            }
        ).unique()
        row_count = records.select("device", (pl.col("time") + step_ms // 2) // step_ms).n_unique()
        return cls(table, len(records) / row_count, _measure_lag_steps(records, step_ms))

    @property
    def can_close_when_complete(self) -> bool:
        """Whether a row that has every channel receives no further reading."""
        table, step_ms = self.table, self.table.config.step_ms
        for series in iter_channel_series(table.device, table.time, table.values):
            is_same_step = (series.intervals >= 0) & (series.intervals <= step_ms / 2)
            is_redelivery = (series.intervals == 0) & (np.diff(series.values) == 0)
            if is_same_step.sum() > is_redelivery.sum():
                return False
        if self.messages_per_row <= 1:
            return True
        # A row does not wait for a rarely sent channel, whose readings would therefore be late.
        counts = np.stack(
            [np.bincount(table.device, ~np.isnan(values)) for values in table.values.T]
        )
        return bool(np.all((counts == 0) | (counts >= 0.9 * counts.max(axis=0) - 2)))

    @property
    def required_grace_ms(self) -> int | None:
        """The grace that covers `lag_steps` with a margin, or None if the default suffices."""
        grace_ms = int(np.ceil(1.5 * self.lag_steps)) * self.table.config.step_ms
        return grace_ms if self.lag_steps > DEFAULT_GRACE_STEPS else None


def _measure_lag_steps(records: pl.DataFrame, step_ms: int) -> float:
    """Return the 99.9th percentile of the lag behind the newest time that was sent earlier.

    Records sent in the same millisecond are unordered, as they may be from different partitions.
    """
    newest = records.group_by("device", "send_time").agg(newest=pl.col("time").max())
    previous = newest.sort("send_time").with_columns(
        pl.col("newest").cum_max().shift().over("device")
    )
    records = records.join(previous, on=["device", "send_time"])
    lag_steps = (records["newest"] - records["time"]) / step_ms
    return float(lag_steps.filter(lag_steps <= _MAX_LAG_STEPS).quantile(0.999, "higher") or 0)
