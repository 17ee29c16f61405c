"""Lists the input faults in the output of one call of the grid's kernels."""

import numpy as np

from stream.batches.base import IntArray
from stream.batches.input_faults import FaultCause, InputFaults
from stream.windowing.grid_state import LATE, NO_NUMBER, TIME_OUTLIER, ReadingBuffer, RowBuffer

#: By outcome: the cause of the fault, or -1 if the outcome is none.
_CAUSE_BY_OUTCOME = np.full(256, -1, np.int8)
_CAUSE_BY_OUTCOME[[NO_NUMBER, LATE, TIME_OUTLIER]] = (
    FaultCause.NOT_A_NUMBER,
    FaultCause.LATE,
    FaultCause.TIME_OUTLIER,
)


def collect_faults(out: RowBuffer, batch: ReadingBuffer | None) -> InputFaults:
    """Return the faults of the readings in `batch`, and of the rejected or shifted rows in `out`.

    The order of one device's faults and rows does not depend on the batch boundaries.
    """
    size = out.size[0]
    is_rejected, is_shifted = out.is_rejected[:size], out.clock_offset_ms[:size] != 0
    has_lost_readings = batch is not None and batch.outcome.max(initial=0) >= NO_NUMBER
    if not (has_lost_readings or is_rejected.any() or is_shifted.any()):
        return InputFaults.create_empty()
    rejected, channels = np.nonzero(is_rejected[:, None] & ~np.isnan(out.values[:size]))
    shifted = np.flatnonzero(is_shifted & ~is_rejected)
    parts = [
        _stack_row_faults(out, rejected, channels, FaultCause.TIME_OUTLIER),
        _stack_row_faults(out, shifted, -1, FaultCause.SHIFTED_CLOCK),
    ]
    if batch is not None:
        causes = _CAUSE_BY_OUTCOME[batch.outcome]
        lost = np.flatnonzero(causes >= 0)
        # A reading follows the rows that its run closed, and precedes the next row.
        order = 2 * np.searchsorted(out.reading_index[:size], lost, "right")
        columns = batch.slot[lost], batch.channel[lost], causes[lost], batch.time[lost], order
        parts.append(np.stack(columns))
    table = np.concatenate(parts, axis=1)
    slot, channel, cause, time, order = table.take(np.argsort(table[-1], kind="stable"), axis=1)
    closed_counts = np.concatenate([[0], np.cumsum(~is_rejected)])
    return InputFaults(slot, channel, cause, time, closed_counts[(order + 1) // 2])


def _stack_row_faults(
    out: RowBuffer, rows: IntArray, channels: IntArray | int, cause: FaultCause
) -> IntArray:
    """Return [column, fault]: the slot, channel, cause, timestamp and sort key."""
    time = out.time[rows] - out.clock_offset_ms[rows]
    return np.stack(np.broadcast_arrays(out.slot[rows], channels, int(cause), time, 2 * rows + 1))
