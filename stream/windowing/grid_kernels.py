"""Kernels that assign readings to open rows and close the rows, in each device's event time.

A reading so far ahead that it would make the next in-order reading late goes to the pending row.
The device's next step decides: if it continues from the pending time, the jump was a gap, and if
it continues from the previous time, the timestamp was an outlier. An accepted jump can still be
undone until the first row after it closes.
"""

import math

import numpy as np

from stream.batches.base import BoolArray, IntArray
from stream.jit import inner_kernel, kernel
from stream.windowing.aggregation_kernels import (
    accumulate_reading,
    compute_fingerprint,
    copy_readings,
    emit_row,
    is_duplicate,
    reject_open_rows,
    reject_row,
    reset_row,
)
from stream.windowing.alignment_kernels import (
    get_step,
    infer_row_time_offset,
    realign_step_boundaries,
    resolve_fold,
)
from stream.windowing.clock_kernels import (
    MAX_LATENESS_MS,
    MAX_OUTLIER_STEPS,
    clear_offset_if_corrected,
    track_late_step,
    undo_jump,
)
from stream.windowing.grid_state import (
    ADVANCED,
    ALIVE,
    ASSIGNED,
    CLOSED_EARLY,
    DUPLICATE,
    HELD,
    LATE,
    NEVER,
    NO_NUMBER,
    NO_SLOT,
    PENDING,
    RECEIVED,
    TIME_OUTLIER,
    GridSettings,
    OpenRows,
    ReadingBuffer,
    RowBuffer,
    Timeline,
)
from stream.windowing.inlining import hot_kernel

#: A row is complete without a channel that has been missing from this many consecutive rows.
_MAX_MISSED_ROWS = 16


@kernel
def assign_readings(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, batch: ReadingBuffer
) -> None:
    """Add `batch` to the open rows, fill in its steps and outcomes, and append to `out`.

    Consecutive readings with the same slot, time and message are processed as one run.
    """
    slots, times, channels, sources = batch.slot, batch.time, batch.channel, batch.source_index
    end = 0
    while end < len(slots):
        start, slot, time = end, slots[end], times[end]
        while end < len(slots) and slots[end] == slot and times[end] == time:
            if sources[end] != sources[start]:
                break
            end += 1
        if slot < 0:
            batch.outcome[start:end] = NO_SLOT
            continue
        timeline.last_timestamp[slot], first_out_row = time, out.size[0]
        if timeline.clock_offset_steps[slot]:
            clear_offset_if_corrected(settings, timeline, slot, time)
            time += timeline.clock_offset_steps[slot] * settings.step_ms
        if batch.fold[start]:
            time += resolve_fold(
                settings, timeline, rows, slot, time, batch.fold[start], channels[start]
            )
        step = get_step(settings, timeline, slot, time)
        row, contradicts_first_row = step % settings.open_row_count, False
        is_held = settings.is_held[channels[start]]
        if rows.step[slot, settings.pending_row] != NEVER or _is_unconfirmed(timeline, slot):
            contradicts_first_row = _resolve_pending(
                settings, timeline, rows, out, slot, step, is_held
            )
            # Accepting the pending row closes rows, which may have moved the step boundaries.
            step, row = get_step(settings, timeline, slot, time), -1
        if row < 0 or rows.step[slot, row] != step or step <= timeline.closed_step[slot]:
            row = _select_row(settings, timeline, rows, out, slot, step, contradicts_first_row)
        if row < 0 and not is_held:
            continues_message = (start > 0) & (sources[start - 1] == sources[start])
            if track_late_step(settings, timeline, slot, step, continues_message):
                time = times[start] + timeline.clock_offset_steps[slot] * settings.step_ms
                step = get_step(settings, timeline, slot, time)
                row = _select_row(settings, timeline, rows, out, slot, step, contradicts_first_row)
        is_unconfirmed = row == settings.pending_row or _is_unconfirmed(timeline, slot)
        flags = 0
        for index in range(start, end):
            channel, value, is_fault = channels[index], batch.value[index], batch.is_fault[index]
            if row < 0:
                outcome = _handle_late_reading(
                    settings, timeline, rows, slot, step, time, channel, value, is_fault
                )
            else:
                outcome = accumulate_reading(
                    settings, rows, slot, row, time, channel, value, is_fault
                )
                flags |= RECEIVED | ALIVE if outcome != NO_NUMBER else 0
            flags |= ALIVE if outcome != DUPLICATE else 0
            batch.step[index] = step
            batch.outcome[index] = PENDING if is_unconfirmed and outcome == ASSIGNED else outcome
        timeline.activity_flags[slot] |= flags
        while settings.close_when_complete and _is_next_complete(settings, timeline, rows, slot):
            _close_through(settings, timeline, rows, out, slot, timeline.closed_step[slot] + 1)
        for index in range(first_out_row, out.size[0]):
            out.reading_index[index] = start


@kernel
def close_rows(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer,
    slots: IntArray, accept_pending: BoolArray, reject_pending: BoolArray, last_steps: IntArray,
) -> None:  # fmt: skip
    """For each of `slots`, accept or reject its pending row, then close through its last step."""
    for index, slot in enumerate(slots):
        if accept_pending[index]:
            _accept_pending(settings, timeline, rows, out, slot)
        elif reject_pending[index]:
            reject_row(settings, timeline, rows, out, slot, settings.pending_row)
        last_step = min(last_steps[index], timeline.newest_step[slot])
        _close_through(settings, timeline, rows, out, slot, last_step)


@hot_kernel
def _is_starting(timeline: Timeline, slot: int) -> bool:
    """Return whether `slot` has only a few open rows, whose timestamps nothing confirms."""
    has_few_rows = 0 < timeline.opened_row_count[slot] <= MAX_OUTLIER_STEPS
    return bool(has_few_rows and timeline.closed_row_count[slot] == 0)


@hot_kernel
def _is_unconfirmed(timeline: Timeline, slot: int) -> bool:
    """Return whether the open rows of `slot` may still be rejected as time outliers."""
    return bool(timeline.jump_origin_step[slot] != NEVER or _is_starting(timeline, slot))


@inner_kernel
def _resolve_pending(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer,
    slot: int, step: int, is_held: bool,
) -> bool:  # fmt: skip
    """Accept or reject the pending and unconfirmed rows of `slot`, given a reading at `step`.

    Return True if `step` is too old for the device's first rows, whose timestamps may therefore be
    outliers. Nothing confirms the first timestamps, so two much older ones replace them.
    """
    pending_step, newest_step = rows.step[slot, settings.pending_row], timeline.newest_step[slot]
    if step == pending_step:
        return False
    is_too_old = step <= timeline.closed_step[slot] and not is_held
    origin_step = timeline.jump_origin_step[slot]
    if is_too_old and NEVER < origin_step < step:
        if step - origin_step < newest_step - step:
            undo_jump(settings, timeline, rows, out, slot)
            return False
        # A reading from just before the target of the jump shows that it was a real gap.
        timeline.jump_origin_step[slot] = NEVER
    contradicts_first_row = (
        _is_starting(timeline, slot) and pending_step < newest_step and is_too_old
    )
    continues_pending = pending_step != NEVER and step >= pending_step - settings.grace_steps
    if contradicts_first_row and continues_pending and step - pending_step < newest_step - step:
        reject_open_rows(settings, timeline, rows, out, slot)
        timeline.newest_step[slot] = timeline.closed_step[slot] = NEVER
        timeline.opened_row_count[slot], contradicts_first_row = 0, False
    if continues_pending and pending_step > timeline.newest_step[slot]:
        _accept_pending(settings, timeline, rows, out, slot)
    elif pending_step != NEVER and (step > newest_step or contradicts_first_row):
        reject_row(settings, timeline, rows, out, slot, settings.pending_row)
    return contradicts_first_row


@hot_kernel
def _select_row(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer,
    slot: int, step: int, contradicts_first_row: bool,
) -> int:  # fmt: skip
    """Return the row for the readings of `step`, opening it if necessary, or -1 if it is closed."""
    if step == rows.step[slot, settings.pending_row]:
        return settings.pending_row
    is_jump = step > timeline.newest_step[slot] + settings.open_row_count
    if contradicts_first_row or (timeline.opened_row_count[slot] and is_jump):
        reject_row(settings, timeline, rows, out, slot, settings.pending_row)
        reset_row(rows, slot, settings.pending_row, step)
        return settings.pending_row
    if step <= timeline.closed_step[slot]:
        return -1
    if rows.step[slot, step % settings.open_row_count] != step:
        _open_row(settings, timeline, rows, out, slot, step)
    return step % settings.open_row_count


@hot_kernel
def _open_row(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, slot: int, step: int
) -> None:
    """Close the rows whose grace ends at `step`, and open an empty row for it."""
    _close_through(settings, timeline, rows, out, slot, step - settings.open_row_count)
    timeline.newest_step[slot] = max(timeline.newest_step[slot], step)
    timeline.opened_row_count[slot] += 1
    timeline.late_run_length[slot] = 0
    timeline.activity_flags[slot] |= ADVANCED
    reset_row(rows, slot, step % settings.open_row_count, step)
    if step > timeline.realignment_decision_step[slot] + settings.grace_steps:
        timeline.realignment_step[slot] = min(
            timeline.realignment_step[slot], step + settings.open_row_count
        )


@inner_kernel
def _accept_pending(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, slot: int
) -> None:
    """Move the pending row of `slot` to the open rows."""
    step, origin_step = rows.step[slot, settings.pending_row], timeline.newest_step[slot]
    _open_row(settings, timeline, rows, out, slot, step)
    is_jump = origin_step != NEVER and origin_step <= timeline.closed_step[slot]
    timeline.jump_origin_step[slot] = origin_step if is_jump else NEVER
    timeline.jump_target_step[slot] = step
    timeline.jump_skipped_steps[slot] = step - origin_step - 1 if is_jump else 0
    copy_readings(rows, slot, settings.pending_row, step % settings.open_row_count)
    rows.step[slot, settings.pending_row] = NEVER


@inner_kernel
def _handle_late_reading(
    settings: GridSettings, timeline: Timeline, rows: OpenRows,
    slot: int, step: int, time: int, channel: int, value: float, is_fault: bool,
) -> int:  # fmt: skip
    """Record a reading whose row is closed, and return its outcome."""
    if not math.isfinite(value):
        return NO_NUMBER
    row, lag_steps = step % settings.open_row_count, timeline.newest_step[slot] - step
    fingerprint = compute_fingerprint(time, value)
    if rows.step[slot, row] == step and is_duplicate(rows, slot, row, channel, fingerprint):
        return DUPLICATE
    # A late set point is still in effect, and may not be sent again for months.
    if settings.is_held[channel] and not is_fault and time > rows.held_change_time[slot, channel]:
        rows.late_held_value[slot, channel], rows.held_change_time[slot, channel] = value, time
        return HELD
    if lag_steps <= settings.grace_steps:
        timeline.activity_flags[slot] |= CLOSED_EARLY
    return TIME_OUTLIER if lag_steps * settings.step_ms > MAX_LATENESS_MS else LATE


@hot_kernel
def _is_next_complete(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, slot: int
) -> bool:
    """Return whether the row after the last closed one has all required channels (>= 1)."""
    step = timeline.closed_step[slot] + 1
    row = step % settings.open_row_count
    has_all, has_any = rows.step[slot, row] == step, False
    for channel in range(len(settings.aggregation)):
        is_active = timeline.missed_row_count[slot, channel] < _MAX_MISSED_ROWS
        is_required = is_active and not settings.is_held[channel]
        has_all &= rows.flags[slot, row, channel] != 0 or not is_required
        has_any |= rows.flags[slot, row, channel] != 0 and is_required
    return has_all and has_any and not _is_unconfirmed(timeline, slot)


@inner_kernel
def _close_through(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer,
    slot: int, last_step: int,
) -> None:  # fmt: skip
    """Close the steps of `slot` up to and including `last_step`, and append their rows to `out`."""
    newest_step = timeline.newest_step[slot]
    first_step = max(timeline.closed_step[slot] + 1, newest_step - settings.grace_steps)
    for step in range(first_step, min(last_step, newest_step) + 1):
        row = step % settings.open_row_count
        if rows.step[slot, row] != step:
            continue
        timeline.jump_origin_step[slot] = NEVER
        if not emit_row(settings, timeline, rows, out, slot, row):
            continue
        index, is_first_row = out.size[0] - 1, timeline.closed_row_count[slot] == 0
        if is_first_row:
            timeline.row_time_offset[slot] = infer_row_time_offset(settings, rows, slot)
        out.time[index] = step * settings.step_ms + timeline.row_time_offset[slot]
        for channel in range(len(settings.aggregation)):
            missed = _MAX_MISSED_ROWS if is_first_row else timeline.missed_row_count[slot, channel]
            timeline.missed_row_count[slot, channel] = (
                0 if rows.flags[slot, row, channel] else min(missed + 1, _MAX_MISSED_ROWS)
            )
            if settings.is_held[channel] and rows.reading_count[slot, row, channel]:
                rows.held_change_time[slot, channel] = out.value_times[index, channel]
            elif settings.is_held[channel] and not out.faulty[index, channel]:
                out.values[index, channel] = rows.late_held_value[slot, channel]
                out.value_times[index, channel] = out.time[index]
            rows.late_held_value[slot, channel] = np.nan
        timeline.closed_row_count[slot] += 1
        if 4 * (rows.max_time[slot, row] - rows.min_time[slot, row]) <= settings.step_ms:
            realign_step_boundaries(settings, timeline, slot, step, rows.max_time[slot, row])
    timeline.closed_step[slot] = max(timeline.closed_step[slot], last_step)
