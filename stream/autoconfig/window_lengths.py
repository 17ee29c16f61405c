"""Chooses `model.context` and `forecast.horizon` from the seasonal periods in the data."""

from dataclasses import dataclass

import numpy as np

from stream.batches.base import FloatArray
from stream.config.base import DAY, HOUR, WEEK
from stream.config.forecast import ForecastConfig
from stream.config.model import ModelConfig
from stream.models.architecture import MAX_AUTO_CARD_CONTEXT
from stream.models.period_detection import find_periods
from stream.sources.table import ReadingTable

_DEFAULT_CONTEXT, _DEFAULT_HORIZON = ModelConfig().context, ForecastConfig().horizon
_MAX_HORIZON = 288
#: CARD reads its whole context for every row, so it gets two cycles only up to this period.
_MAX_SHORT_PERIOD_ROWS = 168
#: Yearly periods are excluded, since a device would take years to fill its context.
_MAX_PERIOD_ROWS, _MAX_PERIOD_MS = 20_160, 5 * WEEK
_MAX_SEARCHED_ROWS, _MAX_SEARCHED_CELLS = 2**18, 2**23
#: Consecutive cycles must correlate by this many standard errors, or by this much at least.
_MIN_SIGNIFICANCE, _MIN_EVIDENT_CORRELATION = 4, 0.7


@dataclass(frozen=True)
class WindowLengths:
    """All lengths are in rows."""

    #: Strongest first.
    periods: list[int]
    context: int
    horizon: int
    #: The length of the one device's series in which periods were searched for.
    searched_row_count: int


def choose_window_lengths(table: ReadingTable) -> WindowLengths:
    values, step_ms = _extract_longest_series(table), table.config.step_ms
    periods = [
        period
        for period in find_periods(values, step_ms)
        if period <= _MAX_PERIOD_ROWS
        and (period <= _MAX_SHORT_PERIOD_ROWS or period * step_ms <= _MAX_PERIOD_MS)
        and (period * step_ms in (HOUR, DAY, WEEK) or _has_repeating_shape(values, period))
    ]
    context = _choose_context(max(periods, default=0), len(values))
    return WindowLengths(periods, context, _choose_horizon(periods), len(values))


def _has_repeating_shape(values: FloatArray, period: int) -> bool:
    """Return whether, in some channel, each cycle of `period` rows resembles the one before.

    A slow random signal, such as wind, has autocorrelation peaks at lags that fit only a few times
    into the sample. Its consecutive cycles correlate inconsistently.
    """
    for column in values[len(values) % period :].T:
        cycles = np.ma.masked_invalid(column.reshape(-1, period))
        cycles = (cycles - cycles.mean(axis=1, keepdims=True)).filled(0)
        norms = np.linalg.norm(cycles, axis=1)
        products = norms[1:] * norms[:-1]
        correlations = (cycles[1:] * cycles[:-1]).sum(axis=1)[products > 0] / products[products > 0]
        if len(correlations) < 2:
            continue
        standard_error = correlations.std(ddof=1) / np.sqrt(len(correlations))
        if correlations.min() >= _MIN_EVIDENT_CORRELATION or (
            len(correlations) >= 5 and correlations.mean() > _MIN_SIGNIFICANCE * standard_error
        ):
            return True
    return False


def _choose_context(period: int, row_count: int) -> int:
    """Return two periods if `row_count` allows, or else one with a margin of a seventh.

    The margin lets the network compare the newest rows with those one period earlier. The result
    is a multiple of 8, and at least the default.
    """
    is_costly = _MAX_SHORT_PERIOD_ROWS < period <= MAX_AUTO_CARD_CONTEXT
    context = 2 * period if row_count >= 8 * period and not is_costly else period * 8 // 7
    return max(_DEFAULT_CONTEXT, -(-context // 8) * 8)


def _choose_horizon(periods: list[int]) -> int:
    """Return the shortest period of at least the default horizon, or a round fraction of it."""
    period = min((rows for rows in periods if rows >= _DEFAULT_HORIZON), default=_DEFAULT_HORIZON)
    fractions = (period // divisor for divisor in (1, 2, 4, 6, 12, 24, 48))
    return next((rows for rows in fractions if rows <= _MAX_HORIZON), _MAX_HORIZON)


def _extract_longest_series(table: ReadingTable) -> FloatArray:
    """Return the newest rows [row, channel] of the device with the most lines, on a regular grid.

    Sentinels are masked, and counters are differenced.
    """
    config = table.config
    lines = table[table.device == np.bincount(table.device).argmax()]
    # Quantiles, so that an outlier timestamp cannot move the range away from the data.
    first_time, last_time = np.quantile(lines.time, [0.001, 0.999], method="nearest")
    row_offsets = np.rint((lines.time - last_time) / config.step_ms).astype(np.int64)
    row_count = min(
        round((last_time - first_time) / config.step_ms) + 1,
        _MAX_SEARCHED_ROWS,
        _MAX_SEARCHED_CELLS // len(config.channels),
    )
    is_in_range = (row_offsets <= 0) & (row_offsets > -row_count)
    values = np.full((row_count, len(config.channels)), np.nan)
    for index, channel in enumerate(config.channels.values()):
        column = lines.values[:, index]
        is_usable = is_in_range & ~np.isnan(column) & ~np.isin(column, channel.sentinels)
        values[row_offsets[is_usable] + row_count - 1, index] = column[is_usable]
        if channel.kind == "counter":
            increase = np.diff(values[:, index], prepend=np.nan)
            values[:, index] = np.where(increase >= 0, increase, np.nan)
    return values
