"""Converts an anomaly incident to an alert with a one-sentence summary."""

from typing import Any, Literal

from stream.batches.alerts import Alert, Cause, compute_incident_id
from stream.detection.incidents.anomaly import OPENED, RESOLVED, UPDATED
from stream.detection.terms.base import Term
from stream.detection.terms.registry import TERMS

#: Channels with a smaller share are omitted, except for the top channel.
_MIN_SHARE = 0.01
_EVENT_NAMES: dict[int, Literal["opened", "updated", "resolved"]] = {
    OPENED: "opened",
    UPDATED: "updated",
    RESOLVED: "resolved",
}


def _format_summary(term: Term, top: Cause) -> str:
    return term.summary.format(channel=top.channel, actual=top.actual, expected=top.expected)


def find_summary_term(alert: Alert) -> int:
    """Return the index in `TERMS` of the term that an anomaly alert describes, or -1."""
    for top in alert.channels[:1]:
        for index, term in enumerate(TERMS if None not in (top.actual, top.expected) else ()):
            if alert.summary.startswith(_format_summary(term, top)):
                return index
    return -1


def build_anomaly_alert(
    incident: Any, event: int, device: str, time: int, names_by_hash: dict[int, str]
) -> Alert:
    """Return the alert for `event` of `incident`, an `AnomalyIncident` record."""
    explanation, start_time = incident["explanation"], int(incident["start_time"])
    fields = "channel", "share", "actual", "expected", "lower", "upper"
    columns = (explanation[field].tolist() for field in fields)
    contributions = tuple(
        Cause(names_by_hash[name_hash], round(share, 4), *values)
        for name_hash, share, *values in zip(*columns, strict=True)
        if name_hash in names_by_hash
        and (share >= _MIN_SHARE or name_hash == explanation["channel"][0])
    )
    summary = "The device is not as it usually is."
    if contributions:
        summary = _format_summary(TERMS[explanation["term"]], contributions[0])
    if event == RESOLVED:
        summary = "The device is back to normal."
    elif incident["is_persistent"]:
        summary += " A lasting shift stands until it goes or is accepted."
    return Alert(
        id=compute_incident_id("anomaly", device, start_time),
        event=_EVENT_NAMES[event],
        kind="anomaly",
        device=device,
        time=time,
        started=start_time,
        peak=float(incident["peak_score"]),
        channels=contributions,
        lasting=bool(incident["is_persistent"]),
        summary=summary,
    )
