"""A backtest's forecast errors at every lead, and those of two naive forecasts."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stream.backtest.detection_metrics import compute_ratio
from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.forecasts import Forecasts
from stream.batches.readings import Rows
from stream.config import Config
from stream.config.base import DAY
from stream.jit import Record, RecordArray, inner_kernel, kernel
from stream.models.dataset import Segment, WindowDataset
from stream.models.period_detection import find_periods

_MAX_PERIOD_SEARCH_ROWS = 50_000


class _ErrorSums(Record):
    absolute: float
    squared: float


class _TargetSums(Record):
    """Sums over the targets of one lead and channel."""

    forecast: _ErrorSums
    last_value: _ErrorSums
    seasonal_naive: _ErrorSums
    target_count: float
    #: The targets within the prediction interval.
    covered_count: float


_METHOD_NAMES = ("forecast", "last_value", "seasonal_naive")


class _GroundTruth(NamedTuple):
    """All rows, ordered by device and then by time."""

    time: IntArray
    values: FloatArray
    #: `values`, forward-filled within each device.
    filled_values: FloatArray
    #: For each row, the device's last row that is at least one seasonal period earlier, or -1.
    seasonal_row: IntArray
    #: For each row, the index after its device's last row.
    end_row: IntArray
    #: By channel: the period if it is circular, else 0.
    periods: FloatArray


@inner_kernel
def _add_error(sums: _ErrorSums, actual: float, predicted: float, period: float) -> None:
    difference = actual - predicted
    error = abs((difference + period / 2) % period - period / 2) if period else abs(difference)
    sums.absolute += error
    sums.squared += error * error


@kernel
def _accumulate_errors(
    truth: _GroundTruth, origin_rows: IntArray, step_ms: int, values: FloatArray,
    lowers: FloatArray, uppers: FloatArray, all_sums: RecordArray,
) -> None:  # fmt: skip
    for index, origin in enumerate(origin_rows):
        for row in range(origin + 1, truth.end_row[origin]):
            lead = (truth.time[row] - truth.time[origin]) // step_ms - 1
            if lead >= values.shape[2]:
                break
            seasonal_row = truth.seasonal_row[row]
            while seasonal_row > origin:
                seasonal_row = truth.seasonal_row[seasonal_row]
            for channel, period in enumerate(truth.periods):
                actual, value = truth.values[row, channel], values[index, channel, lead]
                if np.isnan(actual + value):
                    continue
                sums, last = all_sums[lead, channel], truth.filled_values[origin, channel]
                seasonal = last if seasonal_row < 0 else truth.filled_values[seasonal_row, channel]
                _add_error(sums.forecast, actual, value, period)
                _add_error(sums.last_value, actual, last, period)
                _add_error(
                    sums.seasonal_naive, actual, last if np.isnan(seasonal) else seasonal, period
                )
                lower, upper = lowers[index, channel, lead], uppers[index, channel, lead]
                sums.target_count += 1
                sums.covered_count += (
                    (actual - lower) % period <= (upper - lower) % period
                    if period
                    else lower <= actual <= upper
                )


class ForecastEvaluator:
    """Compares forecasts with `rows`. Each channel is scaled by its deviation in `is_reference`."""

    def __init__(self, config: Config, rows: Rows, is_reference: BoolArray) -> None:
        self._config, step_ms = config, config.step_ms
        order = np.argsort(rows.slot, kind="stable")
        slot, time, values = rows.slot[order], rows.time[order], rows.values[order]
        self._start_time, self._keys_per_slot = time.min(), np.ptp(time) // step_ms + 2
        self._row_keys = self._compute_row_keys(slot, time)
        counts = np.bincount(slot)
        starts, ends = np.cumsum(counts) - counts, np.cumsum(counts)
        dataset = WindowDataset(Segment(time, values), step_ms, slot, starts, ends)
        longest_series = dataset.to_dense_array(int(counts.argmax()), _MAX_PERIOD_SEARCH_ROWS)
        periods = find_periods(longest_series, step_ms)
        self._seasonal_period = periods[0] if periods else max(DAY // step_ms, 1)
        seasonal_row = (
            np.searchsorted(self._row_keys, self._row_keys - self._seasonal_period, "right") - 1
        )
        fill_rows = np.where(np.isnan(values), 0, np.arange(len(time))[:, None])
        fill_rows = np.maximum(np.maximum.accumulate(fill_rows), starts[slot, None])
        self._truth = _GroundTruth(
            time=time,
            values=values,
            filled_values=np.take_along_axis(values, fill_rows, axis=0),
            seasonal_row=np.where(seasonal_row >= starts[slot], seasonal_row, -1),
            end_row=ends[slot],
            periods=ChannelSchema.from_config(config).periods,
        )
        mask = is_reference[order]
        self._scale = replace(
            dataset, rows=Segment(time[mask], values[mask]), segment_index=slot[mask]
        ).compute_scale()
        self._sums = np.zeros((config.forecast.horizon, len(config.channels)), _TargetSums.dtype)
        self._network_counts: Counter[str] = Counter()

    def add_forecasts(self, forecasts: Forecasts, slots: IntArray) -> None:
        """Accumulate the errors of `forecasts`, whose devices are in `slots`."""
        keys = self._compute_row_keys(slots, forecasts.origin)
        _accumulate_errors(
            self._truth, np.searchsorted(self._row_keys, keys), self._config.step_ms,
            forecasts.value, forecasts.lower, forecasts.upper, self._sums,
        )  # fmt: skip
        self._network_counts.update(name or "none" for name in forecasts.network.tolist())

    def summarize_errors(self) -> dict[str, Any]:
        """Return the forecast entries of `summary.json`."""
        sums, scaled, scale = self._sums, self._sums.copy(), self._scale.astype(float)
        for name in _METHOD_NAMES:
            scaled[name]["absolute"] /= scale
            scaled[name]["squared"] /= scale**2
        return {
            "forecasts": dict(self._network_counts),
            "errors": _compute_mean_errors(scaled),
            "errors_by_channel": dict(
                zip(self._config.channels, map(_compute_mean_errors, sums.T), strict=True)
            ),
            "seasonal_period": self._seasonal_period,
            "coverage": {
                name: compute_ratio(leads["covered_count"].sum(), leads["target_count"].sum())
                for name, leads in (
                    ("all_leads", sums),
                    ("first_lead", sums[0]),
                    ("last_lead", sums[-1]),
                )
            },
        }

    def _compute_row_keys(self, slots: IntArray, times: IntArray) -> IntArray:
        """Return keys that increase with slot and then by 1 per step."""
        return slots * self._keys_per_slot + (times - self._start_time) // self._config.step_ms


def _compute_mean_errors(sums: RecordArray) -> dict[str, dict[str, float | None]]:
    """Return the MSE and MAE of each method over all `_TargetSums` records in `sums`."""
    # `cumsum` adds in index order, whereas the order of `sum` depends on the memory layout.
    return {
        name: {
            metric: compute_ratio(sums[name][field].cumsum()[-1], sums["target_count"].sum())
            for metric, field in (("mse", "squared"), ("mae", "absolute"))
        }
        for name in _METHOD_NAMES
    }
