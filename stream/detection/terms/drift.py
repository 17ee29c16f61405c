"""A slow departure of a stationary channel from its long-lived anchor, such as a leak.

The baseline follows slow change, so no other term sees it. The anchor is the channel's mean over
the first quarter to half of its rows: statistics are snapshot whenever the row count doubles, and
the snapshot before the latest is used.
"""

import math

from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip
from stream.detection.terms.base import Term
from stream.jit import Record, inner_kernel

#: Time constant of the slow mean.
_SMOOTHING_ROWS = 256.0
_FIRST_SNAPSHOT_ROW_COUNT = 512
#: A channel is stationary if its slow mean varies by less than this share of its noise.
_MAX_WANDER = 0.25
#: The limit is the larger of these multiples of the noise and of the slow mean's variation.
_NOISE_SIGMAS = 3.0
_WANDER_SIGMAS = 8.0
_CLIP_SIGMAS = 4.0
#: A drift is reported with this ratio, which opens an incident within a few rows.
_RATIO = 1.3


class _Moments(Record):
    row_count: int
    mean: float
    variance: float


class DriftState(Record):
    #: Slow means of the value and of its deviation from the baseline.
    slow_value: float
    slow_deviation: float
    row_count: int
    ratio: float
    #: Moments of `slow_value`: current, at the latest snapshot and at the one before.
    current: _Moments
    latest: _Moments
    anchor: _Moments


@inner_kernel
def _measure_drift(state: DriftState, cell: Cell, row: RowContext) -> float:
    wander = math.sqrt(state.anchor.variance)
    was_drifting, state.ratio = state.ratio >= 1, 0
    if state.anchor.row_count and wander < _MAX_WANDER * cell.noise_scale:
        limit = max(_NOISE_SIGMAS * cell.noise_scale, _WANDER_SIGMAS * wander)
        state.ratio = abs(state.slow_value - state.anchor.mean) / (
            limit / 2 if was_drifting else limit
        )
        cell.limit_error = cell.deviation + _get_followed_drift(state)
    return _RATIO if state.ratio >= 1 else 0.0


@inner_kernel
def _get_followed_drift(state: DriftState) -> float:
    """Return the part of the drift that the baseline has absorbed."""
    return state.slow_value - state.anchor.mean - state.slow_deviation


@inner_kernel
def _update_anchor(state: DriftState, cell: Cell, row: RowContext) -> None:
    is_reported = state.ratio >= 1 and cell.is_reportable
    if row.is_long_fault and not is_reported:
        return
    state.row_count += 1
    rate, limit = 1 / min(state.row_count, _SMOOTHING_ROWS), _CLIP_SIGMAS * cell.scale
    state.slow_value += rate * clip(cell.deseasonalized_value - state.slow_value, limit)
    state.slow_deviation += rate * clip(cell.deviation - state.slow_deviation, limit)
    if state.ratio >= 1 and row.is_history:
        _restart_anchor(state, cell, row)
    elif is_reported:
        # The baseline returns to the anchor, so the drift becomes an ordinary shift, which ends
        # only when the channel returns.
        cell.baseline_correction = -_get_followed_drift(state)
        state.slow_deviation -= cell.baseline_correction
    elif state.row_count > _SMOOTHING_ROWS and state.ratio < 1:
        _add_to_moments(state)


@inner_kernel
def _add_to_moments(state: DriftState) -> None:
    current = state.current
    current.row_count += 1
    rate, difference = 1 / current.row_count, state.slow_value - current.mean
    current.mean += rate * difference
    current.variance = (1 - rate) * (current.variance + rate * difference**2)
    if current.row_count >= max(2 * state.latest.row_count, _FIRST_SNAPSHOT_ROW_COUNT):
        for target, source in ((state.anchor, state.latest), (state.latest, current)):
            target.row_count, target.mean = source.row_count, source.mean
            target.variance = source.variance


@inner_kernel
def _restart_anchor(state: DriftState, cell: Cell, row: RowContext) -> None:
    if state.ratio >= 1:
        state.row_count = state.current.row_count = state.latest.row_count = 0
        state.anchor.row_count = 0


@inner_kernel
def shift_slow_mean(state: DriftState) -> None:
    """Continue from the anchor, after a lasting shift has been adopted or has ended."""
    if state.ratio >= 1:
        state.slow_value, state.slow_deviation = state.anchor.mean, 0


TERM = Term(
    name="drift",
    summary="{channel} has slowly drifted to {actual:.6g}; {expected:.6g} was expected.",
    report_row_count=30,
    state=DriftState,
    measure=_measure_drift,
    update=_update_anchor,
    accept=_restart_anchor,
)
