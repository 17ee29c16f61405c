"""A cache of the recent rows and the latest forecast of a bounded number of devices."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from stream.batches.base import ColumnBatch, Float32Array, FloatArray, IntArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.forecasts import Forecasts
from stream.batches.results import ScoredBatch
from stream.config import Config
from stream.state.slot_allocator import SlotAllocator

_ROWS_PER_DEVICE = 288
_NO_TIME = np.iinfo(np.int64).min
#: The fields of `PlotRows` and of `PlotForecasts` that have a channel axis.
ROW_SERIES = ("value", "forecast", "lower", "upper", "expected", "normal_lower", "normal_upper")
FORECAST_SERIES = ("value", "lower", "upper")
#: `Pipeline.get_recent_rows`: returns the times and values [row, channel] of a device.
RecentRowsGetter = Callable[[str], tuple[IntArray, FloatArray]]


@dataclass(frozen=True)
class PlotRows(ColumnBatch):
    """Rows with the series that are plotted and exported."""

    time: IntArray
    score: Float32Array
    #: [row, channel]
    value: FloatArray
    #: [row, channel]: the forecast of `value` at lead 1, and the bounds of its band.
    forecast: FloatArray
    lower: FloatArray
    upper: FloatArray
    #: [row, channel]: the detector's expected value, and the bounds of its normal range.
    expected: FloatArray
    normal_lower: FloatArray
    normal_upper: FloatArray

    @classmethod
    def from_batch(cls, batch: ScoredBatch, row_indices: IntArray, **extra_columns: Any) -> Self:
        """Return a copy of the rows of `batch` at `row_indices`."""
        aligned, expected = batch.aligned_forecasts, batch.scores.channel_expected[row_indices]
        tolerance = batch.scores.channel_tolerance[row_indices]
        return cls(
            time=batch.rows.time[row_indices],
            score=batch.scores.score[row_indices],
            value=batch.rows.values[row_indices],
            forecast=aligned.forecast[row_indices, 0],
            lower=aligned.lower[row_indices, 0],
            upper=aligned.upper[row_indices, 0],
            expected=expected,
            normal_lower=expected - tolerance,
            normal_upper=expected + tolerance,
            **extra_columns,
        )

    def wrap_circular_channels(self, schema: ChannelSchema) -> Self:
        """Return the rows with each circular value in [0, period), and its series shifted too."""
        offset = np.zeros_like(self.value)
        for channel, period in schema.circular_periods.items():
            offset[..., channel] = np.nan_to_num(self.value[..., channel] // period) * period
        return replace(self, **{name: getattr(self, name) - offset for name in ROW_SERIES})


@dataclass(frozen=True)
class PlotForecasts(ColumnBatch):
    """The plotted fields of `Forecasts`. Indexing with an integer gives a single forecast."""

    origin: IntArray
    #: [forecast, channel, lead]
    value: FloatArray
    lower: FloatArray
    upper: FloatArray


def _copy_columns(source: ColumnBatch, target: ColumnBatch, index: Any) -> None:
    """Assign to each column of `target`, at `index`, the column of `source` with the same name."""
    for name, column in target.get_columns().items():
        column[index] = getattr(source, name)


class RecentRowCache(SlotAllocator):
    """Holds at most `max_devices` devices and `max_bytes`, in least-recently-used order."""

    def __init__(self, config: Config, max_devices: int, max_bytes: int) -> None:
        channel_count, horizon = len(config.channel_names), config.forecast.horizon
        values_per_channel = len(ROW_SERIES) * _ROWS_PER_DEVICE + len(FORECAST_SERIES) * horizon
        size = min(max_devices, max(1, max_bytes // (8 * channel_count * values_per_channel)))
        super().__init__(size)
        self._step_ms = config.step_ms
        self._needs_backfill = np.zeros(size, bool)
        #: [slot, position]: a ring buffer. Positions are computed from times, so that writing a
        #: batch needs no per-device counter.
        self._rows = PlotRows(
            time=np.full((size, _ROWS_PER_DEVICE), _NO_TIME),
            score=np.zeros((size, _ROWS_PER_DEVICE), np.float32),
            **{name: np.zeros((size, _ROWS_PER_DEVICE, channel_count)) for name in ROW_SERIES},
        )
        #: By slot.
        self._forecasts = PlotForecasts(
            origin=np.full(size, _NO_TIME),
            **{name: np.zeros((size, channel_count, horizon)) for name in FORECAST_SERIES},
        )

    def track_device(self, device: str, protected_devices: Container[str] = ()) -> bool:
        """Cache `device` as the most recently used. Return False if no slot is available.

        A full cache evicts the least recently used device that is not in `protected_devices`.
        """
        if device in self:
            self.move_to_end(device)
            return True
        if not self.free_count:
            evictable = (name for name in self if name not in protected_devices)
            self.release_devices(list(islice(evictable, 1)))
        if not self.free_count:
            return False
        slots = self.allocate_slots([device])
        self._rows.time[slots] = self._forecasts.origin[slots] = _NO_TIME
        self._needs_backfill[slots] = True
        return True

    def fill_free_slots(self, devices: Iterable[str]) -> None:
        """Cache as many of `devices` as fit without an eviction."""
        if self.free_count:
            new_devices = (device for device in dict.fromkeys(devices) if device not in self)
            for device in islice(new_devices, self.free_count):
                self.track_device(device)

    def observe_batch(self, batch: ScoredBatch) -> None:
        """Store the rows and the latest forecast of each cached device in `batch`."""
        if not len(self):
            return
        slots = self.find_slots(batch.rows.device)
        if len(row_indices := np.flatnonzero(slots >= 0)):
            self._store_rows(slots[row_indices], PlotRows.from_batch(batch, row_indices))
            self._store_latest_forecasts(batch.forecasts)

    def backfill_rows(self, get_recent_rows: RecentRowsGetter) -> None:
        """Add the values that precede a device's admission. Their other series are NaN."""
        # A slot that was released before its backfill has the name None.
        for device in set(self.device_names[self._needs_backfill]) - {None}:
            time, values = get_recent_rows(device)
            series = dict.fromkeys(ROW_SERIES, np.full(values.shape, np.nan)) | {"value": values}
            score = np.full(len(time), np.nan, np.float32)
            rows = PlotRows(time, score, **series)[-_ROWS_PER_DEVICE:]
            cached_time = self._rows.time[self[device]][self._get_positions(rows.time)]
            # Rows after the newest cached one have been scored, but are not committed yet.
            newest_time = self._rows.time[self[device]].max()
            is_committed = (rows.time <= newest_time) | (newest_time == _NO_TIME)
            self._store_rows(self[device], rows[(rows.time > cached_time) & is_committed])
        self._needs_backfill[:] = False

    def get_rows(self, device: str) -> PlotRows:
        """Return the rows of a cached device's last `_ROWS_PER_DEVICE` steps, in time order."""
        rows = self._rows[self[device], self._rows.time[self[device]] != _NO_TIME]
        rows = rows[np.argsort(rows.time)]
        return rows[rows.time > rows.time[-1:] - _ROWS_PER_DEVICE * self._step_ms]

    def get_latest_row(self, device: str) -> PlotRows | None:
        """Return a cached device's latest row, without the row axis, or None if it has none."""
        index = self[device], self._rows.time[self[device]].argmax()
        return None if self._rows.time[index] == _NO_TIME else self._rows[index]

    def get_latest_forecast(self, device: str) -> PlotForecasts | None:
        """Return a cached device's latest forecast [channel, lead], or None if it has none."""
        forecast = self._forecasts[self[device]]
        return None if forecast.origin == _NO_TIME else forecast

    def _get_positions(self, time: IntArray) -> IntArray:
        return time // self._step_ms % _ROWS_PER_DEVICE

    def _store_rows(self, slots: IntArray | int, rows: PlotRows) -> None:
        _copy_columns(rows, self._rows, (slots, self._get_positions(rows.time)))

    def _store_latest_forecasts(self, forecasts: Forecasts) -> None:
        # The last assignment to a slot wins. The extra element receives the uncached devices (-1).
        latest_indices = np.full(self.size + 1, -1)
        latest_indices[self.find_slots(forecasts.device)] = np.arange(len(forecasts))
        slots = np.flatnonzero(latest_indices[:-1] >= 0)
        _copy_columns(forecasts[latest_indices[slots]], self._forecasts, slots)
