"""Replaces the gaps and spikes of a window before forecasters read it."""

from typing import Any, NamedTuple

import numpy as np

from stream.batches.base import Float32Array, IntArray
from stream.jit import inline_kernel, inner_kernel, kernel, summing_kernel

#: Among at least this many values, one that contributes this fraction of the variance is a spike.
#: It would distort forecasts for as long as it stayed in the window.
_SPIKE_MIN_VALUE_COUNT, _SPIKE_VARIANCE_FRACTION = 128, 0.3
#: The newest rows are never spikes, since they may be the start of a level shift.
_SPIKE_EXEMPT_ROW_COUNT = 4


@inline_kernel
def _compute_moments(series: Float32Array) -> tuple[int, Any, Any]:
    """Return the count, mean and standard deviation of the values that are not NaN."""
    total = squares = np.float32(0)
    count = 0
    for row in range(len(series)):
        is_observed = series[row] == series[row]
        value = series[row] if is_observed else np.float32(0)
        total, squares, count = total + value, squares + value * value, count + is_observed
    mean = total / max(count, 1)
    return count, np.float32(mean), np.sqrt(np.maximum(squares / max(count, 1) - mean * mean, 0))


@inner_kernel
def _mask_spikes(series: Float32Array, mean: float, limit: np.float32) -> bool:
    """Set values further than `limit` from `mean` to NaN. Return whether there were any."""
    older, has_spike = series[:-_SPIKE_EXEMPT_ROW_COUNT], False
    for row in range(len(older)):
        has_spike |= abs(older[row] - mean) > limit
    for row in range(len(older) if has_spike else 0):
        if abs(older[row] - mean) > limit:
            older[row] = np.nan
    return has_spike


class WindowMoments(NamedTuple):
    """[window, channel] each, of the values that are neither gaps nor spikes."""

    observed_count: IntArray
    mean: Float32Array
    deviation: Float32Array


@summing_kernel
def _mask_window_spikes(windows: Float32Array, moments: WindowMoments) -> None:
    for window in range(windows.shape[0]):
        for channel in range(windows.shape[1]):
            series = windows[window, channel]
            count, mean, deviation = _compute_moments(series)
            limit = np.float32(deviation * np.sqrt(_SPIKE_VARIANCE_FRACTION * count))
            is_evaluated = count >= _SPIKE_MIN_VALUE_COUNT and deviation > 0
            if is_evaluated and _mask_spikes(series, mean, limit):
                count, mean, deviation = _compute_moments(series)
            moments.observed_count[window, channel] = count
            moments.mean[window, channel], moments.deviation[window, channel] = mean, deviation


@kernel
def _fill_windows(windows: Float32Array, moments: WindowMoments, first_observed: IntArray) -> None:
    for window in range(windows.shape[0]):
        for channel in range(windows.shape[1]):
            series, first = windows[window, channel], 0
            if moments.observed_count[window, channel] < len(series):
                while first < len(series) and np.isnan(series[first]):
                    series[first] = moments.mean[window, channel]
                    first += 1
                for row in range(first + 1, len(series)):
                    if np.isnan(series[row]):
                        series[row] = series[row - 1]
            first_observed[window, channel] = first


def mask_spikes(windows: Float32Array) -> WindowMoments:
    """Replace the spikes in `windows` [window, channel, row] by NaN, in place."""
    shape = windows.shape[:2]
    moments = WindowMoments(np.empty(shape, np.int64), *np.empty((2, *shape), np.float32))
    _mask_window_spikes(windows, moments)
    return moments


def fill_gaps(
    windows: Float32Array, moments: WindowMoments | None = None
) -> tuple[IntArray, Float32Array]:
    """Forward-fill gaps and spikes in place. Rows before the first observed value get the mean.

    Return each series' first observed row and its standard deviation, both [window, channel].
    Pass `moments` if `mask_spikes` has been applied already.
    """
    moments = moments or mask_spikes(windows)
    first_observed = np.empty(windows.shape[:2], np.int64)
    _fill_windows(windows, moments, first_observed)
    return first_observed, moments.deviation
