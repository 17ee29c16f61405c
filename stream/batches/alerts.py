"""Incident alerts, and the commands that operators apply to devices."""

import hashlib
from typing import Literal

import msgspec

AlertKind = Literal[
    "anomaly", "silence", "sensor_fault", "time_fault", "unscored", "forecast_limit"
]


# The published JSON Schemas contain this class name.
class Cause(msgspec.Struct, frozen=True):
    """A channel's contribution to a score or an incident."""

    channel: str
    share: float
    actual: float | None
    expected: float | None
    #: The normal range around `expected`.
    lower: float | None = None
    upper: float | None = None


class Alert(msgspec.Struct, frozen=True, kw_only=True):
    """One state change of an incident."""

    #: The same in every event of one incident, also across restarts.
    id: str
    event: Literal["opened", "updated", "resolved"]
    kind: AlertKind
    device: str
    #: Event time of this change.
    time: int
    #: Event time of the incident's first row.
    started: int
    #: The highest score so far.
    peak: float | None = None
    channels: tuple[Cause, ...] = ()
    #: The incident is a persistent level shift. It stays open until it reverts or is accepted.
    lasting: bool = False
    #: One sentence for the person who is paged.
    summary: str = ""
    model: str | None = None
    #: None if the config has no `groups`.
    group: str | None = None
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class IncidentLabel(msgspec.Struct, frozen=True, kw_only=True):
    """An operator's classification of an anomaly incident, and the incident's pattern."""

    verdict: Literal["false-alarm", "confirmed"]
    #: The incident's first and last alert.
    alerts: tuple[Alert, ...]
    #: Each affected channel's largest difference from its expected value, once for each sign.
    deviations: tuple[tuple[str, float], ...]
    #: The number of anomalous rows.
    row_count: int


class DeviceCommand(msgspec.Struct, frozen=True, kw_only=True):
    """An operator's command for the devices that match the shell-style `pattern`."""

    action: Literal["mute", "unmute", "accept", "reset", "label"]
    pattern: str
    #: The time at which the command was issued.
    time: int
    #: The end time of a mute.
    until: int | None = None
    #: Restricts the command to one of the config's `groups`.
    group: str | None = None
    #: Restricts a mute or an unmute to one channel.
    channel: str | None = None
    #: For the action `label`, whose `pattern` is the exact name of the incident's device.
    label: IncidentLabel | None = None


def compute_incident_id(kind: AlertKind, device: str, started: int, channel: str = "") -> str:
    """Return the deterministic id of the incident whose first row has the time `started`."""
    return hashlib.sha256(msgspec.json.encode([kind, device, started, channel])).hexdigest()[:16]


def build_channel_alert(
    kind: AlertKind, device: str, channel: str, started: int, summary: str
) -> Alert:
    """Return the `opened` alert of an incident whose only cause is `channel`."""
    return Alert(
        id=compute_incident_id(kind, device, started, channel),
        event="opened",
        kind=kind,
        device=device,
        time=started,
        started=started,
        channels=(Cause(channel, 1.0, None, None),),
        summary=summary,
    )
