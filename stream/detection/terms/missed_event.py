"""A change that has occurred at this time on every recent day, such as a nightly job, is absent."""

from typing import Annotated

import numpy as np

from stream.batches.base import Float32Array, IntArray
from stream.config.base import DAY
from stream.detection.context import Cell, RowContext
from stream.detection.terms.base import Term
from stream.jit import Float32, Int32, Record, inner_kernel

_BIN_COUNT = 96
#: Consecutive days on which the change must have occurred. A week includes the days of rest.
_MIN_DAY_COUNT = 7
#: The change must be at least this many standard deviations of the noise, and of the channel's
#: values, which excludes a channel that makes such changes all day.
_MIN_SIGMAS = 10.0
_MIN_LONG_LIVED_SIGMAS = 3.0
#: Its sizes must be within this factor of their mean.
_MAX_SIZE_RATIO = 1.7
#: It is absent if less than this share of it occurs.
_MIN_SHARE = 0.25
#: An absence is reported with this ratio for this many rows, which opens an incident.
_RATIO = 6.0
_REPORT_ROW_COUNT = 5


class _Visit(Record):
    """The values of one visit to a bin."""

    #: The bin's index plus 1, or 0 for no visit.
    bin_number: Int32
    #: The value before the visit, and the visit's range.
    start: Float32
    low: Float32
    high: Float32


class MissedEventState(Record):
    current: _Visit
    previous: _Visit
    last_value: float
    #: The change that is being reported as absent, and the rows for which it still is.
    absent_change: Float32
    report_row_count: Int32
    #: By bin: the mean signed change within it and the bin before it, and the
    #: consecutive days on which it occurred.
    changes: Annotated[Float32Array, (np.float32, _BIN_COUNT)]
    day_counts: Annotated[IntArray, (np.uint8, _BIN_COUNT)]


@inner_kernel
def _measure_absence(state: MissedEventState, cell: Cell, row: RowContext) -> float:
    day_bin, value, current, previous = (
        row.quarter_hour,
        cell.adjusted_value,
        state.current,
        state.previous,
    )
    if current.bin_number != day_bin.index + 1:
        previous.bin_number, previous.start = current.bin_number, current.start
        previous.low, previous.high = current.low, current.high
        current.bin_number, current.start = day_bin.index + 1, state.last_value
        current.low = current.high = value
    current.low, current.high = min(current.low, value), max(current.high, value)
    state.last_value = value
    if (cell.step_count - 1) * row.step_ms * day_bin.count >= DAY:
        current.start = previous.start = np.nan
    state.report_row_count = max(state.report_row_count - 1, 0)
    if (
        day_bin.is_last_row
        and day_bin.count > 1
        and previous.bin_number
        and not np.isnan(previous.start)
    ):
        _compare_change(
            state,
            day_bin.index,
            max(_MIN_SIGMAS * cell.noise_scale, _MIN_LONG_LIVED_SIGMAS * cell.scale),
        )
    cell.limit_error = -state.absent_change
    return _RATIO if state.report_row_count else 0.0


@inner_kernel
def _compare_change(state: MissedEventState, index: int, min_change: float) -> None:
    rise = max(state.current.high, state.previous.high) - state.previous.start
    fall = min(state.current.low, state.previous.low) - state.previous.start
    mean_change = state.changes[index]
    change = rise if mean_change > 0 else fall
    if mean_change and 1 / _MAX_SIZE_RATIO <= change / mean_change <= _MAX_SIZE_RATIO:
        state.changes[index] += 0.25 * (change - mean_change)
        state.day_counts[index] = min(state.day_counts[index] + 1, _MIN_DAY_COUNT)
        return
    is_due = state.day_counts[index] == _MIN_DAY_COUNT and abs(mean_change) > min_change
    if is_due and max(rise, -fall) < _MIN_SHARE * abs(mean_change) and not state.report_row_count:
        state.absent_change, state.report_row_count = mean_change, _REPORT_ROW_COUNT
    state.changes[index], state.day_counts[index] = rise if rise > -fall else fall, 1


TERM = Term(
    name="missed_event",
    summary="{channel} did not make its daily change to {expected:.6g}; it is at {actual:.6g}.",
    state=MissedEventState,
    measure=_measure_absence,
)
