"""Decides which incidents are exported to Prometheus, and for how long."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, get_args

from stream.batches.alerts import Alert, AlertKind, Cause
from stream.batches.readings import Labels
from stream.config.base import HOUR

ALERT_KINDS: tuple[AlertKind, ...] = get_args(AlertKind)
#: Incidents of one kind that get a series each. The rest are only counted.
MAX_SERIES_PER_KIND = 250
#: Resolved incidents of one kind that are held until Prometheus has received them.
_MAX_HELD_PER_KIND = 10_000
#: A resolved incident is dropped this long after its export began, even if never delivered.
_UNDELIVERED_TIMEOUT_MS = HOUR
#: Resolved incidents that are retained for the live page.
_MAX_RESOLVED_HISTORY = 1000
_NO_CAUSE = Cause(channel="", share=0, actual=None, expected=None)


class ExportedIncident(NamedTuple):
    #: The incident's latest alert.
    alert: Alert
    #: The latest values of the channel that ranked first when export began. That channel is fixed,
    #: because a new label would page again.
    cause: Cause
    #: The device's labels when export began, which are fixed for the same reason.
    labels: Labels
    #: Wall-clock time at which export began.
    export_time: int


class IncidentTracker:
    """Tracks open incidents, and holds resolved ones until they were delivered for `hold_ms`.

    Every `now` is wall-clock time in epoch milliseconds.
    """

    def __init__(self, hold_ms: int) -> None:
        self._hold_ms = hold_ms
        #: The latest alert of each open incident, by device and incident id.
        self.open_by_device: dict[str, dict[str, Alert]] = {}
        #: Incidents opened, by kind. Restored incidents are not counted.
        self.opened_counts: Counter[str] = Counter()
        self._resolved: deque[Alert] = deque(maxlen=_MAX_RESOLVED_HISTORY)
        #: Open incidents from a backlog, by id. They are exported only if still open after it.
        self._deferred: dict[str, Alert] = {}
        #: Open incidents, by kind and id.
        self._exported: dict[AlertKind, dict[str, ExportedIncident]] = {
            kind: {} for kind in ALERT_KINDS
        }
        #: Incidents resolved before they were delivered for `hold_ms`, by kind, device and channel.
        self._held: dict[AlertKind, dict[tuple[str, str], ExportedIncident]] = {
            kind: {} for kind in ALERT_KINDS
        }
        #: Start times of the successful scrapes and pushes.
        self._delivery_times: deque[int] = deque(maxlen=4096)
        #: An incident with an `export_time` up to this no longer needs to be held.
        self._hold_cutoff_time = 0

    def observe_alert(self, alert: Alert, now: int, is_historical: bool = False) -> None:
        """Apply `alert`. If `is_historical`, a new incident awaits `export_deferred_incidents`."""
        if alert.event == "resolved":
            self._resolve_incident(alert, now, is_historical)
            return
        self.open_by_device.setdefault(alert.device, {})[alert.id] = alert
        if is_historical and alert.id not in self._exported[alert.kind]:
            self._deferred[alert.id] = alert
        else:
            self._export_incident(alert, now)

    def count_opened_incidents(self, alerts: Iterable[Alert]) -> None:
        self.opened_counts.update(alert.kind for alert in alerts if alert.event == "opened")

    def export_deferred_incidents(self, now: int) -> None:
        for alert in list(self._deferred.values()):
            self._export_incident(alert, now)

    def release_devices(self, devices: Iterable[str]) -> None:
        """Drop the open incidents of `devices`, which their next worker exports. Held ones stay."""
        for device in self.open_by_device.keys() & devices:
            for alert in self.get_open_alerts(device):
                self._remove_incident(alert)

    def record_delivery(self, start_time: int) -> None:
        self._delivery_times.append(start_time)

    def expire_held_incidents(self, now: int) -> None:
        """Drop the held incidents that were first delivered over `hold_ms` ago, or timed out."""
        while self._delivery_times and self._delivery_times[0] < now - self._hold_ms:
            self._hold_cutoff_time = self._delivery_times.popleft()
        cutoff = self._hold_cutoff_time = max(
            self._hold_cutoff_time, now - max(_UNDELIVERED_TIMEOUT_MS, self._hold_ms)
        )
        for kind, held in self._held.items():
            self._held[kind] = {
                key: incident for key, incident in held.items() if incident.export_time > cutoff
            }

    def list_series_incidents(self, kind: AlertKind) -> list[ExportedIncident]:
        """Return the incidents that get a series: open ones first, then held ones."""
        incidents = chain(self._exported[kind].values(), self._held[kind].values())
        return list(islice(incidents, MAX_SERIES_PER_KIND))

    def count_unlisted_incidents(self, kind: AlertKind) -> int:
        """Return the number of open and held incidents that exceed `MAX_SERIES_PER_KIND`."""
        return max(len(self._exported[kind]) + len(self._held[kind]) - MAX_SERIES_PER_KIND, 0)

    def count_open_incidents(self, kind: AlertKind) -> int:
        """Return the number of open incidents, excluding deferred ones."""
        return len(self._exported[kind])

    def iter_alerting_devices(self) -> Iterator[str]:
        """Return the device of each open incident, excluding deferred ones."""
        return (
            incident.alert.device
            for incidents in self._exported.values()
            for incident in incidents.values()
        )

    def get_open_alerts(self, device: str) -> list[Alert]:
        return list(self.open_by_device.get(device, {}).values())

    def get_device_alerts(self, device: str) -> list[Alert]:
        """Return the latest alert of each recently resolved or open incident of `device`."""
        resolved = [alert for alert in self._resolved if alert.device == device]
        return resolved + self.get_open_alerts(device)

    def _export_incident(self, alert: Alert, now: int) -> None:
        self._deferred.pop(alert.id, None)
        exported = self._exported[alert.kind]
        top_cause = alert.channels[0] if alert.channels else _NO_CAUSE
        _, cause, labels, export_time = exported.get(
            alert.id, (alert, top_cause, alert.labels, now)
        )
        cause = next((entry for entry in alert.channels if entry.channel == cause.channel), cause)
        exported[alert.id] = ExportedIncident(alert, cause, labels, export_time)

    def _resolve_incident(self, alert: Alert, now: int, is_historical: bool) -> None:
        if alert.id in self._deferred and not is_historical:
            self._export_incident(alert, now)
        incident = self._remove_incident(alert)
        if incident and incident.export_time > self._hold_cutoff_time:
            held, key = self._held[alert.kind], (alert.device, incident.cause.channel)
            if key in held or len(held) < _MAX_HELD_PER_KIND:
                held[key] = incident
        self._resolved.append(alert)

    def _remove_incident(self, alert: Alert) -> ExportedIncident | None:
        """Remove an open incident. Return it if it was exported, else None."""
        device_alerts = self.open_by_device.get(alert.device, {})
        if device_alerts.pop(alert.id, None) and not device_alerts:
            del self.open_by_device[alert.device]
        self._deferred.pop(alert.id, None)
        return self._exported[alert.kind].pop(alert.id, None)
