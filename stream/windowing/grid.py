"""Aggregates readings into rows, in each device's own event time.

A row closes when its device's time has passed it by the grace, when it is complete (with
`grid.close_when_complete`), or when a clock tick finds the device idle.
"""

import numpy as np

from stream.batches.base import BoolArray, IntArray
from stream.batches.input_faults import FaultCause, InputFaults
from stream.batches.readings import Readings, Rows
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.config.base import HOUR, SECOND
from stream.state.store import StateStore
from stream.windowing.admission import AdmissionPolicy
from stream.windowing.channel_transforms import ChannelTransforms, SensorFaultFilter
from stream.windowing.clock_kernels import MAX_CLOCK_SKEW_STEPS, MAX_OUTLIER_STEPS, check_clocks
from stream.windowing.fault_collector import collect_faults
from stream.windowing.grid_kernels import assign_readings, close_rows
from stream.windowing.grid_state import (
    ALIVE,
    CLOSED_EARLY,
    NEVER,
    RECEIVED,
    GridSettings,
    ReadingBuffer,
    RowBuffer,
    declare_open_rows,
    declare_timeline,
)
from stream.windowing.outcome_counter import OutcomeCounter
from stream.windowing.step_advisor import StepAdvisor

#: Bounds on the idle time after which a clock tick closes a device's rows. The timeout starts at
#: the minimum, and grows each time a row turns out to have closed too early.
_MIN_CLOSE_TIMEOUT_MS, _MAX_CLOSE_TIMEOUT_MS = 3 * SECOND, HOUR
#: The idle time after which a timestamp jump is accepted even if the wall clock does not match it.
_TIME_JUMP_ACCEPT_TIMEOUT_MS = 20 * SECOND
_MIN_EXPIRY_STEPS = 10


def _sort_within_messages(readings: Readings) -> Readings:
    """Return `readings` with those of each message in order of time.

    A message with an ambiguous local time keeps its order, which is what disambiguates it.
    """
    time, source_index = readings.time, readings.source_index
    is_same_message = source_index[1:] == source_index[:-1]
    if not (is_same_message & (time[1:] < time[:-1])).any():
        return readings
    message = np.concatenate([[0], np.cumsum(~is_same_message)])
    if readings.fold is not None:
        time = np.where(np.isin(message, message[readings.fold != 0]), 0, time)
    return readings[np.lexsort((time, message))]


class EventTimeGrid:
    """The first stage of the pipeline. Methods add counts, faults and evictions to `results`."""

    def __init__(self, config: Config, store: StateStore) -> None:
        self._store = store
        self._settings = settings = GridSettings.from_config(config)
        self._expiry_ms = max(config.devices.expiry, _MIN_EXPIRY_STEPS * settings.step_ms)
        #: The time from a step's center to the end of its grace.
        self._close_delay_ms = settings.grace_steps * settings.step_ms + settings.step_ms // 2
        self._timeline = declare_timeline(store, settings)
        self._open_rows = declare_open_rows(store, settings)
        self._admission = AdmissionPolicy(store, self._timeline, self._open_rows, settings)
        self._fault_filter = SensorFaultFilter(config)
        self._transforms = ChannelTransforms(config, store)
        self._step_advisor = StepAdvisor(store, settings.step_ms)
        self._outcome_counter = OutcomeCounter(settings, store)

    def add_readings(self, readings: Readings, results: PipelineResults) -> Rows:
        """Add `readings` in order of arrival, and return the rows that they close."""
        readings = _sort_within_messages(readings.merge_duplicate_devices())
        device_slots = self._admission.assign_slots(readings, results)
        admitted_slots = device_slots[device_slots >= 0]
        self._store.mark_modified(admitted_slots)
        batch = self._buffer_readings(readings, device_slots[readings.device_index])
        run_count = 1 + np.count_nonzero(np.diff(batch.slot) | np.diff(batch.time) | batch.fold[1:])
        out = self._allocate_output(admitted_slots, int(run_count))
        assign_readings(self._settings, self._timeline.arrays, self._open_rows.arrays, out, batch)
        self._outcome_counter.count_readings(readings, batch.outcome, results.input_statistics)
        return self._finalize_rows(out, batch, results)

    def close_idle_rows(self, now: int, slots: IntArray, results: PipelineResults) -> Rows:
        """Close and return the timed-out rows of `slots`. All input before `now` has been read."""
        timeline, step_ms = self._timeline.arrays, self._settings.step_ms
        clock_faults = self._check_clocks(now, slots, results)
        self._record_activity(now, slots)
        idle_ms = np.maximum(now - timeline.last_activity_time[slots], 0)
        timeout_ms = np.maximum(timeline.close_timeout_ms[slots], _MIN_CLOSE_TIMEOUT_MS)
        is_timed_out = self._has_unclosed_rows(slots) & (idle_ms >= timeout_ms)
        slots, idle_ms = slots[is_timed_out], idle_ms[is_timed_out]

        pending_step, newest_step = self._get_pending_steps(slots), timeline.newest_step[slots]
        pending_age_ms = now - pending_step * step_ms
        matches_clock = pending_age_ms <= self._close_delay_ms + idle_ms
        is_confirmed = matches_clock | (idle_ms >= _TIME_JUMP_ACCEPT_TIMEOUT_MS)
        accept = (pending_step > newest_step) & (pending_age_ms >= -step_ms) & is_confirmed
        reject = (pending_step != NEVER) & (
            (pending_step < newest_step) | (idle_ms >= self._expiry_ms)
        )
        # If a device's clock is ahead of the wall clock, it has still advanced by the idle time.
        device_now = np.maximum(
            now - timeline.center_offset[slots], newest_step * step_ms + idle_ms
        )
        last_step = (device_now - self._close_delay_ms) // step_ms
        due = accept | reject | (np.minimum(last_step, newest_step) > timeline.closed_step[slots])
        rows = self._close_rows(slots[due], accept[due], reject[due], last_step[due], results)
        results.input_faults = InputFaults.concatenate([clock_faults, results.input_faults])
        return rows

    def flush_rows(self, results: PipelineResults, slots: IntArray | None = None) -> Rows:
        """Close and return all open rows of `slots`, or of all devices.

        No later reading can contradict a pending forward jump, so it is accepted as a gap.
        """
        slots = self._store.get_occupied_slots() if slots is None else slots
        slots = slots[self._has_unclosed_rows(slots)]
        pending_step = self._get_pending_steps(slots)
        accept, reject = (
            pending_step > self._timeline.arrays.newest_step[slots],
            pending_step != NEVER,
        )
        return self._close_rows(slots, accept, reject, np.full(len(slots), -NEVER), results)

    def get_idle_duration_ms(self, now: int, slots: IntArray) -> IntArray:
        """Return the time since the first clock tick after each device's last reading."""
        timeline = self._timeline.arrays
        last_times = timeline.last_alive_time[slots]
        is_active = (timeline.activity_flags[slots] & ALIVE != 0) | (last_times == NEVER)
        return np.where(is_active, 0, np.maximum(now - last_times, 0))

    def find_expired_slots(self, now: int, slots: IntArray) -> IntArray:
        """Return the `slots` to evict: idle past the expiry, or with a corrected clock skew."""
        timeline, idle_ms = self._timeline.arrays, self.get_idle_duration_ms(now, slots)
        max_step = now // self._settings.step_ms + MAX_CLOCK_SKEW_STEPS
        is_ahead = timeline.newest_step[slots] > max_step
        is_correct = abs(timeline.last_timestamp[slots] - now) <= self._settings.clock_tolerance_ms
        is_set_back = (timeline.late_run_length[slots] > MAX_OUTLIER_STEPS) | (
            timeline.clock_offset_steps[slots] > 0
        )
        return slots[(is_ahead & is_correct & is_set_back) | (idle_ms >= self._expiry_ms)]

    def _check_clocks(self, now: int, slots: IntArray, results: PipelineResults) -> InputFaults:
        """Compare the clocks of the active `slots` with `now`, and return the resulting faults."""
        timeline = self._timeline.arrays
        slots = slots[timeline.activity_flags[slots] & ALIVE != 0]
        self._store.mark_modified(slots)
        out = self._allocate_output(slots[timeline.jump_origin_step[slots] != NEVER], 0)
        is_stalled = np.empty(len(slots), bool)
        check_clocks(self._settings, timeline, self._open_rows.arrays, out, slots, now, is_stalled)
        self._outcome_counter.count_rows(out, None, results.input_statistics)
        stalled = slots[is_stalled]
        stalls = InputFaults(
            slot=stalled,
            channel=np.full_like(stalled, -1),
            cause=np.full_like(stalled, FaultCause.STALLED_CLOCK),
            time=timeline.last_timestamp[stalled],
            preceding_row_count=np.zeros_like(stalled),
        )
        return InputFaults.concatenate([collect_faults(out, None), stalls])

    def _get_pending_steps(self, slots: IntArray) -> IntArray:
        return self._open_rows.arrays.step[slots, self._settings.pending_row]

    def _has_unclosed_rows(self, slots: IntArray) -> BoolArray:
        timeline = self._timeline.arrays
        has_open_rows = timeline.newest_step[slots] > timeline.closed_step[slots]
        return has_open_rows | (self._get_pending_steps(slots) != NEVER)

    def _buffer_readings(self, readings: Readings, slots: IntArray) -> ReadingBuffer:
        fold = np.zeros_like(slots) if readings.fold is None else readings.fold
        # One memory layout for all callers, so that the kernel is compiled once.
        time, fold, source_index, channel = (
            np.require(column, np.int64, ("C", "W"))
            for column in (readings.time, fold, readings.source_index, readings.channel)
        )
        value = np.require(readings.value, np.float64, ("C", "W"))
        return ReadingBuffer(
            slots, time, fold, source_index, channel, value,
            is_fault=self._fault_filter.find_faults(channel, value),
            step=np.empty_like(slots), outcome=np.empty(len(slots), np.uint8),
        )  # fmt: skip

    def _record_activity(self, now: int, slots: IntArray) -> None:
        """Update the activity times and close timeouts from the activity flags, and clear those."""
        timeline = self._timeline.arrays
        flags, activity_times = timeline.activity_flags, timeline.last_activity_time
        slots = slots[(flags[slots] != 0) | (activity_times[slots] == NEVER)]
        self._store.mark_modified(slots)
        is_new = activity_times[slots] == NEVER
        closed_early = slots[(flags[slots] & CLOSED_EARLY != 0) & ~is_new]
        timeout_ms = np.minimum(2 * (now - activity_times[closed_early]), _MAX_CLOSE_TIMEOUT_MS)
        timeline.close_timeout_ms[closed_early] = np.maximum(
            timeline.close_timeout_ms[closed_early], timeout_ms
        )
        activity_times[slots[(flags[slots] & RECEIVED != 0) | is_new]] = now
        timeline.last_alive_time[slots[(flags[slots] & ALIVE != 0) | is_new]] = now
        flags[slots] = 0

    def _close_rows(
        self, slots: IntArray, accept_pending: BoolArray, reject_pending: BoolArray,
        last_steps: IntArray, results: PipelineResults,
    ) -> Rows:  # fmt: skip
        self._store.mark_modified(slots)
        out = self._allocate_output(slots, 0)
        close_rows(
            self._settings, self._timeline.arrays, self._open_rows.arrays, out,
            slots, accept_pending, reject_pending, last_steps,
        )  # fmt: skip
        return self._finalize_rows(out, None, results)

    def _allocate_output(self, slots: IntArray, new_row_count: int) -> RowBuffer:
        """Return a buffer for the open and pending rows of `slots`, and `new_row_count` more."""
        timeline, settings = self._timeline.arrays, self._settings
        open_steps = timeline.newest_step[slots] - timeline.closed_step[slots]
        row_count = int((np.minimum(open_steps, settings.open_row_count) + 1).sum())
        return RowBuffer.with_capacity(row_count + new_row_count + 1, len(settings.aggregation))

    def _finalize_rows(
        self, out: RowBuffer, batch: ReadingBuffer | None, results: PipelineResults
    ) -> Rows:
        """Count the rows in `out`, and return the closed ones after the channel transforms."""
        self._outcome_counter.count_rows(out, batch, results.input_statistics)
        results.input_faults = collect_faults(out, batch)
        closed = np.flatnonzero(~out.is_rejected[: out.size[0]])
        slots = out.slot[closed]
        rows = Rows(
            slots,
            self._store.device_names[slots],
            out.time[closed],
            out.values[closed],
            out.faulty[closed],
        )
        self._transforms.transform_rows(rows, out.value_times[closed])
        self._step_advisor.check_intervals(rows)
        return rows
