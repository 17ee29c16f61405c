"""The engine, which `run`, `demo`, `backtest` and the Python API drive with ordered events.

It has no clock and does no I/O, except that networks and kernels are compiled and cached on disk.
For a given model version, a device's results depend only on its own events: not on batch
boundaries, other devices or restarts.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
from msgspec.structs import replace

from stream.batches.alerts import Alert, DeviceCommand, IncidentLabel
from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.readings import InputStatistics, Labels, Readings, Rows
from stream.batches.results import PipelineResults, ScoredBatch
from stream.batches.scores import Scores, ScoreStatus
from stream.config import Config
from stream.detection.channel_mutes import ChannelMutes
from stream.detection.detector import AnomalyDetector
from stream.detection.incidents.base import IncidentSource
from stream.detection.incidents.input_faults import InputFaultAlerter
from stream.detection.incidents.sensor_health import SensorHealthAlerter
from stream.errors import UserError
from stream.forecasting.forecaster import Forecaster
from stream.forecasting.known_future import KnownFutureBuffer
from stream.forecasting.limit_alerts import LimitAlerter
from stream.models.version import ModelVersion
from stream.state.device_labels import DeviceLabels
from stream.state.device_overrides import DeviceOverrides
from stream.state.store import StateStore
from stream.windowing.channel_transforms import SensorFaultFilter
from stream.windowing.grid import EventTimeGrid
from stream.windowing.ring_buffer import RingBuffer

#: By status: whether a row can open sensor-fault and forecast-limit incidents.
_IS_MONITORED = np.isin(list(ScoreStatus), (ScoreStatus.MUTED, ScoreStatus.OFF), invert=True)


class Pipeline:
    """Readings pass through the grid, ring buffer, forecaster and detector, in that order.

    It serves one group: `config` is a value of `Config.resolve_groups`.
    Where `slots` is optional, it defaults to all devices. History opens no incident.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = StateStore(config)
        self._labels = DeviceLabels(config.input.labels, self.store)
        overrides = DeviceOverrides(config, self.store, self.get_device_labels)
        self._channel_mutes = ChannelMutes(self.store)
        self.grid = EventTimeGrid(config, self.store)
        self._known_future = KnownFutureBuffer(
            config, self.store, SensorFaultFilter(config).find_faults
        )
        self.forecaster = Forecaster(config, self.store)
        self._limit_alerter = LimitAlerter(config, self.store, overrides)
        self.ring_buffer = RingBuffer(config, self.store, self.forecaster.lookback)
        self.detector = AnomalyDetector(config, self.store, overrides)
        self._sensor_health = SensorHealthAlerter(config, self.store, overrides)
        self._input_faults = InputFaultAlerter(config, self.store)
        self._incident_sources: Sequence[IncidentSource] = (
            self.detector,
            self._sensor_health,
            self._input_faults,
            self._limit_alerter,
        )
        self.version: ModelVersion | None = None
        self._check_memory_limit()

    @property
    def version_id(self) -> str | None:
        return self.version.id if self.version else None

    @property
    def device_count(self) -> int:
        return len(self.store)

    def activate_version(self, version: ModelVersion) -> None:
        """Serve `version` from the next row on. Raise `UserError` if it does not fit the config."""
        version.check_config(self.config)
        self.forecaster.activate_version(version)
        self.detector.activate_head(version.reconstruction_head)
        self.version = version

    def prepare_for_rows(self, version: ModelVersion | None, row_count: int) -> None:
        """Compile the networks of `version` now, if `row_count` rows justify the cost."""
        self.forecaster.precompile_networks(version, row_count)

    def process_readings(self, readings: Readings, *, is_history: bool = False) -> PipelineResults:
        """Add `readings` to the grid, and return the results of the rows that they close."""
        results = PipelineResults()
        for part in self._known_future.divert_readings(readings, results.input_statistics):
            self.score_rows(self._add_readings(part, results), results, is_history)
        return results

    def resample_readings(self, batches: Iterable[Readings]) -> tuple[Rows, InputStatistics]:
        """Return all rows of a complete input, unscored and ordered by time, and its statistics."""
        results = PipelineResults()
        batches = self._known_future.divert_complete_input(batches, results.input_statistics)
        closed = [self._add_readings(readings, results) for readings in batches]
        rows = Rows.concatenate([*closed, self.grid.flush_rows(results)])
        self._known_future.keep_unused_values(rows)
        rows = self._known_future.fill_rows(rows)
        return rows[np.lexsort((rows.slot, rows.time))], results.input_statistics

    def seed_rows(self, rows: Rows) -> Scores:
        """Warm windows and baselines with training rows, and return their scores.

        No forecast is made, because its errors on those rows are too small to calibrate on.
        """
        self.store.mark_modified(rows.slot)
        self.ring_buffer.append_rows(rows)
        return self._detect_incidents(rows, is_history=True)[0]

    def advance_clock(self, now: int, slots: IntArray | None = None) -> PipelineResults:
        """Declare that all input sent before wall-clock time `now` has been read for `slots`.

        This closes rows that have timed out, ends mutes, detects silence and evicts idle devices.
        """
        slots = self.store.get_occupied_slots() if slots is None else slots
        results = PipelineResults()
        self.score_rows(self.grid.close_idle_rows(now, slots, results), results)
        idle_ms = self.grid.get_idle_duration_ms(now, slots)
        is_muted = self.detector.expire_mutes(now, slots)
        self._input_faults.set_muted(slots, is_muted)
        self._add_alerts(results, self._sensor_health.check_silence(now, slots, idle_ms, is_muted))
        return self._evict_devices(self.grid.find_expired_slots(now, slots), now, results)

    def flush_open_rows(
        self, slots: IntArray | None = None, *, is_history: bool = False
    ) -> PipelineResults:
        """Close and score the open rows of `slots`, because the input has ended."""
        results = PipelineResults()
        return self.score_rows(self.grid.flush_rows(results, slots), results, is_history)

    def apply_command(
        self, command: DeviceCommand, slots: IntArray | None = None
    ) -> PipelineResults:
        """Apply an operator's `command` to the devices in `slots` that match its pattern."""
        if command.group not in (None, self.config.group_name):
            return PipelineResults()
        slots = self.store.get_occupied_slots() if slots is None else slots
        matches = [
            device == command.pattern or fnmatchcase(device, command.pattern)
            for device in self.store.device_names[slots]
        ]
        slots, results, time = slots[np.array(matches, bool)], PipelineResults(), command.time
        if command.action == "reset":
            return self._evict_devices(slots, time, results)
        self.store.mark_modified(slots)
        if command.label:
            slots = slots[self.store.device_names[slots] == command.pattern]
            self._apply_label(command.label, slots, time, results)
        elif command.channel is not None:
            self._apply_channel_command(command, slots, results)
        elif command.action == "unmute":
            self._channel_mutes.unmute_channels(slots, None)
            self.detector.unmute_devices(slots)
            self._input_faults.set_muted(slots, False)
        elif command.action == "mute":
            self.detector.mute_devices(slots, command.time, command.until)
            self._input_faults.set_muted(slots, True)
            summary = "The device was muted."
            self._resolve_incidents(self._incident_sources, slots, time, summary, results)
        elif command.action == "accept":
            self.detector.accept_current_state(slots)
            summary = "It was accepted as normal."
            self._resolve_incidents([self.detector], slots, time, summary, results)
        return results

    def admit_devices(self, devices: Sequence[str], labels: Sequence[Labels]) -> IntArray:
        """Return slots for new `devices`, which must fit, to score rows from another pipeline."""
        slots = self.store.admit_devices(devices)
        self._labels.set_labels(slots, labels)
        return slots

    def find_slots(self, devices: Sequence[str]) -> IntArray:
        """Return the slot of each device, or -1 if it is unknown."""
        return self.store.find_slots(devices)

    def get_device_labels(self, slots: IntArray) -> list[Labels]:
        """Return the labels of each of `slots`. The dicts are shared: do not modify them."""
        return self._labels.get_labels(slots)

    def get_open_incidents(self, slots: IntArray) -> list[Alert]:
        """Return an `opened` alert for each open incident of `slots`, as needed after a restart."""
        return self._label_alerts(
            [alert for each in self._incident_sources for alert in each.get_open_incidents(slots)]
        )

    def get_recent_rows(self, device: str) -> tuple[IntArray, FloatArray]:
        """Return the times and values [row, channel] in the device's buffer; empty if unknown."""
        return self.ring_buffer.get_recent_rows(int(self.find_slots([device])[0]))

    def score_rows(
        self, rows: Rows, results: PipelineResults, is_history: bool = False
    ) -> PipelineResults:
        """Forecast and score closed `rows`. Append the outputs to `results`, and return it."""
        batch_size = self.forecaster.max_batch_rows
        statuses = np.empty(len(rows), np.int8)
        for start in range(0, len(rows), batch_size):
            batch = self._known_future.fill_rows(rows[start : start + batch_size])
            self.store.mark_modified(batch.slot)
            windows = self.ring_buffer.append_and_get_windows(batch)
            future = self._known_future.read_horizon(batch, windows.forecast_due)
            forecasts, aligned = self.forecaster.forecast_rows(batch, windows, future)
            scores, alerts, is_monitored = self._detect_incidents(batch, is_history)
            statuses[start : start + batch_size] = scores.status
            if not is_history:
                is_due = windows.forecast_due
                alerts += self._limit_alerter.check_forecasts(
                    batch.slot[is_due], forecasts, is_monitored[is_due]
                )
            group, labels = self.config.group_name, self.get_device_labels(batch.slot)
            results.scored_batches.append(
                ScoredBatch(batch, scores, aligned, forecasts, self.version_id, group, labels)
            )
            self._add_alerts(results, alerts)
        faults = self._channel_mutes.drop_muted_faults(results.input_faults)
        alerts = self._input_faults.check_faults(faults, rows, statuses, can_open=not is_history)
        self._add_alerts(results, alerts)
        return results

    def _add_readings(self, readings: Readings, results: PipelineResults) -> Rows:
        """Add `readings` to the grid, store their labels, and return the rows that they close."""
        readings = readings.merge_duplicate_devices()
        rows = self.grid.add_readings(readings, results)
        self._labels.update_labels(readings)
        return rows

    def _detect_incidents(
        self, rows: Rows, is_history: bool
    ) -> tuple[Scores, list[Alert], BoolArray]:
        """Return the scores of `rows`, their anomaly and sensor alerts in order of time, and which
        values [row, channel] can open an incident.
        """
        is_muted = self._channel_mutes.find_muted_cells(rows.slot, rows.time)
        scores, alerts = self.detector.score_rows(rows, is_history=is_history, is_muted=is_muted)
        is_monitored = (_IS_MONITORED[scores.status] & (not is_history))[:, None] & ~is_muted
        alerts += self._sensor_health.check_rows(rows, is_monitored)
        return scores, sorted(alerts, key=lambda alert: alert.time), is_monitored

    def _apply_label(
        self, label: IncidentLabel, slots: IntArray, time: int, results: PipelineResults
    ) -> None:
        for slot in slots.tolist():
            if self.detector.store_label(slot, label) and label.verdict == "false-alarm":
                summary = "It was labelled a false alarm."
                self._resolve_incidents([self.detector], slots, time, summary, results)

    def _apply_channel_command(
        self, command: DeviceCommand, slots: IntArray, results: PipelineResults
    ) -> None:
        """Mute or unmute one channel. A group without that channel is unaffected."""
        if command.channel not in self.config.channels:
            return
        channel = self.config.channel_names.index(command.channel)
        if command.action == "unmute":
            self._channel_mutes.unmute_channels(slots, channel)
            return
        self._channel_mutes.mute_channel(slots, channel, command.until)
        for source in self._incident_sources:
            alerts = [
                replace(
                    alert, event="resolved", time=command.time, summary="The channel was muted."
                )
                for alert in source.get_open_incidents(slots)
                if alert.channels and alert.channels[0].channel == command.channel
            ]
            source.close_channel_incidents(slots, channel)
            self._add_alerts(results, alerts)

    def _evict_devices(
        self, slots: IntArray, time: int, results: PipelineResults
    ) -> PipelineResults:
        """Evict `slots`, and resolve their incidents so that none stays open indefinitely."""
        if len(slots):
            self.store.mark_modified(slots)
            summary = "The device was evicted."
            self._resolve_incidents(self._incident_sources, slots, time, summary, results)
            results.evicted_devices += self.store.evict_slots(slots)
        return results

    def _resolve_incidents(
        self, sources: Sequence[IncidentSource], slots: IntArray, time: int, summary: str,
        results: PipelineResults,
    ) -> None:  # fmt: skip
        for source in sources:
            alerts = source.get_open_incidents(slots)
            source.close_incidents(slots)
            self._add_alerts(
                results, [replace(a, event="resolved", time=time, summary=summary) for a in alerts]
            )

    def _add_alerts(self, results: PipelineResults, alerts: list[Alert]) -> None:
        results.alerts += [replace(a, model=self.version_id) for a in self._label_alerts(alerts)]

    def _label_alerts(self, alerts: list[Alert]) -> list[Alert]:
        if not alerts:
            return alerts
        all_labels = self.get_device_labels(self.find_slots([alert.device for alert in alerts]))
        return [
            replace(alert, group=self.config.group_name, labels=dict(labels))
            for alert, labels in zip(alerts, all_labels, strict=True)
        ]

    def _check_memory_limit(self) -> None:
        """Raise `UserError` unless one device, or an explicit `devices.max`, fits in memory."""
        limits, device_bytes = self.config.devices, self.store.bytes_per_device
        device_count = limits.max if "max" in limits.model_fields_set else 1
        if device_count * device_bytes > limits.memory:
            row_count, channel_count = self.ring_buffer.length, len(self.config.channels)
            raise UserError(
                f"Each device needs {device_bytes:,} bytes ({row_count:,} rows x {channel_count} "
                f"channels x 4 bytes, and {device_bytes - 4 * row_count * channel_count:,} more), "
                f"so {device_count:,} need {device_count * device_bytes:,}, but devices.memory is "
                f"{limits.memory:,}. Raise it, or lower model.context or devices.max."
            )
