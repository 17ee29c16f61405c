"""Describes an anomaly incident's pattern from its scores, for `incidents label`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from stream.batches.alerts import Alert, Cause, IncidentLabel
from stream.config import Config
from stream.config.base import MINUTE
from stream.errors import UserError
from stream.investigation.incidents import Incident
from stream.kafka import get_topic_name
from stream.outputs.message_types import Score
from stream.topics.time_range_reader import read_time_range

#: A channel and sign belong to the pattern if they have this share of the highest total weight, or
#: are outside the normal range in this share of the highest number of rows.
_MIN_WEIGHT_SHARE, _MIN_ROW_SHARE = 0.1, 0.25


def read_incident_label(
    config: Config, incident: Incident, verdict: Literal["false-alarm", "confirmed"]
) -> IncidentLabel:
    """Return the label with `verdict`. Raise `UserError` unless `incident` is an anomaly."""
    alert = incident.first_alert
    if alert.kind != "anomaly":
        raise UserError(
            f"Incident {alert.id} has the kind {alert.kind}; only the kind anomaly takes a label. "
            "`sensorcast device mute` suppresses the other kinds."
        )
    group_config = config.resolve_groups().get(alert.group, config)
    rows = _read_anomalous_rows(config, incident)
    return build_incident_label(group_config, (alert, incident.last_alert), rows, verdict)


def _read_anomalous_rows(config: Config, incident: Incident) -> Iterator[Sequence[Cause]]:
    alert, end_time = incident.first_alert, incident.end_time
    start_ms = incident.first_sent_ms - (alert.time - alert.started) - MINUTE
    end_ms = None if end_time is None else incident.last_sent_ms + MINUTE
    decoder, key = msgspec.json.Decoder(Score), alert.device.encode()
    for records in read_time_range(config, [get_topic_name(config, "scores")], start_ms, end_ms):
        for score in (decoder.decode(record.value) for record in records if record.key == key):
            is_within = alert.started <= score.time and (end_time is None or score.time <= end_time)
            if score.anomalous and is_within and score.group == alert.group:
                yield score.channels


def build_incident_label(
    config: Config,
    alerts: tuple[Alert, ...],
    anomalous_rows: Iterable[Sequence[Cause]],
    verdict: Literal["false-alarm", "confirmed"],
) -> IncidentLabel:
    """Return the label of the incident with `alerts`, given the top channels of its rows."""
    peaks, weights = (
        defaultdict[tuple[str, bool], float](float),
        defaultdict[tuple[str, bool], float](float),
    )
    outside_counts = Counter[tuple[str, bool]]()

    def add_causes(causes: Sequence[Cause]) -> None:
        for cause in causes:
            channel = config.channels.get(cause.channel)
            if channel is None or cause.actual is None or cause.expected is None:
                continue
            deviation = cause.actual - cause.expected
            if channel.kind == "circular":
                deviation = math.remainder(deviation, channel.period)
            key = cause.channel, deviation > 0
            peaks[key] = max(peaks[key], deviation, key=abs)
            # Alerts of an earlier release have no normal range.
            tolerance = abs(deviation) if cause.upper is None else cause.upper - cause.expected
            weights[key] += cause.share * abs(deviation) / (tolerance or 1)
            outside_counts[key] += abs(deviation) > tolerance

    row_count = 0
    for causes in anomalous_rows:
        add_causes(causes)
        row_count += 1
    for alert in alerts:
        add_causes(alert.channels)
    min_weight = _MIN_WEIGHT_SHARE * max(weights.values(), default=0)
    min_count = max(_MIN_ROW_SHARE * max(outside_counts.values(), default=0), 1)
    deviations = tuple(
        (key[0], peak)
        for key, peak in peaks.items()
        if weights[key] >= min_weight or outside_counts[key] >= min_count
    )
    return IncidentLabel(verdict=verdict, alerts=alerts, deviations=deviations, row_count=row_count)
