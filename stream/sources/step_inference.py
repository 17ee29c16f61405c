"""Infers the grid step from the intervals between readings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream.batches.base import FloatArray, IntArray
from stream.config.base import DAY, HOUR, MINUTE, SECOND

#: A channel with at least this `SamplingInterval.regularity` is sampled periodically.
MIN_PERIODIC_REGULARITY = 0.6
_ROUND_STEPS_MS = np.array(
    [1, 2, 5, 10, 20, 25, 50, 100, 200, 250, 500]
    + [n * unit for unit in (SECOND, MINUTE) for n in (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)]
    + [n * HOUR for n in (1, 2, 3, 4, 6, 8, 12)]
    + [n * DAY for n in (1, 2, 7, 14)]
)


@dataclass(frozen=True)
class ChannelSeries:
    """One channel's readings, sorted by device and then by time."""

    values: FloatArray
    #: Milliseconds between consecutive readings, or -1 where the device changes.
    intervals: IntArray

    @property
    def differences(self) -> FloatArray:
        """The differences between consecutive values of the same device."""
        return np.diff(self.values)[self.intervals >= 0]


class SamplingInterval(NamedTuple):
    interval_ms: int
    #: The fraction of intervals within 50% of the typical one.
    regularity: float


def iter_channel_series(
    device: IntArray, time: IntArray, values: FloatArray
) -> Iterator[ChannelSeries]:
    """Yield a series for each channel of `values` [row, channel], whose rows are sorted by time."""
    order = np.argsort(device, kind="stable")
    device, time = device[order], time[order]
    for column in values.T:
        column = column[order]
        is_present = ~np.isnan(column)
        yield ChannelSeries(
            column[is_present],
            np.where(np.diff(device[is_present]) == 0, np.diff(time[is_present]), -1),
        )


def estimate_sampling_interval(series: ChannelSeries) -> SamplingInterval | None:
    """Return the typical interval of `series`, or None if no device has two distinct times."""
    intervals = series.intervals[series.intervals > 0]
    if not len(intervals):
        return None
    low_quantile, typical = np.quantile(intervals, [0.2, 0.5], method="lower").tolist()
    # With many lost readings the median spans several steps, but all are multiples of one step.
    if low_quantile > 1 and np.mean(intervals % low_quantile == 0) > 0.98:
        typical = low_quantile
    inliers = intervals[np.abs(intervals - typical) < typical / 2]
    regularity, mean = len(inliers) / len(intervals), inliers.mean()
    round_step = int(_ROUND_STEPS_MS[np.abs(np.log(_ROUND_STEPS_MS / mean)).argmin()])
    if np.mean(inliers == typical) > 0.9:
        return SamplingInterval(typical, regularity)
    margin = 3 * inliers.std() / np.sqrt(len(inliers))
    if regularity < MIN_PERIODIC_REGULARITY or abs(round_step - mean) < 0.02 * mean + margin:
        return SamplingInterval(round_step, regularity)
    return SamplingInterval(round(float(f"{mean / SECOND:.3g}") * SECOND), regularity)


def infer_step(device: IntArray, time: IntArray, values: FloatArray) -> int | None:
    """Return the interval in ms of the fastest periodic channel, or None if there is no interval.

    Channels that are reported on change count only if no channel is periodic.
    """
    estimates = [
        (estimate_sampling_interval(series), len(series.values))
        for series in iter_channel_series(device, time, values)
    ]
    max_count = max(count for _, count in estimates)
    frequent = [estimate for estimate, count in estimates if estimate and 4 * count >= max_count]
    periodic = [estimate for estimate in frequent if estimate.regularity >= MIN_PERIODIC_REGULARITY]
    return min((estimate.interval_ms for estimate in periodic or frequent), default=None)
