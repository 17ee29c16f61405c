"""The state of one group's devices, incidents and model on one worker."""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from stream.batches.alerts import Alert
from stream.batches.readings import Labels
from stream.batches.results import PipelineResults, ScoredBatch
from stream.batches.scores import ANOMALY_THRESHOLD
from stream.batches.training import LearningEvent
from stream.config import Config
from stream.config.base import MINUTE, SECOND
from stream.monitor.device_table import DeviceTable
from stream.monitor.drift.detector import DriftDetector, DriftEvent, DriftSignal
from stream.monitor.forecast_accuracy import AccuracyTracker
from stream.monitor.incident_tracker import IncidentTracker
from stream.monitor.recent_rows import RecentRowCache, RecentRowsGetter

if TYPE_CHECKING:
    from stream.monitor.monitor import Monitor

#: A higher latency indicates a backlog. In one, an alert older than this plus two steps is
#: historical, and pages only if its incident is still open after the backlog.
_BACKLOG_THRESHOLD_MS = 15 * MINUTE
#: Devices beyond `metrics.devices` that the live page can display at the same time.
_MAX_VIEWED_DEVICES = 8
#: Devices whose forecast error is exported, if `metrics.devices` is not lower.
_MAX_FORECAST_ERROR_DEVICES = 15
#: The memory limit of one kind of row cache, over all groups.
_MAX_CACHE_BYTES = 64 * 2**20


class GroupMonitor:
    """Aggregates the results of one group's pipeline, under the lock of `worker`.

    The worker's `group_count` groups have equal shares of `metrics.devices` and of cache memory.
    """

    def __init__(self, worker: Monitor, config: Config, group_count: int) -> None:
        self._worker, self.config = worker, config
        self.device_table, self.incidents = DeviceTable(), IncidentTracker(config.metrics.hold)
        self.accuracy, self.drift_detector = AccuracyTracker(config), DriftDetector(config)
        self.max_exported_devices = math.ceil(config.metrics.devices / group_count)
        max_bytes = _MAX_CACHE_BYTES // group_count
        #: The devices that have their own series, and others that the live page has requested.
        self.exported_rows = RecentRowCache(config, self.max_exported_devices, max_bytes)
        self.viewed_rows = RecentRowCache(config, _MAX_VIEWED_DEVICES, max_bytes)
        #: The source of `backfill_rows`. The owner of the pipeline sets it.
        self.get_recent_rows: RecentRowsGetter | None = None
        #: Progress towards the first network, from 0 to 1. The owner of the pipeline sets it.
        self.warm_up_progress = 0.0
        self.row_count = self.anomalous_row_count = self.forecast_count = 0
        #: Wall-clock time at which the latest batch of rows was observed.
        self.last_batch_time = worker.clock()
        #: `ModelVersion.describe()` of the serving version; empty before the first.
        self.model_summary: dict[str, Any] = {}
        #: Learning events by action, and drift events by signal and channel.
        self.decision_counts: Counter[str] = Counter()
        self.drift_counts: Counter[tuple[DriftSignal, str]] = Counter()
        self.recent_events: deque[LearningEvent | DriftEvent] = deque(maxlen=100)
        #: Mean number of rows per device since the trainer's last decision.
        self.steps_since_decision = 0.0

    @property
    def has_network(self) -> bool:
        return bool(self.model_summary.get("network"))

    def get_latest_row_time(self, default: int) -> int:
        """Return the maximum of `default` and the event times of the devices' latest rows."""
        return int(self.device_table.device_statistics["last_time"].max(initial=default))

    def track_highest_forecast_errors(self) -> dict[str, float]:
        """Return the highest forecast errors by device, and give those devices series."""
        with self._worker.lock:
            table, count = self.device_table, self.max_exported_devices
            errors = {
                table.device_names[slot]: float(error)
                for slot in table.get_top_slots(
                    "forecast_error", min(count, _MAX_FORECAST_ERROR_DEVICES)
                )
                if (error := table.device_statistics["forecast_error"][slot])
            }
            protected_devices = errors.keys() | self.incidents.open_by_device.keys()
            for device in errors:
                self.exported_rows.track_device(device, protected_devices)
            return errors

    def observe_results(
        self, results: PipelineResults, latency_seconds: float | None = None
    ) -> list[DriftEvent]:
        """Record committed `results`, and return the drifts that start in them.

        `latency_seconds` is the time from the batch's oldest record reaching Kafka to the commit.
        A high one marks a backlog.
        """
        # These run outside the lock: their first call compiles or imports, and would block scrapes.
        drift_events = []
        for batch in results.scored_batches:
            drift_events += self.drift_detector.observe_batch(batch)
            self.accuracy.observe_batch(batch, len(self.device_table))
        with self._worker.lock:
            self._worker.record_input_statistics(results.input_statistics)
            self._observe_alerts(results.alerts, latency_seconds or 0)
            for batch in results.scored_batches:
                self._observe_batch(batch)
            self._mark_silent_devices(results.alerts)
            self.incidents.count_opened_incidents(results.alerts)
            self.drift_counts.update((event.signal, event.channel) for event in drift_events)
            self.recent_events += drift_events
            # The pipeline has resolved their incidents. A device is readmitted by its next row.
            self._release_slots(results.evicted_devices)
        return drift_events

    def backfill_rows(self) -> None:
        """Load the earlier rows of the devices that were cached since the last call."""
        if self.get_recent_rows:
            self.exported_rows.backfill_rows(self.get_recent_rows)
            self.viewed_rows.backfill_rows(self.get_recent_rows)

    def record_model_version(self, model_summary: dict[str, Any]) -> None:
        """Record the activation of the version whose `describe()` returned `model_summary`."""
        with self._worker.lock:
            self.model_summary, self.steps_since_decision = model_summary, 0

    def record_learning_event(self, event: LearningEvent) -> None:
        with self._worker.lock:
            self.decision_counts[event.action] += 1
            self.recent_events.append(event)
            self.steps_since_decision = 0

    def reset_trainer_staleness(self) -> None:
        """Reset `steps_since_decision`. No decision is due while a version is pinned."""
        with self._worker.lock:
            self.steps_since_decision = 0

    def restore_devices(
        self,
        devices: Collection[str],
        open_incidents: Collection[Alert],
        labels: Iterable[Labels] = (),
    ) -> None:
        """Add `devices` and their `open_incidents`, at startup or after a rebalance.

        `labels` is parallel to `devices`, or empty.
        """
        with self._worker.lock:
            table = self.device_table
            table.admit_devices(devices)
            for device, device_labels in zip(devices, labels, strict=False):
                table.device_labels[table[device]] = device_labels
            # The previous worker exported these incidents, so a backlog does not defer them.
            for alert in open_incidents:
                self.incidents.observe_alert(alert, self._worker.clock())
                if alert.kind != "silence":
                    self.exported_rows.track_device(alert.device, self.incidents.open_by_device)
            self._mark_silent_devices(open_incidents)

    def release_devices(self, devices: Collection[str]) -> None:
        """Drop the series of `devices`, which were removed or have moved to another worker."""
        with self._worker.lock:
            self.incidents.release_devices(devices)
            self._release_slots(devices)

    def _release_slots(self, devices: Collection[str]) -> None:
        for table in (self.device_table, self.exported_rows, self.viewed_rows):
            table.release_devices(devices)

    def _observe_batch(self, batch: ScoredBatch) -> None:
        slots, score = self.device_table.observe_batch(batch), batch.scores.score
        self.device_table.update_forecast_errors(batch, slots)
        # An id with only one row never becomes silent, so it would occupy a cache slot for days.
        is_eligible = (self.device_table.device_statistics["row_count"][slots] > 1) | np.isfinite(
            score
        )
        self.exported_rows.fill_free_slots(batch.rows.device[is_eligible])
        self.exported_rows.observe_batch(batch)
        self.viewed_rows.observe_batch(batch)
        self.row_count += len(batch.rows)
        self.last_batch_time = self._worker.clock()
        self.anomalous_row_count += int((score >= ANOMALY_THRESHOLD).sum())
        self.forecast_count += len(batch.forecasts)
        self.steps_since_decision += len(batch.rows) / max(len(self.device_table), 1)

    def _observe_alerts(self, alerts: Iterable[Alert], latency_seconds: float) -> None:
        """Update the incidents, and give alerting devices series while `metrics.devices` allows."""
        now, has_capacity = self._worker.clock(), True
        in_backlog = (
            latency_seconds * SECOND > _BACKLOG_THRESHOLD_MS or not self._worker.health.is_caught_up
        )
        historical_cutoff = now - _BACKLOG_THRESHOLD_MS - 2 * self.config.step_ms
        for alert in alerts:
            self.incidents.observe_alert(alert, now, in_backlog and alert.time < historical_cutoff)
            if has_capacity and alert.event != "resolved" and alert.kind != "silence":
                has_capacity = self.exported_rows.track_device(
                    alert.device, self.incidents.open_by_device
                )
        if not in_backlog:
            self.incidents.export_deferred_incidents(now)

    def _mark_silent_devices(self, alerts: Iterable[Alert]) -> None:
        """Also drop their series, whose last values would be mistaken for current ones."""
        last_events = {alert.device: alert.event for alert in alerts if alert.kind == "silence"}
        if devices := [device for device, event in last_events.items() if event != "resolved"]:
            self.device_table.mark_silent(devices)
            self.exported_rows.release_devices(devices)
