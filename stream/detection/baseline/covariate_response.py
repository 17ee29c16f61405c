"""The effect of an input-only channel on each other channel, as a piecewise-linear curve."""

from typing import Annotated

import numpy as np

from stream.batches.base import Float32Array
from stream.detection.numerics import clip
from stream.jit import Float32, Int32, Record, RecordArray, inner_kernel

#: Input channels that get curves. Further ones act as any correlated channel does.
MAX_INPUT_COUNT = 8
_KNOT_COUNT = 33
#: Rows that a segment of a curve needs before it is known, and rows that it remembers.
_MIN_ROW_COUNT = 4.0
_MEMORY_ROWS = 1000.0

_ByKnot = Annotated[Float32Array, (np.float32, _KNOT_COUNT)]


class InputAxis(Record):
    """An input's knots. Their spacing starts small and doubles until they cover its range."""

    first_knot: float
    #: 0 until the input has had two values.
    spacing: float
    #: The input's latest value, which is held while the input is missing.
    value: float
    has_value: bool
    #: The knot below `value`, or -1 outside the range, and the fraction of the way to the next.
    knot_index: Int32
    fraction: Float32
    row_counts: _ByKnot


class ResponseCurve(Record):
    """One input's effect on one channel."""

    effects: _ByKnot
    #: Variance of the channel's deviation from its baseline.
    variances: _ByKnot
    #: Mean and variance of the effect over the rows learned.
    effect_mean: Float32
    effect_variance: Float32


@inner_kernel
def locate_input(axis: InputAxis, value: float, period: float) -> None:
    if not np.isnan(value):
        axis.value = value % period if period else value
        if not axis.has_value:
            axis.first_knot, axis.has_value = axis.value, True
        elif not axis.spacing and axis.value != axis.first_knot:
            axis.spacing = abs(axis.value - axis.first_knot) / 4
            axis.first_knot -= _KNOT_COUNT // 2 * axis.spacing
    position = (axis.value - axis.first_knot) / axis.spacing if axis.spacing else -1.0
    axis.knot_index = int(position) if 0 <= position < _KNOT_COUNT - 1 else -1
    axis.fraction = position - axis.knot_index if axis.knot_index >= 0 else 0


@inner_kernel
def is_known(axis: InputAxis) -> bool:
    """Return whether the curves have been learned at the input's current value."""
    return not axis.spacing or interpolate_knots(axis, axis.row_counts) >= _MIN_ROW_COUNT


@inner_kernel
def interpolate_knots(axis: InputAxis, knots: Float32Array) -> float:
    if axis.knot_index < 0:
        return 0.0
    below = knots[axis.knot_index]
    return below + axis.fraction * (knots[axis.knot_index + 1] - below)


@inner_kernel
def count_row(axis: InputAxis, curves: RecordArray) -> None:
    """Call before `update_curve`. The range doubles once per row, so an outlier coarsens little."""
    if axis.knot_index >= 0:
        for side in range(2):
            index, share = axis.knot_index + side, axis.fraction if side else 1 - axis.fraction
            axis.row_counts[index] = min(axis.row_counts[index] + share, _MEMORY_ROWS)
    elif axis.spacing:
        is_downward = axis.value < axis.first_knot
        _double_spacing(axis.row_counts, is_downward)
        for curve in curves:
            _double_spacing(curve.effects, is_downward)
            _double_spacing(curve.variances, is_downward)
        axis.first_knot -= (_KNOT_COUNT - 1) * axis.spacing * is_downward
        axis.spacing *= 2


@inner_kernel
def _double_spacing(knots: Float32Array, is_downward: bool) -> None:
    last = _KNOT_COUNT - 1
    for index in range(_KNOT_COUNT):
        new, old = (last - index, last - 2 * index) if is_downward else (index, 2 * index)
        knots[new] = knots[old] if 0 <= old <= last else 0


@inner_kernel
def update_curve(axis: InputAxis, curve: ResponseCurve, error: float) -> float:
    """Learn from `error`, and return the part of it that is left for the next input's curve."""
    if axis.knot_index < 0:
        return error
    error, effect = clip(error, 1e18), interpolate_knots(axis, curve.effects)
    difference = clip(effect - curve.effect_mean, 1e18)
    curve.effect_mean += difference / _MEMORY_ROWS
    curve.effect_variance += (difference * difference - curve.effect_variance) / _MEMORY_ROWS
    for side in range(2):
        index, share = axis.knot_index + side, axis.fraction if side else 1 - axis.fraction
        rate = share * 3 / (axis.row_counts[index] + 2)
        curve.effects[index] += rate * error
        curve.variances[index] += rate * (error * error - curve.variances[index])
    return error + effect - interpolate_knots(axis, curve.effects)
