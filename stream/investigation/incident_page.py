"""The page of `incidents show`: a device's readings and published scores around an incident."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from stream.batches.alerts import Alert
from stream.batches.group_channels import GroupChannels
from stream.batches.readings import Readings, Rows
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.config.base import format_duration
from stream.errors import UserError
from stream.investigation.incidents import Incident
from stream.investigation.topic_export import CLOCK_SKEW_MS, read_input_readings
from stream.kafka import get_topic_name
from stream.monitor.recent_rows import ROW_SERIES, PlotRows
from stream.outputs.message_types import Score
from stream.state.store import StateStore
from stream.topics.time_range_reader import read_time_range
from stream.web import views
from stream.web.html import render_incident_page
from stream.windowing.grid import EventTimeGrid

#: The steps that are shown before the incident and after it, and at most of the incident itself.
_LEADING_STEPS, _TRAILING_STEPS, _MAX_INCIDENT_STEPS = 200, 100, 5000


def write_incident_page(config: Config, incident: Incident, path: Path) -> int:
    """Write one self-contained HTML file, and return the number of rows in it."""
    alert, groups = incident.first_alert, config.resolve_groups()
    if alert.group not in groups:
        raise UserError(
            f"The incident is of group {alert.group!r}, which the config does not have."
        )
    group_config = groups[alert.group]
    step_ms = group_config.step_ms
    last_time = min(incident.end_time or 2**62, alert.started + _MAX_INCIDENT_STEPS * step_ms)
    times = range(alert.started - _LEADING_STEPS * step_ms, last_time + _TRAILING_STEPS * step_ms)
    # Kafka's timestamps are near the event times, or else near the times of the alerts.
    offset_ms = incident.first_sent_ms - alert.time
    sent_times = range(
        times.start + min(offset_ms, 0) - CLOCK_SKEW_MS,
        times.stop + max(offset_ms, 0) + CLOCK_SKEW_MS,
    )
    rows = _join_scores(
        _read_rows(config, alert, times, sent_times),
        _read_scores(config, alert, times, sent_times),
        group_config,
    )
    view = {
        "incident": incident.to_document(),
        "step": format_duration(step_ms),
        "timezone": group_config.timezone,
        "device": views.build_device_view(alert.device, rows, [incident.last_alert], group_config),
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render_incident_page(config.name, view), "utf-8", newline="")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    return len(rows)


def _read_rows(config: Config, alert: Alert, times: range, sent_times: range) -> Rows:
    """Return the device's input within `times`, aggregated and transformed as a worker does."""
    group_config, channels = config.resolve_groups()[alert.group], GroupChannels(config)
    parts = []
    for readings, _ in read_input_readings(
        config, alert.device.__eq__, sent_times.start, sent_times.stop, Counter()
    ):
        is_shown = (readings.time >= times.start) & (readings.time < times.stop)
        if is_shown.any() and (
            part := channels.split_readings(readings[is_shown]).get(alert.group)
        ):
            parts.append(replace(part, device_index=0 * part.device_index))
    grid, results = EventTimeGrid(group_config, StateStore(group_config)), PipelineResults()
    closed = []
    if parts:
        readings = replace(
            Readings.concatenate(parts), device_names=[alert.device], device_labels=None
        )
        closed.append(grid.add_readings(readings[np.argsort(readings.time, stable=True)], results))
    return Rows.concatenate([*closed, grid.flush_rows(results)])


def _read_scores(config: Config, alert: Alert, times: range, sent_times: range) -> list[Score]:
    key, topic = alert.device.encode(), get_topic_name(config, "scores")
    scores = (
        msgspec.json.decode(record.value, type=Score)
        for records in read_time_range(config, [topic], sent_times.start, sent_times.stop, key)
        for record in records
        if record.key == key
    )
    return [score for score in scores if score.time in times and score.group == alert.group]


def _has_clock_offset(rows: Rows, scores: list[Score], config: Config) -> bool:
    """Return whether the scores quote other readings than `rows` have at the same times."""
    values_by_time = dict(zip(rows.time.tolist(), rows.values, strict=True))
    gauges = {
        name: index
        for index, (name, channel) in enumerate(config.channels.items())
        if channel.kind == "gauge"
    }
    is_equal = [
        np.isclose(values_by_time[score.time][gauges[cause.channel]], cause.actual)
        for score in scores
        for cause in score.channels
        if score.time in values_by_time and cause.channel in gauges and cause.actual is not None
    ]
    return 2 * int(np.count_nonzero(is_equal)) < len(is_equal)


def _join_scores(rows: Rows, scores: list[Score], config: Config) -> PlotRows:
    """Return a row for each time with a reading or a score. The scores' values take precedence."""
    is_measured = [not channel.known_future for channel in config.channels.values()]
    rows = rows[np.isfinite(rows.values[:, is_measured]).any(axis=1) | rows.faulty.any(axis=1)]
    if _has_clock_offset(rows, scores, config):
        rows = rows[:0]
    time = np.union1d(rows.time, np.array([score.time for score in scores], np.int64))
    channel_indices = {name: index for index, name in enumerate(config.channel_names)}
    series = {name: np.full((len(time), len(channel_indices)), np.nan) for name in ROW_SERIES}
    series["value"][np.searchsorted(time, rows.time)] = rows.values
    row_scores = np.full(len(time), np.nan, np.float32)
    for score in scores:
        row = np.searchsorted(time, score.time)
        row_scores[row] = score.score
        for cause in score.channels:
            if (channel := channel_indices.get(cause.channel)) is not None:
                series["value"][row, channel] = cause.actual
                series["expected"][row, channel] = cause.expected
                series["normal_lower"][row, channel] = cause.lower
                series["normal_upper"][row, channel] = cause.upper
    return PlotRows(time=time, score=row_scores, **series)
