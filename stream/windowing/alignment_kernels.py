"""Kernels that map a device's timestamps to step numbers, and align its step boundaries."""

import math

from stream.config.base import SECOND
from stream.jit import inner_kernel
from stream.windowing.grid_state import NEVER, GridSettings, OpenRows, Timeline
from stream.windowing.inlining import hot_kernel

#: The weight of one row in the mean phase.
_PHASE_MEAN_RATE = 0.125
#: The minimum resultant length of the mean phase at which step boundaries may move.
_MIN_RESULTANT_LENGTH = 0.6


@inner_kernel
def resolve_fold(
    settings: GridSettings, timeline: Timeline, rows: OpenRows,
    slot: int, time: int, fold: int, channel: int,
) -> int:  # fmt: skip
    """Return `fold` if the ambiguous local `time` denotes its second instant, and otherwise 0."""
    newest_step, row = timeline.newest_step[slot], settings.pending_row
    row = row if rows.step[slot, row] > newest_step else newest_step % settings.open_row_count
    lag = rows.max_time[slot, row] - time
    is_repeated = lag >= 0 and 2 * settings.step_ms >= fold and rows.flags[slot, row, channel] != 0
    return fold if 2 * lag >= fold or is_repeated else 0


@hot_kernel
def get_step(settings: GridSettings, timeline: Timeline, slot: int, time: int) -> int:
    """Return the number of the step whose center is nearest to `time`."""
    step_ms, realignment_step = settings.step_ms, timeline.realignment_step[slot]
    step = (time - timeline.previous_center_offset[slot] + step_ms // 2) // step_ms
    if step < realignment_step:
        return step
    return max((time - timeline.center_offset[slot] + step_ms // 2) // step_ms, realignment_step)


@inner_kernel
def infer_row_time_offset(settings: GridSettings, rows: OpenRows, slot: int) -> int:
    """Return the offset from their steps that all buffered timestamps share, and otherwise 0.

    The offset of a single row counts only if it is a whole number of seconds.
    """
    offset, row_count = 0, 0
    for row in range(rows.step.shape[1]):
        if rows.step[slot, row] != NEVER:
            time = rows.max_time[slot, row]
            row_offset = time - rows.step[slot, row] * settings.step_ms
            if rows.min_time[slot, row] != time or (row_count and row_offset != offset):
                return 0
            offset, row_count = row_offset, row_count + 1
    return offset if row_count > 1 or offset % SECOND == 0 else 0


@hot_kernel
def realign_step_boundaries(
    settings: GridSettings, timeline: Timeline, slot: int, step: int, time: int
) -> None:
    """Update the mean phase with `time`, and center the steps on it if it is near a boundary.

    Otherwise jitter around a boundary would keep putting two readings in one row and none in the
    next. The realignment starts one grace after the first step that cannot be open yet, so it is
    independent of the order of arrival.
    """
    step_ms, angle = settings.step_ms, time % settings.step_ms / settings.step_ms * math.tau
    timeline.phase_mean_cos[slot] += _PHASE_MEAN_RATE * (
        math.cos(angle) - timeline.phase_mean_cos[slot]
    )
    timeline.phase_mean_sin[slot] += _PHASE_MEAN_RATE * (
        math.sin(angle) - timeline.phase_mean_sin[slot]
    )
    cos, sin = timeline.phase_mean_cos[slot], timeline.phase_mean_sin[slot]
    if step < timeline.realignment_step[slot] or cos * cos + sin * sin < _MIN_RESULTANT_LENGTH**2:
        return
    phase_ms = round(math.atan2(sin, cos) / math.tau * step_ms)
    error_ms = (phase_ms - timeline.center_offset[slot] + step_ms // 2) % step_ms - step_ms // 2
    if 4 * abs(error_ms) > step_ms:
        # Two offsets, one step apart, center the readings. Take the one that preserves row times.
        offset = timeline.center_offset[slot] + error_ms
        if 4 * abs(offset - timeline.row_time_offset[slot]) > 3 * step_ms:
            offset -= step_ms if offset > timeline.row_time_offset[slot] else -step_ms
        timeline.previous_center_offset[slot] = timeline.center_offset[slot]
        timeline.center_offset[slot] = offset
        timeline.realignment_decision_step[slot], timeline.realignment_step[slot] = step, -NEVER
