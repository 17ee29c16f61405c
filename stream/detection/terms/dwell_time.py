"""The time spent in the high or the low state, for a channel that alternates regularly."""

import math
from typing import Annotated

import numpy as np

from stream.batches.base import Float32Array
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip
from stream.detection.terms.base import Term
from stream.jit import Int32, Record, inner_kernel

#: The state changes this many standard deviations beyond the long-lived mean.
_HYSTERESIS_SIGMAS = 0.1
#: Visits that a state needs, and visits that it remembers.
_MIN_VISIT_COUNT = 12
_VISIT_MEMORY = 200
#: A state that typically lasts fewer rows is noise or a spike.
_MIN_VISIT_ROWS = 3.0
_MAX_RATIO = 1.3
#: The states' means must be this many long-lived standard deviations apart.
_MIN_SEPARATION = 1.7
#: A visit is too long at this many standard deviations of the log duration, and at this multiple
#: of the longest recent one. An irregular channel's limit is therefore out of reach.
_LIMIT_SIGMAS = 4.0
_MAX_DWELL_FACTOR = 2.0

_ByState = Annotated[Float32Array, (np.float32, 2)]


class DwellTimeState(Record):
    #: 0 for low and 1 for high.
    side: Int32
    row_count: Int32
    #: Mean value of this visit.
    visit_level: float
    visit_counts: _ByState
    levels: _ByState
    log_means: _ByState
    log_variances: _ByState
    longest: _ByState
    #: The duration that is too long, or 0 if none is known.
    limits: _ByState


@inner_kernel
def _measure_visit(state: DwellTimeState, cell: Cell, row: RowContext) -> float:
    score = (cell.value - cell.center) / cell.scale
    if score < -_HYSTERESIS_SIGMAS if state.side else score > _HYSTERESIS_SIGMAS:
        if cell.can_alert:
            _end_visit(state, row.is_history)
        state.side, state.row_count = 1 - state.side, 0
    state.row_count = min(state.row_count + 1, 2**30)
    state.visit_level += (
        cell.center + clip(score, 20.0) * cell.scale - state.visit_level
    ) / state.row_count
    limit = state.limits[state.side]
    is_distinct = abs(state.levels[1] - state.levels[0]) > _MIN_SEPARATION * cell.scale
    if not limit or cell.has_inputs or not is_distinct:
        return 0.0
    cell.limit_error = cell.value - state.levels[1 - state.side]
    return min(state.row_count / limit, _MAX_RATIO)


@inner_kernel
def _end_visit(state: DwellTimeState, is_history: bool) -> None:
    side, limit = state.side, state.limits[state.side]
    duration = max(min(state.row_count, limit) if limit and not is_history else state.row_count, 1)
    state.visit_counts[side] = min(state.visit_counts[side] + 1, _VISIT_MEMORY)
    rate, difference = 1 / state.visit_counts[side], math.log(duration) - state.log_means[side]
    state.log_means[side] += rate * difference
    state.log_variances[side] = (1 - rate) * (state.log_variances[side] + rate * difference**2)
    state.levels[side] += rate * (state.visit_level - state.levels[side])
    state.longest[side] = max(state.longest[side] * (1 - 0.1 / _VISIT_MEMORY), duration)
    shorter_rows = math.exp(min(state.log_means[0], state.log_means[1]))
    state.limits[side] = 0
    if state.visit_counts[side] >= _MIN_VISIT_COUNT and shorter_rows >= _MIN_VISIT_ROWS:
        log_limit = state.log_means[side] + _LIMIT_SIGMAS * math.sqrt(state.log_variances[side])
        state.limits[side] = max(
            math.exp(min(log_limit, 30.0)), _MAX_DWELL_FACTOR * state.longest[side]
        )


@inner_kernel
def _accept_duration(state: DwellTimeState, cell: Cell, row: RowContext) -> None:
    if state.row_count >= state.limits[state.side]:
        state.limits[state.side] = 0


TERM = Term(
    name="dwell_time",
    summary="{channel} has been near {actual:.6g} for too long; {expected:.6g} was expected.",
    state=DwellTimeState,
    measure=_measure_visit,
    accept=_accept_duration,
)
