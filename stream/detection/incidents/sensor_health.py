"""Incidents of the data source, not of the process: silent devices and faulty sensors."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.batches.alerts import Alert, build_channel_alert, compute_incident_id
from stream.batches.base import BoolArray, Float32Array, FloatArray, IntArray
from stream.batches.readings import Rows
from stream.config import Config
from stream.config.base import MINUTE, SECOND, format_duration
from stream.jit import kernel
from stream.state.device_overrides import DeviceOverrides
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

_NO_TIME = -(2**62)
#: Without `detection.silence`, a device is silent after this many steps and mean intervals.
_SILENCE_STEPS, _SILENCE_INTERVALS = 10, 3
#: The consecutive valid readings that resolve a sensor fault.
_RECOVERY_ROWS = 30


class _SensorHealthState(NamedTuple):
    last_row_time: IntArray
    #: The mean time between rows, or 0 until there have been two.
    mean_interval: Float32Array
    #: The wall-clock times of the last activity, and of the detection of the open silence.
    silent_since: IntArray
    silence_detected_at: IntArray
    #: [slot, channel]
    faulty_since: IntArray
    valid_row_count: IntArray


@kernel
def _update_sensor_faults(
    state: _SensorHealthState, slots: IntArray, time: IntArray, values: FloatArray,
    faulty: BoolArray, is_monitored: BoolArray, start_times: IntArray,
) -> int:  # fmt: skip
    """Return the number of sensor faults that open or resolve, and set their `start_times`."""
    event_count = 0
    for row, slot in enumerate(slots):
        if state.last_row_time[slot] != _NO_TIME:
            interval, mean = time[row] - state.last_row_time[slot], state.mean_interval[slot]
            state.mean_interval[slot] = (
                mean + 0.1 * (min(interval, 4 * mean) - mean) if mean else interval
            )
        state.last_row_time[slot] = time[row]
        for channel in range(values.shape[1]):
            cell = (slot, channel)
            if faulty[row, channel]:
                state.valid_row_count[cell] = 0
                if state.faulty_since[cell] == _NO_TIME and is_monitored[row, channel]:
                    start_times[row, channel] = state.faulty_since[cell] = time[row]
                    event_count += 1
            elif state.faulty_since[cell] != _NO_TIME and not np.isnan(values[row, channel]):
                state.valid_row_count[cell] += 1
                if state.valid_row_count[cell] >= _RECOVERY_ROWS:
                    start_times[row, channel] = state.faulty_since[cell]
                    state.faulty_since[cell] = _NO_TIME
                    event_count += 1
    return event_count


class SensorHealthAlerter:
    """The `IncidentSource` of the kinds `silence` and `sensor_fault`."""

    def __init__(self, config: Config, store: StateStore, overrides: DeviceOverrides) -> None:
        self._config, self._store, self._channel_names = config, store, config.channel_names
        self._overrides = overrides
        self._get_silences = overrides.create_table(lambda variant: variant.detection.silence or 0)
        time_field = StateField((), np.int64, _NO_TIME)
        self._group = store.declare_group(
            "sensor_health",
            _SensorHealthState,
            last_row_time=time_field,
            mean_interval=StateField((), np.float32),
            silent_since=time_field,
            silence_detected_at=time_field,
            faulty_since=StateField((CHANNEL_AXIS,), np.int64, _NO_TIME),
            valid_row_count=StateField((CHANNEL_AXIS,), np.int8),
        )

    def check_rows(self, rows: Rows, is_monitored: BoolArray) -> list[Alert]:
        """Return the alerts that `rows` cause. `is_monitored` [row, channel] can open incidents."""
        state, start_times = self._group.arrays, np.full(rows.values.shape, _NO_TIME)
        alerts = self._resolve_silences_by_rows(rows)
        if not _update_sensor_faults(
            state, rows.slot, rows.time, rows.values, rows.faulty, is_monitored, start_times
        ):
            return alerts
        for row, channel in np.argwhere(start_times != _NO_TIME).tolist():
            alert = self._build_fault_alert(rows.device[row], channel, start_times[row, channel])
            if not rows.faulty[row, channel]:
                summary = f"{self._channel_names[channel]} sends valid readings again."
                alert = replace(alert, event="resolved", time=int(rows.time[row]), summary=summary)
            alerts.append(alert)
        return alerts

    def check_silence(
        self, now: int, slots: IntArray, idle_ms: IntArray, is_muted: BoolArray
    ) -> list[Alert]:
        """Return alerts for the silences that open or resolve at wall-clock time `now`."""
        state = self._group.arrays
        interval, detected_at = state.mean_interval[slots], state.silence_detected_at[slots]
        variants = self._overrides.find_variants(slots)
        configured_ms = self._get_silences()[variants]
        adaptive_ms = np.maximum(
            _SILENCE_INTERVALS * interval, max(_SILENCE_STEPS * self._config.step_ms, MINUTE)
        )
        timeout_ms = np.where(configured_ms > 0, configured_ms, adaptive_ms)
        is_open = detected_at != _NO_TIME
        # An id with a single row has no interval, and is probably not a real device.
        opens = (idle_ms >= timeout_ms) & ~is_open & ~is_muted & (interval > 0)
        silent, resumed = slots[opens], slots[is_open & (idle_ms < now - detected_at)]
        if not len(silent) and not len(resumed):
            return []
        self._store.mark_modified(np.concatenate([silent, resumed]))
        state.silent_since[silent], state.silence_detected_at[silent] = now - idle_ms[opens], now
        alerts = [self._build_silence_alert(slot) for slot in silent.tolist()]
        return alerts + self._resolve_silences(resumed, np.full(len(resumed), now))

    def get_open_incidents(self, slots: IntArray) -> list[Alert]:
        state, devices = self._group.arrays, self._store.device_names
        silent = slots[state.silence_detected_at[slots] != _NO_TIME]
        start_times = state.faulty_since[slots]
        return [self._build_silence_alert(slot) for slot in silent.tolist()] + [
            self._build_fault_alert(devices[slots[index]], channel, start_times[index, channel])
            for index, channel in np.argwhere(start_times != _NO_TIME).tolist()
        ]

    def close_incidents(self, slots: IntArray) -> None:
        state = self._group.arrays
        state.silence_detected_at[slots] = state.faulty_since[slots] = _NO_TIME

    def close_channel_incidents(self, slots: IntArray, channel: int) -> None:
        self._group.arrays.faulty_since[slots, channel] = _NO_TIME

    def _resolve_silences_by_rows(self, rows: Rows) -> list[Alert]:
        """Resolve silences that a row postdates. `check_silence` resolves all others."""
        detected_at = self._group.arrays.silence_detected_at[rows.slot]
        if (detected_at == _NO_TIME).all():
            return []
        is_later = (detected_at != _NO_TIME) & (rows.time + self._config.step_ms > detected_at)
        indices = np.flatnonzero(is_later & ~np.isnan(rows.values).all(axis=1))
        slots, first = np.unique(rows.slot[indices], return_index=True)
        return self._resolve_silences(slots, np.maximum(rows.time, detected_at)[indices[first]])

    def _resolve_silences(self, slots: IntArray, times: IntArray) -> list[Alert]:
        summary = "The device sends readings again."
        alerts = [
            replace(self._build_silence_alert(slot), event="resolved", time=time, summary=summary)
            for slot, time in zip(slots.tolist(), times.tolist(), strict=True)
        ]
        self._group.arrays.silence_detected_at[slots] = _NO_TIME
        return alerts

    def _build_silence_alert(self, slot: int) -> Alert:
        state, device = self._group.arrays, self._store.device_names[slot]
        start_time, time = int(state.silent_since[slot]), int(state.silence_detected_at[slot])
        unit = MINUTE if time - start_time >= 2 * MINUTE else SECOND
        duration = format_duration(max((time - start_time) // unit, 1) * unit)
        return Alert(
            id=compute_incident_id("silence", device, start_time),
            event="opened",
            kind="silence",
            device=device,
            time=time,
            started=start_time,
            summary=f"No reading for {duration}.",
        )

    def _build_fault_alert(self, device: str, channel: int, start_time: np.int64) -> Alert:
        name = self._channel_names[channel]
        summary = f"{name} sends values that no working sensor would."
        return build_channel_alert("sensor_fault", device, name, int(start_time), summary)
