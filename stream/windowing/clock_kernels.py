"""Kernels that detect a wrong device clock, and set the offset that compensates for it.

Row times never decrease, so a clock that was set back can be followed only by an offset. Stored
and resent readings have old timestamps too, and an offset would score them at false times. An
offset therefore requires evidence that excludes them: an implausible lag, the exact reversal of a
forward jump, or progress at the rate of the wall clock.
"""

from stream.batches.base import BoolArray, IntArray
from stream.config.base import MINUTE, WEEK
from stream.jit import inner_kernel, kernel
from stream.windowing.aggregation_kernels import reject_open_rows, reject_row
from stream.windowing.alignment_kernels import get_step
from stream.windowing.grid_state import (
    ADVANCED,
    NEVER,
    GridSettings,
    OpenRows,
    RowBuffer,
    Timeline,
)

#: A reading with a greater lag is a time outlier, as from a clock that was never set.
MAX_LATENESS_MS = 52 * WEEK
#: This many consecutive steps with wrong timestamps are outliers. More indicate a wrong clock.
MAX_OUTLIER_STEPS = 3
#: If a device's rows are further ahead of the wall clock than this when its clock is corrected, it
#: is reset, because a new warm-up is shorter than the wait for the time of its last row.
MAX_CLOCK_SKEW_STEPS = 100
#: A clock that is set back by at most this gets no offset: its readings are late until it has
#: reached its previous time, and its rows keep their own timestamps.
_MAX_UNSHIFTED_LAG_STEPS = 30
#: A clock is stalled after this many steps, and this many ticks with readings, without a new step.
_STALL_STEPS = 14


@inner_kernel
def clear_offset_if_corrected(
    settings: GridSettings, timeline: Timeline, slot: int, time: int
) -> None:
    """Remove the clock offset of `slot` if the timestamp `time` fits its rows better without it."""
    distance = get_step(settings, timeline, slot, time) - timeline.newest_step[slot]
    shifted_distance = distance + timeline.clock_offset_steps[slot]
    if distance >= -_MAX_UNSHIFTED_LAG_STEPS and abs(distance) < abs(shifted_distance):
        timeline.clock_offset_steps[slot] = 0


@inner_kernel
def track_late_step(
    settings: GridSettings, timeline: Timeline, slot: int, step: int, continues_message: bool
) -> bool:
    """Add `step` to the late run of `slot`. Return whether that has changed the clock offset."""
    last_step, newest_step = timeline.late_run_last_step[slot], timeline.newest_step[slot]
    is_adjacent = -settings.grace_steps <= step - last_step <= _MAX_UNSHIFTED_LAG_STEPS
    if timeline.late_run_length[slot] == 0 or not is_adjacent:
        timeline.late_run_first_step[slot] = timeline.late_run_last_step[slot] = step
        timeline.late_run_length[slot], timeline.late_run_tick_time[slot] = 1, NEVER
    elif step > last_step:
        timeline.late_run_last_step[slot] = step
        timeline.late_run_length[slot] += 1
        if continues_message:
            # Messages of equal length that arrive out of order also reverse a jump exactly.
            timeline.jump_skipped_steps[slot] = 0
    first_step, target_step = timeline.late_run_first_step[slot], timeline.jump_target_step[slot]
    reverses_jump = (
        first_step < target_step <= newest_step - MAX_OUTLIER_STEPS
        and abs(first_step + timeline.jump_skipped_steps[slot] - newest_step - 1) <= 1
    )
    if reverses_jump or (newest_step - step) * settings.step_ms > MAX_LATENESS_MS:
        return _shift_late_run(timeline, slot)
    return False


@kernel
def check_clocks(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer,
    slots: IntArray, now: int, is_stalled: BoolArray,
) -> None:  # fmt: skip
    """Compare the clocks of `slots`, which sent readings since the last tick, with `now`.

    Append rows with future timestamps to `out` as rejected, and fill in `is_stalled`.
    """
    now_step = now // settings.step_ms
    tolerance_steps = settings.clock_tolerance_ms // settings.step_ms
    for index, slot in enumerate(slots):
        origin_step, newest_step = timeline.jump_origin_step[slot], timeline.newest_step[slot]
        is_settled = origin_step == NEVER and rows.step[slot, settings.pending_row] == NEVER
        if is_settled:
            timeline.clock_lead_steps[slot] = max(newest_step - now_step, 0)
        # A clock that was already ahead is as far ahead after a real gap.
        max_step = now_step + timeline.clock_lead_steps[slot] + tolerance_steps
        if NEVER < origin_step <= max_step < timeline.jump_target_step[slot]:
            undo_jump(settings, timeline, rows, out, slot)
            timeline.clock_offset_steps[slot] -= timeline.jump_target_step[slot] - origin_step - 1
        elif abs(timeline.last_timestamp[slot] - now) <= settings.clock_tolerance_ms:
            if newest_step <= now_step + MAX_CLOCK_SKEW_STEPS:
                timeline.clock_offset_steps[slot] = timeline.jump_skipped_steps[slot] = 0
        elif timeline.late_run_length[slot] and _is_late_run_live(settings, timeline, slot, now):
            _shift_late_run(timeline, slot)
        if timeline.activity_flags[slot] & ADVANCED or timeline.last_advance_time[slot] == NEVER:
            timeline.last_advance_time[slot], timeline.stalled_tick_count[slot] = now, 0
        timeline.stalled_tick_count[slot] += 1
        stalled_ms = now - timeline.last_advance_time[slot]
        is_stalled[index] = timeline.stalled_tick_count[slot] > _STALL_STEPS and stalled_ms >= max(
            _STALL_STEPS * settings.step_ms, MINUTE
        )


@inner_kernel
def undo_jump(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, slot: int
) -> None:
    """Reject the rows after the unconfirmed jump of `slot`, and return to the step before it."""
    reject_open_rows(settings, timeline, rows, out, slot)
    reject_row(settings, timeline, rows, out, slot, settings.pending_row)
    timeline.newest_step[slot] = timeline.closed_step[slot] = timeline.jump_origin_step[slot]
    timeline.jump_origin_step[slot], timeline.jump_skipped_steps[slot] = NEVER, 0


@inner_kernel
def _is_late_run_live(settings: GridSettings, timeline: Timeline, slot: int, now: int) -> bool:
    """Return whether the late run of `slot` has advanced at the rate of the wall clock."""
    step, elapsed_ms = timeline.late_run_last_step[slot], now - timeline.late_run_tick_time[slot]
    if elapsed_ms < max((MAX_OUTLIER_STEPS + 1) * settings.step_ms, MINUTE):
        return False
    advance_ms = (step - timeline.late_run_tick_step[slot]) * settings.step_ms
    timeline.late_run_tick_time[slot], timeline.late_run_tick_step[slot] = now, step
    return bool(abs(advance_ms - elapsed_ms) <= elapsed_ms // 4)


@inner_kernel
def _shift_late_run(timeline: Timeline, slot: int) -> bool:
    """Offset the clock so that the late run follows the newest step, unless it is short or recent.

    Return whether the offset has changed.
    """
    newest_step = timeline.newest_step[slot]
    is_recent = newest_step - timeline.late_run_last_step[slot] <= _MAX_UNSHIFTED_LAG_STEPS
    if is_recent or timeline.late_run_length[slot] <= MAX_OUTLIER_STEPS:
        return False
    timeline.clock_offset_steps[slot] += newest_step + 1 - timeline.late_run_first_step[slot]
    timeline.late_run_length[slot] = timeline.jump_skipped_steps[slot] = 0
    return True
