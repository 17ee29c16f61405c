"""Detects the periods of a series from its autocorrelation."""

import numpy as np

from stream.batches.base import FloatArray
from stream.config.base import DAY, HOUR, WEEK

#: The minimum height of an autocorrelation peak above the preceding minimum.
_MIN_PROMINENCE = 0.1
#: A longer period is accepted only if its autocorrelation exceeds the shorter ones' by this much.
_MIN_CORRELATION_GAIN = 0.02
_MAX_CHANNELS, _MAX_ROWS = 32, 200_000


def _compute_autocorrelation(values: FloatArray) -> FloatArray:
    """Return the mean over non-constant channels, by lag up to half the length. Skips gaps."""
    fft_length = 1 << (2 * len(values)).bit_length()

    def sum_lagged_products(x: FloatArray) -> FloatArray:
        return np.fft.irfft(np.abs(np.fft.rfft(x, fft_length)) ** 2, fft_length)[: len(x) // 2 + 2]

    correlations = []
    for series in values.T:
        is_observed = np.isfinite(series)
        if is_observed.sum() < 8:
            continue
        # Clip spikes and remove the linear trend, which are not periodic.
        low, high = np.quantile(series[is_observed], [0.005, 0.995])
        if high > low:
            rows, x = np.flatnonzero(is_observed), np.zeros(len(series))
            x[rows] = (np.clip(series[is_observed], low, high) - low) / (high - low)
            x[rows] -= np.polynomial.Polynomial.fit(rows, x[rows], 1)(rows)
            correlation = sum_lagged_products(x) / np.maximum(
                sum_lagged_products(is_observed.astype(float)), 1
            )
            if correlation[0] > 1e-9:
                correlations.append(correlation / correlation[0])
    return np.mean(correlations, axis=0) if correlations else np.zeros(1)


def find_periods(values: FloatArray, step_ms: int) -> list[int]:
    """Return the periods of `values` [row, channel] in rows, strongest first. Gaps are NaN."""
    values = values[-_MAX_ROWS:, :: -(-values.shape[1] // _MAX_CHANNELS)]
    # A slow drift can mask a cycle that is still visible in the first differences.
    return _find_peak_lags(values, step_ms) or _find_peak_lags(np.diff(values, axis=0), step_ms)


def _find_peak_lags(values: FloatArray, step_ms: int) -> list[int]:
    correlation, noise_level = _compute_autocorrelation(values), 4 / np.sqrt(max(len(values), 1))
    calendar_periods = [
        duration_ms // step_ms for duration_ms in (HOUR, DAY, WEEK) if duration_ms % step_ms == 0
    ]
    peaks = (
        np.flatnonzero(
            (correlation[1:-1] >= correlation[:-2]) & (correlation[1:-1] > correlation[2:])
        )
        + 1
    )
    rise = correlation - np.minimum.accumulate(correlation)
    periods: list[int] = []
    for peak in peaks[
        (rise[peaks] > _MIN_PROMINENCE + noise_level)
        & (correlation[peaks] > _MIN_PROMINENCE + noise_level)
    ]:
        nearby_periods = [
            c
            for c in calendar_periods
            if abs(c - peak) <= max(0.03 * c, c >= 24) and c < len(correlation)
        ]
        if not nearby_periods and 3 * peak > len(values):
            break
        lag = nearby_periods[0] if nearby_periods else int(peak)
        # A multiple of a period can have a higher autocorrelation by chance.
        min_gain = _MIN_CORRELATION_GAIN + (
            noise_level / 2 if nearby_periods else max(noise_level, _MIN_PROMINENCE)
        )
        if periods and (
            lag < 1.5 * periods[-1] or correlation[lag] < correlation[periods[-1]] + min_gain
        ):
            continue
        is_local_maximum = (
            correlation[peak] >= correlation[peak - peak // 3 : peak + peak // 3 + 1].max()
        )
        if (
            is_local_maximum
            and correlation[peak] - correlation[peak // 3 : peak].min()
            > _MIN_PROMINENCE / 2 + noise_level
        ):
            periods.append(lag)
    return sorted(periods, key=lambda lag: -correlation[lag])
