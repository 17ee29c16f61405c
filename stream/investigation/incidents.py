"""Reads incidents back from the alerts topic."""

from dataclasses import dataclass
from typing import Any

import msgspec

from stream.batches.alerts import Alert
from stream.config import Config
from stream.config.patterns import matches_pattern
from stream.errors import UserError
from stream.kafka import get_topic_name
from stream.topics.time_range_reader import read_time_range


@dataclass
class Incident:
    """The first and the last alert that were read for one incident id."""

    first_alert: Alert
    last_alert: Alert
    #: The Kafka timestamps of those alerts: when they were sent, in wall-clock time.
    first_sent_ms: int
    last_sent_ms: int

    @property
    def end_time(self) -> int | None:
        """The event time at which it resolved, or None if it is open."""
        return self.last_alert.time if self.last_alert.event == "resolved" else None

    def to_document(self) -> dict[str, Any]:
        """Return the first alert's fields, with the last one's `peak`, `state` and `ended`."""
        document = msgspec.to_builtins(self.first_alert)
        del document["event"], document["time"]
        return document | {
            "peak": self.last_alert.peak,
            "lasting": self.last_alert.lasting,
            "state": "open" if self.end_time is None else "resolved",
            "ended": self.end_time,
        }


def list_incidents(config: Config, since_ms: int = 0, pattern: str = "*") -> list[Incident]:
    """Return the incidents of matching devices with an alert since `since_ms`, oldest first."""
    incidents: dict[str, dict[str | None, Incident]] = {}
    for records in read_time_range(config, [get_topic_name(config, "alerts")], since_ms):
        for record in records:
            alert, sent_ms = msgspec.json.decode(record.value, type=Alert), record.timestamp
            if matches_pattern(alert.device, pattern):
                _add_alert(incidents.setdefault(alert.id, {}), alert, sent_ms)
    return sorted(
        (incident for by_group in incidents.values() for incident in by_group.values()),
        key=lambda each: (each.first_alert.started, each.first_alert.id),
    )


def _add_alert(by_group: dict[str | None, Incident], alert: Alert, sent_ms: int) -> None:
    """Add `alert` to the incidents with its id. An open one follows its device to a new group."""
    if alert.event != "opened" and alert.group not in by_group:
        for group in [group for group in by_group if by_group[group].end_time is None][:1]:
            by_group[alert.group] = by_group.pop(group)
    incident = by_group.setdefault(alert.group, Incident(alert, alert, sent_ms, sent_ms))
    incident.last_alert, incident.last_sent_ms = alert, sent_ms


def find_incident(config: Config, incident_id: str) -> Incident:
    """Return the incident `ID` or `GROUP/ID`. Raise `UserError` unless there is exactly one."""
    topic, matches = get_topic_name(config, "alerts"), {}
    for incident in list_incidents(config):
        qualified_id = f"{incident.first_alert.group}/{incident.first_alert.id}"
        if incident_id in (qualified_id, incident.first_alert.id):
            matches[qualified_id] = incident
    if len(matches) > 1:
        raise UserError(f"Several groups have that incident id. Give one of {', '.join(matches)}.")
    if matches:
        return matches.popitem()[1]
    raise UserError(
        f"Topic {topic} has no incident {incident_id!r}. `sensorcast incidents list` shows the "
        "incidents within kafka.retention."
    )
