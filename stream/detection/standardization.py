"""The one standardization that turns any term's residual into evidence.

A residual is divided by its long-lived root mean square, and then smoothed in several ways, called
views. Each view is divided by its own standard deviation. Beyond `_KNEE`, its evidence grows with
the square root of the result, so many moderate deviations outweigh a single extreme one.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from stream.batches.base import Float32Array, FloatArray
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip, get_learning_rate
from stream.jit import Float32, Record, inner_kernel


class ViewWeights(NamedTuple):
    """A term's weight for each view of its residual."""

    instant: float = 0.0
    fast_mean: float = 0.0
    slow_mean: float = 0.0
    fast_magnitude: float = 0.0
    slow_magnitude: float = 0.0


VIEW_COUNT = len(ViewWeights._fields)
INSTANT, FAST_MEAN, SLOW_MEAN, FAST_MAGNITUDE, SLOW_MAGNITUDE = range(VIEW_COUNT)
_FAST_RATE = 0.2
_SLOW_RATE = 0.05
#: Residuals are clipped to this many standard deviations before smoothing, so that a spike fades
#: within ten rows.
_FAST_CLIP = 10.0
_SLOW_CLIP = 4.0
#: After a one-sided run, the views restart at a row that is this many standard deviations closer
#: to zero than the fast mean.
_RELEASE_SIGMAS = 3.5
#: Mean and variance of the magnitude of standard Gaussian noise.
_GAUSSIAN_MAGNITUDE, _GAUSSIAN_MAGNITUDE_VARIANCE = 0.8, 0.36
_MIN_VARIANCE_SHARE = 0.8
#: A view gives evidence beyond this many standard deviations, and at most `_MAX_EVIDENCE`.
_KNEE = 3.0
_MAX_EVIDENCE = 16.0
#: Below the knee, a small quadratic term keeps normal rows ranked.
_RANKING_WEIGHT = 0.009
_MAX_Z_SCORE = 1e4
#: Rows that a residual needs before it gives evidence.
READY_ROW_COUNT = 60
#: Until this many rows, the residual's own variance is too uncertain to clip it by.
_INITIAL_ROW_COUNT = 8
#: Variances learn from clipped squares. The limit, in variances, grows with the row count so that
#: one row adds about this share at most. It is lower during a long fault.
_MAX_ROW_INFLUENCE = 0.02
_MIN_SQUARE_LIMIT = 16.0
_MAX_SQUARE_LIMIT = 144.0
_FAULT_SQUARE_LIMIT = 2.0
#: A residual that is k rows slower than noise has its variance doubled at k times this many rows.
_WANDER_ROWS = 60.0
_RECENT_RATE = 0.02
#: A variance that has grown by this factor is adopted when a fault becomes lasting.
_WIDENING_FACTOR = 2.0

_ByView = Annotated[Float32Array, (np.float32, VIEW_COUNT)]


class Signal(Record):
    """Statistics of one term's residual on one channel."""

    #: Mean square of the residual.
    variance: float
    #: The current residual, or NaN.
    residual: float
    row_count: Float32
    #: Mean square of the row-to-row change of the instant view, and the latest change.
    change_variance: Float32
    change: Float32
    #: Recent mean square in units of `variance`, including rows that were not learned from.
    recent_variance: Float32
    #: The variance that a lasting change adds, in units of `variance`.
    widening: Float32
    #: Current value, mean and variance of each view. Magnitudes are relative to Gaussian noise.
    views: _ByView
    view_means: _ByView
    view_variances: _ByView


@inner_kernel
def get_scale(signal: Signal, variance_floor: float) -> float:
    """Return the standard deviation of the residual."""
    return math.sqrt((signal.variance + variance_floor) * (1 + signal.widening))


@inner_kernel
def _get_variance_inflation(signal: Signal) -> float:
    """Return the factor on the variances of a slow residual, whose range is less well known."""
    slowness = min(max(2 / (signal.change_variance + 1e-6), 1.0), signal.row_count)
    small_sample_factor = 1 + _WANDER_ROWS * max(slowness - 2, 0.0) / (signal.row_count + 1)
    return small_sample_factor * math.sqrt(math.sqrt(slowness))


@inner_kernel
def compute_evidence(
    signal: Signal, cell: Cell, weights: FloatArray, variance_floor: float
) -> float:
    """Advance the views by `signal.residual`, and return their weighted evidence."""
    variance = signal.variance + variance_floor + cell.extra_variance
    precision = 1 / (variance * (1 + signal.widening))
    z_score = clip(signal.residual * math.sqrt(precision), _MAX_Z_SCORE)
    square = min(z_score * z_score * (1 + signal.widening), _MAX_Z_SCORE)
    signal.recent_variance += _RECENT_RATE * (square - signal.recent_variance)
    _advance_views(signal, z_score if cell.is_reportable else clip(z_score, 1.0))
    if signal.row_count < READY_ROW_COUNT:
        return 0.0
    floor_share = (variance_floor + cell.routine_variance) * precision
    knee_square, evidence = _KNEE**2 * _get_variance_inflation(signal), 0.0
    for view in range(VIEW_COUNT):
        value = signal.views[view] - signal.view_means[view]
        if weights[view] and (value > 0 or view < FAST_MAGNITUDE):
            ratio = value * value / (_get_view_variance(signal, view, floor_share) * knee_square)
            evidence += weights[view] * _shape_evidence(ratio)
    return evidence


@inner_kernel
def _shape_evidence(ratio: float) -> float:
    """Return the evidence of a view whose square is `ratio` times that of the knee."""
    if ratio <= 1:
        return _RANKING_WEIGHT * ratio
    return _RANKING_WEIGHT + min(2 * (math.sqrt(math.sqrt(ratio)) - 1), _MAX_EVIDENCE)


@inner_kernel
def _advance_views(signal: Signal, z_score: float) -> None:
    views = signal.views
    signal.change = clip(z_score - views[INSTANT], _SLOW_CLIP)
    views[INSTANT] = z_score
    fast, slow = clip(z_score, _FAST_CLIP), clip(z_score, _SLOW_CLIP)
    views[FAST_MEAN] += _FAST_RATE * (fast - views[FAST_MEAN])
    views[SLOW_MEAN] += _SLOW_RATE * (slow - views[SLOW_MEAN])
    views[FAST_MAGNITUDE] += _FAST_RATE * (abs(fast) - _GAUSSIAN_MAGNITUDE - views[FAST_MAGNITUDE])
    views[SLOW_MAGNITUDE] += _SLOW_RATE * (abs(slow) - _GAUSSIAN_MAGNITUDE - views[SLOW_MAGNITUDE])
    is_one_sided = abs(views[FAST_MEAN]) > views[FAST_MAGNITUDE]
    if is_one_sided and abs(views[FAST_MEAN]) > abs(fast) + _RELEASE_SIGMAS:
        clear_views(signal)


@inner_kernel
def _get_view_variance(signal: Signal, view: int, floor_share: float) -> float:
    """Return the view's variance, which is at least nearly that of smoothed Gaussian noise."""
    if view == INSTANT:
        return 1.0
    rate = _FAST_RATE if view in (FAST_MEAN, FAST_MAGNITUDE) else _SLOW_RATE
    gaussian = rate / 2 * (_GAUSSIAN_MAGNITUDE_VARIANCE if view >= FAST_MAGNITUDE else 1.0)
    return max(signal.view_variances[view], _MIN_VARIANCE_SHARE * gaussian) + floor_share


@inner_kernel
def update_statistics(signal: Signal, cell: Cell, row: RowContext, variance_floor: float) -> None:
    """Learn from the current residual and views."""
    if row.is_long_fault and signal.row_count < READY_ROW_COUNT:
        return
    signal.row_count = min(signal.row_count + row.learning_weight, 1e6)
    rate = row.learning_weight * get_learning_rate(signal.row_count - 1)
    square = signal.residual**2 / (1 + signal.widening) if signal.widening else signal.residual**2
    if signal.row_count <= _INITIAL_ROW_COUNT:
        signal.variance += rate * (min(square, _MIN_SQUARE_LIMIT * cell.scale**2) - signal.variance)
        clear_views(signal)
        return
    limit = min(max(_MAX_ROW_INFLUENCE * signal.row_count, _MIN_SQUARE_LIMIT), _MAX_SQUARE_LIMIT)
    limit = _FAULT_SQUARE_LIMIT if row.is_long_fault else limit
    variance = signal.variance + variance_floor
    if cell.extra_variance:
        square *= variance / (variance + cell.extra_variance)
    signal.variance += rate * (min(square, limit * variance) - signal.variance)
    if cell.routine_variance > variance:
        return
    rate = row.learning_weight * get_learning_rate(signal.row_count - _INITIAL_ROW_COUNT)
    floor_share = variance_floor / variance
    signal.change_variance += rate * (signal.change**2 + 2 * floor_share - signal.change_variance)
    for view in range(FAST_MEAN, VIEW_COUNT):
        value = signal.views[view] - signal.view_means[view]
        max_square = limit * _get_view_variance(signal, view, floor_share)
        if value * value > max_square:
            value = math.copysign(math.sqrt(max_square), value)
        signal.view_variances[view] += rate * (value * value - signal.view_variances[view])
        if view >= FAST_MAGNITUDE:
            signal.view_means[view] += rate * value


@inner_kernel
def clear_views(signal: Signal) -> None:
    """Discard the recent rows from the smoothed views."""
    for view in range(FAST_MEAN, VIEW_COUNT):
        signal.views[view] = signal.view_means[view]


@inner_kernel
def reset_signal(signal: Signal) -> None:
    """Discard all statistics. The term gives no evidence until it has learned them again."""
    signal.row_count = signal.widening = 0
    signal.recent_variance = 1


@inner_kernel
def adopt_variance(signal: Signal) -> None:
    """Score against the recent variance, if it is substantially larger than the long-lived one."""
    if signal.recent_variance > _WIDENING_FACTOR * (1 + signal.widening):
        signal.widening = signal.recent_variance - 1
        clear_views(signal)


@inner_kernel
def update_widening(signal: Signal) -> bool:
    """End a widening once the variance is back. Return whether one remains."""
    if signal.recent_variance < math.sqrt(_WIDENING_FACTOR):
        signal.widening = 0
    return signal.widening > 0


@inner_kernel
def accept_widening(signal: Signal) -> None:
    signal.variance *= 1 + signal.widening
    signal.widening, signal.recent_variance = 0, 1
    clear_views(signal)


@inner_kernel
def rescale_signal(signal: Signal, factor: float) -> None:
    """Follow a residual whose unit has been multiplied by `factor`."""
    signal.variance *= factor * factor


@inner_kernel
def raise_variance(signal: Signal, residual: float) -> None:
    """Adapt within a few rows to a predictor whose residuals are much larger than before."""
    signal.variance += 0.3 * max(
        min(residual * residual / 2, 100 * signal.variance) - signal.variance, 0.0
    )
