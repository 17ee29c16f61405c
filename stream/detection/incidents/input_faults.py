"""Incidents of devices and channels whose readings arrive, but are not scored as they were sent.

Faults raise a level and closed rows lower it. An incident opens when its level reaches
`_OPEN_LEVEL`, and resolves when it has returned to 0.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stream.batches.alerts import Alert, Cause, compute_incident_id
from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.input_faults import FaultCause, InputFaults
from stream.batches.readings import Rows
from stream.batches.scores import ScoreStatus
from stream.config import Config
from stream.config.base import SECOND, format_duration
from stream.jit import Record, RecordArray, inner_kernel, kernel
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

_NO_TIME = -(2**62)
#: The level rises by `_FAULT_WEIGHT` for each step with a fault, and falls by 1 for each row. So 14
#: consecutive faulty steps open an incident, and a device with both kinds of fault has one by 28.
_FAULT_WEIGHT, _OPEN_LEVEL = 2, 28
_OPENED, _UPDATED, _RESOLVED = range(3)
_MUTED, _OFF = int(ScoreStatus.MUTED), int(ScoreStatus.OFF)
#: The channel index of a `time_fault` incident, which belongs to the whole device.
_WHOLE_DEVICE = -1

_TIME_FAULT_SUMMARIES = {
    FaultCause.STALLED_CLOCK: (
        "Its clock has stopped: readings arrive, but their timestamps do not advance, so they are "
        "not scored."
    ),
    FaultCause.LATE: (
        "Its readings are late and not scored: their timestamps are {distance} its last row. Its "
        "clock was set back, or it sends stored readings after live ones."
    ),
    FaultCause.TIME_OUTLIER: (
        "Its clock is wrong: readings with timestamps {distance} its last row are not scored."
    ),
    FaultCause.SHIFTED_CLOCK: (
        "Its clock has jumped: its timestamps are {distance} the times at which its rows are "
        "scored."
    ),
}


class _InputFaultState(NamedTuple):
    #: The time and `ScoreStatus` of the last row. Commands and clock ticks also update the status.
    last_row_time: IntArray
    status: NDArray[np.int8]
    #: The `time_fault` incident: its level, its `FaultCause` (0 if it is not open), its start time
    #: (kept afterwards, so that the next id differs), and the last row's time minus the timestamp.
    level: NDArray[np.int8]
    cause: NDArray[np.int8]
    start_time: IntArray
    lag_ms: IntArray
    #: [slot, channel, 2]: for readings without a number and for time faults, the level and the
    #: timestamp of the last reading that raised it.
    channel_level: NDArray[np.int8]
    last_fault_time: IntArray
    #: [slot, channel]: the start time of the open `sensor_fault` incident.
    masked_since: IntArray


class _Event(Record):
    """A state change of an incident."""

    event: int
    slot: int
    channel: int
    cause: int
    time: int
    start_time: int
    lag_ms: int


@kernel
def _update_levels(
    state: _InputFaultState, step_ms: int, is_held: BoolArray, can_open: bool,
    slots: IntArray, times: IntArray, values: FloatArray, statuses: NDArray[np.int8],
    faults: tuple[IntArray, IntArray, IntArray, IntArray, IntArray], events: RecordArray,
) -> int:  # fmt: skip
    """Apply rows and `faults` in order of occurrence. Fill in `events`, and return their number."""
    fault_slots, channels, causes, fault_times, preceding_row_counts = faults
    count = index = 0
    for row in range(len(slots) + 1):
        while index < len(fault_slots) and preceding_row_counts[index] <= row:
            slot, channel, cause = fault_slots[index], channels[index], causes[index]
            time, index = fault_times[index], index + 1
            # A held channel is null whenever it has not changed.
            if cause == FaultCause.NOT_A_NUMBER and (
                is_held[channel] or state.status[slot] == _OFF
            ):
                continue
            is_due = _raise_level(state, step_ms, slot, channel, cause, time)
            if is_due and can_open and state.status[slot] != _MUTED:
                count = _open_incident(state, slot, channel, cause, time, events, count)
        if row < len(slots):
            state.last_row_time[slots[row]], state.status[slots[row]] = times[row], statuses[row]
            count = _lower_levels(state, slots[row], values[row], events, count)
    return count


@inner_kernel
def _raise_level(
    state: _InputFaultState, step_ms: int, slot: int, channel: int, cause: int, time: int
) -> bool:
    """Count one fault, and return whether it takes a level to `_OPEN_LEVEL`."""
    if cause == FaultCause.SHIFTED_CLOCK:
        # The row itself has lowered the level by 1.
        state.level[slot] = min(state.level[slot] + _FAULT_WEIGHT + 1, _OPEN_LEVEL)
        return bool(state.level[slot] == _OPEN_LEVEL)
    if cause != FaultCause.STALLED_CLOCK:
        cell = (slot, channel, int(cause != FaultCause.NOT_A_NUMBER))
        # Readings of one step count once, unless they repeat a timestamp as a stopped clock does.
        if 0 < 2 * abs(time - state.last_fault_time[cell]) < step_ms:
            return False
        state.last_fault_time[cell] = time
        state.channel_level[cell] = min(state.channel_level[cell] + _FAULT_WEIGHT, _OPEN_LEVEL)
        if state.channel_level[cell] < _OPEN_LEVEL:
            return False
    if cause != FaultCause.NOT_A_NUMBER:
        state.level[slot] = _OPEN_LEVEL
    return True


@inner_kernel
def _open_incident(
    state: _InputFaultState, slot: int, channel: int, cause: int, timestamp: int,
    events: RecordArray, count: int,
) -> int:  # fmt: skip
    """Open the incident of a fault, or update it to a more specific cause. Return the new count."""
    row_time = state.last_row_time[slot]
    if cause == FaultCause.NOT_A_NUMBER:
        if state.masked_since[slot, channel] != _NO_TIME:
            return count
        time = state.masked_since[slot, channel] = max(timestamp, row_time)
        return _append_event(state, _OPENED, slot, channel, time, events, count)
    if cause <= state.cause[slot]:
        return count
    event, time = _UPDATED, timestamp if row_time == _NO_TIME else row_time
    if state.cause[slot] == 0:
        event, state.start_time[slot] = _OPENED, max(time, state.start_time[slot] + 1)
    state.cause[slot], state.lag_ms[slot] = cause, time - timestamp
    return _append_event(state, event, slot, _WHOLE_DEVICE, time, events, count)


@inner_kernel
def _lower_levels(
    state: _InputFaultState, slot: int, values: FloatArray, events: RecordArray, count: int
) -> int:
    """Count one closed row, and resolve the incidents that reach 0. Return the new count."""
    levels, time = state.channel_level, state.last_row_time[slot]
    for channel in range(len(values)):
        if not (levels[slot, channel, 0] | levels[slot, channel, 1]) or np.isnan(values[channel]):
            continue
        is_open = state.masked_since[slot, channel] != _NO_TIME
        # Only consecutive nulls open an incident: a slow channel may be null between its values.
        levels[slot, channel, 0] = levels[slot, channel, 0] - 1 if is_open else 0
        levels[slot, channel, 1] = max(levels[slot, channel, 1] - 1, 0)
        if is_open and levels[slot, channel, 0] == 0:
            count = _append_event(state, _RESOLVED, slot, channel, time, events, count)
            state.masked_since[slot, channel] = _NO_TIME
    if state.level[slot]:
        state.level[slot] -= 1
        if state.level[slot] == 0 and state.cause[slot]:
            count = _append_event(state, _RESOLVED, slot, _WHOLE_DEVICE, time, events, count)
            state.cause[slot] = 0
    return count


@inner_kernel
def _append_event(
    state: _InputFaultState, event: int, slot: int, channel: int, time: int,
    events: RecordArray, count: int,
) -> int:  # fmt: skip
    entry = events[count]
    entry.start_time = state.start_time[slot] if channel < 0 else state.masked_since[slot, channel]
    entry.event, entry.slot, entry.channel = event, slot, channel
    entry.cause, entry.lag_ms = state.cause[slot], state.lag_ms[slot]
    entry.time = max(time, entry.start_time)
    return count + 1


def _describe_lag(lag_ms: int) -> str:
    duration = format_duration(max(round(abs(lag_ms) / SECOND), 1) * SECOND)
    return f"{duration} {'behind' if lag_ms >= 0 else 'ahead of'}"


class InputFaultAlerter:
    """The `IncidentSource` of `time_fault`, and of `sensor_fault` for readings without a number."""

    def __init__(self, config: Config, store: StateStore) -> None:
        self._store, self._step_ms = store, int(config.step_ms)
        self._is_held = np.array([channel.hold for channel in config.channels.values()])
        time_field, byte_field = StateField((), np.int64, _NO_TIME), StateField((), np.int8)
        self._group = store.declare_group(
            "input_faults",
            _InputFaultState,
            last_row_time=time_field,
            status=StateField((), np.int8, -1),
            level=byte_field,
            cause=byte_field,
            start_time=time_field,
            lag_ms=StateField((), np.int64),
            channel_level=StateField((CHANNEL_AXIS, 2), np.int8),
            last_fault_time=StateField((CHANNEL_AXIS, 2), np.int64, _NO_TIME // 4),
            masked_since=StateField((CHANNEL_AXIS,), np.int64, _NO_TIME),
        )

    def check_faults(
        self, faults: InputFaults, rows: Rows, statuses: NDArray[np.int8], can_open: bool
    ) -> list[Alert]:
        """Return the alerts caused by the `faults` and `rows` of one call of the grid."""
        # Each fault causes at most one event, and each row resolves at most one incident per cell.
        events = np.empty(len(faults) + rows.values.size + len(rows), _Event.dtype)
        columns = faults.slot, faults.channel, faults.cause, faults.time, faults.preceding_row_count
        count = _update_levels(
            self._group.arrays, self._step_ms, self._is_held, can_open,
            rows.slot, rows.time, rows.values, statuses, columns, events,
        )  # fmt: skip
        return [self._build_alert(*event) for event in events[:count].tolist()]

    def set_muted(self, slots: IntArray, is_muted: BoolArray | bool) -> None:
        """Record whether `slots` are muted. A device without rows has no other source for that."""
        status = self._group.arrays.status
        changed = slots[(status[slots] == _MUTED) != is_muted]
        self._store.mark_modified(changed)
        status[changed] = np.where(status[changed] == _MUTED, -1, _MUTED)

    def get_open_incidents(self, slots: IntArray) -> list[Alert]:
        state, alerts = self._group.arrays, []
        for slot in slots[state.cause[slots] != 0].tolist():
            time, cause, lag_ms = (
                int(array[slot]) for array in (state.start_time, state.cause, state.lag_ms)
            )
            alerts.append(
                self._build_alert(_OPENED, slot, _WHOLE_DEVICE, cause, time, time, lag_ms)
            )
        for index, channel in np.argwhere(state.masked_since[slots] != _NO_TIME).tolist():
            time = int(state.masked_since[slots[index], channel])
            alerts.append(self._build_alert(_OPENED, slots[index], channel, 0, time, time, 0))
        return alerts

    def close_incidents(self, slots: IntArray) -> None:
        state = self._group.arrays
        state.level[slots] = state.cause[slots] = state.channel_level[slots] = 0
        state.masked_since[slots] = _NO_TIME

    def close_channel_incidents(self, slots: IntArray, channel: int) -> None:
        state = self._group.arrays
        state.channel_level[slots, channel, 0], state.masked_since[slots, channel] = 0, _NO_TIME

    def _build_alert(
        self, event: int, slot: int, channel: int, cause: int, time: int, start_time: int,
        lag_ms: int,
    ) -> Alert:  # fmt: skip
        device = self._store.device_names[slot]
        alert = Alert(
            id=compute_incident_id("time_fault", device, start_time),
            event=("opened", "updated", "resolved")[event],
            kind="time_fault",
            device=device,
            time=time,
            started=start_time,
            summary="Its timestamps are usable again.",
        )
        if channel != _WHOLE_DEVICE:
            name = self._store.channel_names[channel]
            return replace(
                alert,
                # The suffix distinguishes it from a sensor fault by range with the same start time.
                id=compute_incident_id("sensor_fault", device, start_time, f"{name}\0not_a_number"),
                kind="sensor_fault",
                channels=(Cause(name, 1.0, None, None),),
                summary=f"{name} sends valid readings again."
                if event == _RESOLVED
                else f"{name} is not scored: its readings are null, unparsable or of bad quality.",
            )
        if event == _RESOLVED:
            return alert
        template = _TIME_FAULT_SUMMARIES[FaultCause(cause)]
        return replace(alert, summary=template.format(distance=_describe_lag(lag_ms)))
