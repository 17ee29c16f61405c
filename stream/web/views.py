"""Builds the JSON-compatible data that the live page and the backtest report render."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import numpy as np

from stream.batches.alerts import Alert
from stream.batches.base import FloatArray
from stream.batches.channel_schema import ChannelSchema
from stream.config import Config
from stream.localtime import to_local_time
from stream.monitor.device_table import DEVICE_STATUS_NAMES, DeviceTable
from stream.monitor.forecast_accuracy import ErrorSums
from stream.monitor.recent_rows import FORECAST_SERIES, PlotForecasts, PlotRows

_MAX_PLOTTED_CHANNELS = 12
_MAX_LISTED_INCIDENTS = 1000
#: The band of past forecasts is omitted: it follows a fault, and would make it look normal.
_PLOTTED_SERIES = "value", "forecast", "expected", "normal_lower", "normal_upper"

View = dict[str, Any]


def to_display_time(time: int, config: Config) -> int:
    """Return `time` shifted to `config.timezone`, which pages use in every browser time zone."""
    return int(to_local_time(np.array([time]), config.timezone)[0])


def build_ranking_entry(
    table: DeviceTable, slot: int, score_field: str, alerts: Collection[Alert]
) -> View:
    """Return a device's `score_field` and status, and the one of `alerts` with the highest peak."""
    statistics = table.device_statistics[slot]
    top_alert = max(alerts, key=lambda alert: alert.peak or 0, default=None)
    return {
        "name": table.device_names[slot],
        "score": float(statistics[score_field]),
        "status": DEVICE_STATUS_NAMES[statistics["status"]],
        "progress": float(statistics["progress"]),
        "incident_kind": top_alert.kind if top_alert else None,
        "channels": [entry.channel for entry in top_alert.channels] if top_alert else [],
    }


def build_device_view(
    device: str, rows: PlotRows, alerts: Sequence[Alert], config: Config,
    forecast: PlotForecasts | None = None, wall_clock_time: int = 0,
) -> View:  # fmt: skip
    """Return the plot data and incidents of `device`.

    Open incidents come first, then the newest. Their channels are plotted first, in the same order.
    The duration of an open silence extends to `wall_clock_time`.
    """
    alerts = sorted(alerts, key=lambda alert: (alert.event == "resolved", -alert.started))
    names = config.channel_names
    rows = rows.wrap_circular_channels(ChannelSchema.from_config(config))
    contributing = [entry.channel for alert in alerts for entry in alert.channels]
    with_values = [names[index] for index in np.flatnonzero(np.isfinite(rows.value).any(0))]
    channels = [
        name for name in dict.fromkeys(contributing + with_values) if name in config.channels
    ]
    if forecast is None:
        forecast = PlotForecasts(np.zeros((), np.int64), *np.empty((3, len(names), 0)))
    forecast_times = forecast.origin + np.arange(1, forecast.value.shape[-1] + 1) * config.step_ms
    return {
        "name": device,
        "times": to_local_time(rows.time, config.timezone).tolist(),
        "scores": rows.score.astype(float).round(3).tolist(),
        "forecast_times": to_local_time(forecast_times, config.timezone).tolist(),
        "channels": [
            {
                "name": names[index],
                "history": _round_series(
                    {key: getattr(rows, key)[:, index] for key in _PLOTTED_SERIES}
                ),
                "forecast": _round_series(
                    {key: getattr(forecast, key)[index] for key in FORECAST_SERIES}
                ),
            }
            for index in map(names.index, channels[:_MAX_PLOTTED_CHANNELS])
        ],
        "omitted_channel_count": len(channels[_MAX_PLOTTED_CHANNELS:]),
        "incidents": [
            _build_incident_view(alert, rows, config, wall_clock_time)
            for alert in alerts[:_MAX_LISTED_INCIDENTS]
        ],
        "omitted_incident_count": len(alerts[_MAX_LISTED_INCIDENTS:]),
    }


def build_accuracy_views(stacked_sums: FloatArray, leads: Sequence[int]) -> list[View]:
    """Return the skill and coverage over all channels, by lead, from stacked `ErrorSums`."""
    metrics = ErrorSums(*stacked_sums.sum(-1)).compute_metrics()
    return [
        {"lead": lead, "skill": float(skill), "coverage": float(coverage)}
        for lead, skill, coverage in zip(leads, metrics["skill"], metrics["coverage"], strict=True)
    ]


def build_event_views(events: Sequence[Any], config: Config) -> list[View]:
    """Return learning and drift `events`, given as structs or dicts, newest first."""
    views = sorted(msgspec.to_builtins(list(events)), key=lambda event: -event["time"])
    return [view | {"time": to_display_time(view["time"], config)} for view in views]


def _build_incident_view(
    alert: Alert, rows: PlotRows, config: Config, wall_clock_time: int
) -> View:
    is_open, end_time = alert.event != "resolved", alert.time
    if is_open:
        latest_time = wall_clock_time if alert.kind == "silence" else rows.time.max(initial=0)
        end_time = max(end_time, int(latest_time))
    time = to_display_time(alert.time, config)
    return msgspec.to_builtins(alert) | {
        "time": time,
        "started": to_display_time(alert.started, config),
        "ended": None if is_open else time,
        "duration_ms": end_time - alert.started,
        "latest_row": _build_latest_row_view(alert, rows, config) if is_open else None,
    }


def _build_latest_row_view(alert: Alert, rows: PlotRows, config: Config) -> View | None:
    """Return the top channel of `alert` at the last of `rows`, or None if that precedes `alert`."""
    channel = alert.channels[0].channel if alert.channels else None
    if channel not in config.channel_names or not len(rows) or rows.time[-1] < alert.started:
        return None
    index = config.channel_names.index(channel)
    return {
        "channel": channel,
        "actual": float(rows.value[-1, index]),
        "expected": float(rows.expected[-1, index]),
        "lower": float(rows.normal_lower[-1, index]),
        "upper": float(rows.normal_upper[-1, index]),
        "score": float(rows.score[-1]),
    }


def _round_series(series: dict[str, FloatArray]) -> dict[str, list[float]]:
    """Round to at most 0.1% of the joint interquartile range, which a plot cannot resolve."""
    values = np.stack(list(series.values()))
    finite_values = values[np.isfinite(values)]
    quartile_range = (
        np.subtract(*np.percentile(finite_values, [75, 25])) if len(finite_values) else 0
    )
    if 1e-15 < quartile_range < 1e15:
        values = values.round(3 - int(np.floor(np.log10(quartile_range))))
    return dict(zip(series, values.tolist(), strict=True))
