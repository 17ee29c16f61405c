"""Warns about devices that report much less often than the step, and suggests a step."""

import logging
from typing import NamedTuple

import numpy as np

from stream.batches.base import IntArray
from stream.batches.readings import Rows
from stream.config.base import format_duration
from stream.jit import kernel
from stream.state.store import StateField, StateStore
from stream.windowing.grid_state import NEVER

_logger = logging.getLogger(__name__)

#: This many consecutive gaps of similar length indicate a reporting interval, not an outage.
_MIN_CONSECUTIVE_GAPS = 8
_MAX_WARNING_COUNT = 10


class _GapState(NamedTuple):
    last_row_time: IntArray
    #: The number of consecutive rows that followed a gap, and the sum of those gaps.
    gap_count: IntArray
    total_gap_ms: IntArray


class StepAdvisor:
    """Logs one warning for each distinct suggested step, up to `_MAX_WARNING_COUNT`."""

    def __init__(self, store: StateStore, step_ms: int) -> None:
        self._step_ms = step_ms
        self._state = store.declare_group(
            "step_advisor",
            _GapState,
            f"step {step_ms}",
            last_row_time=StateField((), np.int64, NEVER),
            gap_count=StateField((), np.int64),
            total_gap_ms=StateField((), np.int64),
        )
        self._logged_steps: set[int] = set()

    def check_intervals(self, rows: Rows) -> None:
        suggested_steps = np.zeros(len(rows), np.int64)
        _measure_gaps(self._state.arrays, self._step_ms, rows.slot, rows.time, suggested_steps)
        for row in np.flatnonzero(suggested_steps).tolist():
            step_ms = int(suggested_steps[row])
            if step_ms not in self._logged_steps and len(self._logged_steps) < _MAX_WARNING_COUNT:
                self._logged_steps.add(step_ms)
                _logger.warning(
                    "Device %r reports about every %s but the step is %s, so its windows are "
                    "mostly gaps and its warm-up may never end. `step: %s` matches it.",
                    rows.device[row], format_duration(step_ms), format_duration(self._step_ms),
                    format_duration(step_ms),
                )  # fmt: skip


@kernel
def _measure_gaps(
    state: _GapState, step_ms: int, slots: IntArray, times: IntArray, suggested_steps: IntArray
) -> None:
    """Write the mean gap, in whole steps, at each row that completes `_MIN_CONSECUTIVE_GAPS`."""
    for row, slot in enumerate(slots):
        gap, gap_count = times[row] - state.last_row_time[slot], state.gap_count[slot]
        mean_gap = state.total_gap_ms[slot] // gap_count if gap_count else gap
        is_gap = gap > step_ms and state.last_row_time[slot] != NEVER
        if is_gap and mean_gap // 2 < gap < 2 * mean_gap:
            state.gap_count[slot] += 1
            state.total_gap_ms[slot] += gap
        else:
            state.gap_count[slot] = state.total_gap_ms[slot] = 0
        state.last_row_time[slot] = times[row]
        if state.gap_count[slot] == _MIN_CONSECUTIVE_GAPS:
            suggested_steps[row] = step_ms * round(
                state.total_gap_ms[slot] / _MIN_CONSECUTIVE_GAPS / step_ms
            )
