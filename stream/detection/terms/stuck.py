"""A channel is stuck when it repeats one value for far longer than it normally does."""

from typing import Annotated

import numpy as np

from stream.batches.base import FloatArray, IntArray
from stream.detection.context import Cell, RowContext
from stream.detection.terms.base import Term
from stream.jit import Float32, Int32, Record, inner_kernel

#: A run is too long at this multiple of the mean run, and this multiple of the longest recent one.
_MEAN_RUN_FACTOR = 20.0
_MAX_RUN_FACTOR = 4.0
#: Runs that the mean needs, and runs that it remembers.
_MIN_RUN_COUNT = 30
_RUN_MEMORY = 2000
#: Values at which the channel is known to idle, and the run length that counts as idling.
_IDLE_VALUE_COUNT = 4
_IDLE_ROW_COUNT = 10
#: The weight from which a value is idle. A reported run adds 1, and any other long run 2.
_IDLE_WEIGHT = 2


class StuckState(Record):
    value: float
    run_length: Int32
    run_count: Int32
    mean_run_length: Float32
    longest_run_length: Float32
    idle_values: Annotated[FloatArray, (np.float64, _IDLE_VALUE_COUNT)]
    idle_weights: Annotated[IntArray, (np.int32, _IDLE_VALUE_COUNT)]


@inner_kernel
def _measure_run(state: StuckState, cell: Cell, row: RowContext) -> float:
    if state.run_length and cell.reading != state.value:
        _end_run(state, row.is_history)
    state.value, state.run_length = cell.reading, min(state.run_length + 1, 2**30)
    ratio = _get_stuck_ratio(state) if cell.can_stick else 0.0
    cell.is_informative &= ratio < 1
    return ratio


@inner_kernel
def _end_run(state: StuckState, is_history: bool) -> None:
    state.run_count = min(state.run_count + 1, _RUN_MEMORY)
    was_reported = _get_stuck_ratio(state) >= 1 and not is_history
    if not _is_idle(state):
        length = min(state.run_length, 2 * max(state.longest_run_length, _IDLE_ROW_COUNT))
        state.mean_run_length += (length - state.mean_run_length) / state.run_count
        decayed = state.longest_run_length * (1 - 1 / (4 * _RUN_MEMORY))
        state.longest_run_length = max(decayed, length)
    if state.run_length >= _IDLE_ROW_COUNT:
        _add_idle_value(state, 1 if was_reported else _IDLE_WEIGHT)
    state.run_length = 0


@inner_kernel
def _is_idle(state: StuckState) -> bool:
    is_idle = state.value == 0
    for index in range(_IDLE_VALUE_COUNT):
        is_idle |= (
            state.idle_values[index] == state.value and state.idle_weights[index] >= _IDLE_WEIGHT
        )
    return is_idle


@inner_kernel
def _add_idle_value(state: StuckState, weight: int) -> None:
    weakest = 0
    for index in range(_IDLE_VALUE_COUNT):
        if state.idle_values[index] == state.value:
            state.idle_weights[index] = min(state.idle_weights[index] + weight, 2**30)
            return
        if state.idle_weights[index] < state.idle_weights[weakest]:
            weakest = index
    state.idle_values[weakest], state.idle_weights[weakest] = state.value, weight


@inner_kernel
def _get_stuck_ratio(state: StuckState) -> float:
    if state.run_length < _IDLE_ROW_COUNT or state.run_count < _MIN_RUN_COUNT or _is_idle(state):
        return 0.0
    mean_limit = _MEAN_RUN_FACTOR * max(state.mean_run_length, 1)
    return min(state.run_length / max(mean_limit, _MAX_RUN_FACTOR * state.longest_run_length), 2.0)


@inner_kernel
def _accept_value(state: StuckState, cell: Cell, row: RowContext) -> None:
    if _get_stuck_ratio(state) >= 1:
        _add_idle_value(state, _IDLE_WEIGHT)


TERM = Term(
    name="stuck",
    summary="{channel} is stuck at {actual:.6g}.",
    state=StuckState,
    measure=_measure_run,
    accept=_accept_value,
)
