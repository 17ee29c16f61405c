"""The Prometheus metrics of one group: its incidents, devices, forecast error, drift and model."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import attrgetter

import numpy as np

from stream.batches.base import FloatArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.readings import Labels
from stream.batches.training import LEARNING_ACTIONS
from stream.config.base import SECOND
from stream.monitor.drift.detector import DRIFT_SIGNALS
from stream.monitor.forecast_accuracy import ErrorSums
from stream.monitor.group_monitor import GroupMonitor
from stream.monitor.incident_tracker import ALERT_KINDS, ExportedIncident
from stream.monitor.metric_labels import map_label_names
from stream.monitor.metric_samples import MetricSamples, build_counter, build_gauge, label_values

#: Channels that have their own label value. Further ones are aggregated as `_OTHER_CHANNELS`.
_MAX_LABELED_CHANNELS, _OTHER_CHANNELS = 32, "(other)"
#: Maximum mean number of channels with `_CHANNEL_GAUGES` for each of `metrics.devices`.
_MAX_CHANNELS_PER_DEVICE = 8

#: Metric name and help text, by field of `ErrorSums`.
_ERROR_COUNTERS = {
    "target_count": ("forecast_targets", "Forecast values whose target has arrived."),
    "absolute_error": ("forecast_absolute_error", "Sum of absolute errors, in channel units."),
    "squared_error": ("forecast_squared_error", "Sum of squared errors."),
    "scaled_error": ("forecast_scaled_error", "Sum of absolute errors, in standard deviations."),
    "naive_scaled_error": (
        "forecast_naive_scaled_error",
        "Sum of absolute errors of the last-value forecast, in standard deviations.",
    ),
    "banded_count": ("forecast_banded_targets", "Targets whose forecast had a band."),
    "covered_count": ("forecast_covered_targets", "Targets inside the 90% band."),
}
#: Help text, by key of `ErrorSums.compute_metrics`.
_ACCURACY_GAUGES = {
    "mae": "Recent mean absolute error, in channel units.",
    "rmse": "Recent root mean squared error, in channel units.",
    "skill": "1 minus the ratio of the recent error to that of the last-value forecast.",
    "coverage": "Recent fraction of targets inside the 90% band.",
}
#: Help text and value, by name, of the metrics with one series per incident.
_INCIDENT_GAUGES: dict[str, tuple[str, Callable[[ExportedIncident], float | None]]] = {
    "incident": ("1 while an incident is open, or is held for metrics.hold.", lambda _: 1),
    "incident_value": ("The channel's reading in the alert.", attrgetter("cause.actual")),
    "incident_expected": ("The expected value of that reading.", attrgetter("cause.expected")),
    "incident_score": ("The peak score in the alert.", attrgetter("alert.peak")),
}
#: Help text, by name, of the metrics with one series per device and channel.
_CHANNEL_GAUGES = {
    "device_value": "Latest value of the channel.",
    "device_expected": "Expected value of the latest value, against which it was scored.",
    "device_normal_lower": "Lower bound of the normal range around that expected value.",
    "device_normal_upper": "Upper bound of the normal range around that expected value.",
    "device_forecast": "Forecast of the latest value, made one step earlier.",
    "device_forecast_lower": "Lower bound of the 90% band of that forecast.",
    "device_forecast_upper": "Upper bound of the 90% band of that forecast.",
    "device_forecast_horizon": "Value of the latest forecast at its last lead.",
}


class GroupCollector:
    """Reads a `GroupMonitor`. The caller holds the monitor's lock."""

    def __init__(self, group: GroupMonitor) -> None:
        self.group, self._label_names = group, map_label_names(group.config.input.labels)
        #: The labels of all the group's series. Without `groups` there are none.
        self.group_labels = {"group": name} if (name := group.config.group_name) else {}
        self._schema = ChannelSchema.from_config(group.config)
        other_label = [_OTHER_CHANNELS] if self._schema.names[_MAX_LABELED_CHANNELS:] else []
        self._channel_labels = [*self._schema.names[:_MAX_LABELED_CHANNELS], *other_label]

    def collect_metrics(self, now: int) -> list[MetricSamples]:
        """Return the metrics at the wall-clock time `now`, without `group_labels`."""
        self.group.incidents.expire_held_incidents(now)
        return [
            *self._collect_fleet_metrics(),
            *self._collect_incident_metrics(),
            *self._collect_device_metrics(),
            *self._collect_error_metrics(),
            *self._collect_drift_metrics(),
            *self._collect_model_metrics(),
        ]

    def build_device_labels(self, device: str, labels: Labels | None = None) -> Labels:
        """Return `device` and its `labels` (default: its latest) under their Prometheus names."""
        labels = self.group.device_table.get_labels(device) if labels is None else labels
        return {"device": device} | {
            new_name: labels[name] for name, new_name in self._label_names.items() if name in labels
        }

    def _collect_fleet_metrics(self) -> list[MetricSamples]:
        group, incidents = self.group, self.group.incidents
        return [
            build_counter("rows", "Rows closed on the grid.", group.row_count),
            build_counter(
                "anomalous_rows", "Rows with a score of 1 or more.", group.anomalous_row_count
            ),
            build_counter("forecasts", "Forecasts made.", group.forecast_count),
            build_gauge(
                "devices",
                "Devices by the status of their latest row.",
                label_values("status", self.group.device_table.count_by_status()),
            ),
            build_counter(
                "incidents_opened",
                "Incidents opened.",
                [({"kind": kind}, incidents.opened_counts[kind]) for kind in ALERT_KINDS],
            ),
            build_gauge(
                "incidents_open",
                "Open incidents.",
                [({"kind": kind}, incidents.count_open_incidents(kind)) for kind in ALERT_KINDS],
            ),
            build_gauge(
                "incidents_unlisted",
                "Incidents over the series limit.",
                [
                    ({"kind": kind}, incidents.count_unlisted_incidents(kind))
                    for kind in ALERT_KINDS
                ],
            ),
        ]

    def _collect_incident_metrics(self) -> Iterator[MetricSamples]:
        # A held incident may have the same labels as an open one, which then replaces it.
        incidents = {
            (kind, incident.alert.device, incident.cause.channel): incident
            for kind in ALERT_KINDS
            for incident in reversed(self.group.incidents.list_series_incidents(kind))
        }
        labels = {
            (kind, device, channel): self.build_device_labels(device, incident.labels)
            | {"kind": kind, "channel": channel}
            for (kind, device, channel), incident in incidents.items()
        }
        for name, (help_text, get_value) in _INCIDENT_GAUGES.items():
            samples = [
                (labels[key], value)
                for key, incident in incidents.items()
                if (value := get_value(incident)) is not None
            ]
            yield build_gauge(name, help_text, samples)

    def _collect_device_metrics(self) -> Iterator[MetricSamples]:
        errors = self.group.track_highest_forecast_errors()
        yield build_gauge(
            "device_forecast_error",
            "Recent mean absolute error at lead 1, in standard deviations. Highest ones only.",
            [(self.build_device_labels(device), error) for device, error in errors.items()],
        )
        table = self.group.device_table
        devices = sorted(device for device in self.group.exported_rows if device in table)
        scores = table.device_statistics["score"][table.find_slots(devices)].tolist()
        samples = zip(map(self.build_device_labels, devices), scores, strict=True)
        yield build_gauge("anomaly_score", "Latest score. 1 or more is anomalous.", samples)

        # Alerting devices come first, so that the series limit affects them last.
        devices.sort(key=lambda device: device not in self.group.incidents.open_by_device)
        limit = self.group.max_exported_devices * _MAX_CHANNELS_PER_DEVICE
        channels = list(islice(chain.from_iterable(map(self._iter_channel_values, devices)), limit))
        for name, help_text in _CHANNEL_GAUGES.items():
            yield build_gauge(
                name, help_text, [(labels, values[name]) for labels, values in channels]
            )

    def _iter_channel_values(self, device: str) -> Iterator[tuple[Labels, dict[str, float]]]:
        """Yield the labels and `_CHANNEL_GAUGES` values of the exported channels of `device`.

        These are its first `_MAX_LABELED_CHANNELS` and those that contribute to an open incident.
        """
        cache = self.group.exported_rows
        if (row := cache.get_latest_row(device)) is None:
            return
        row, forecast = row.wrap_circular_channels(self._schema), cache.get_latest_forecast(device)
        alerts = self.group.incidents.get_open_alerts(device)
        contributing = {entry.channel for alert in alerts for entry in alert.channels}
        labels = self.build_device_labels(device)
        for index, channel in enumerate(self._schema.names):
            if index < _MAX_LABELED_CHANNELS or channel in contributing:
                values = {
                    "device_value": row.value[index],
                    "device_expected": row.expected[index],
                    "device_normal_lower": row.normal_lower[index],
                    "device_normal_upper": row.normal_upper[index],
                    "device_forecast": row.forecast[index],
                    "device_forecast_lower": row.lower[index],
                    "device_forecast_upper": row.upper[index],
                    "device_forecast_horizon": np.nan
                    if forecast is None
                    else forecast.value[index, -1],
                }
                yield labels | {"channel": channel}, values

    def _collect_error_metrics(self) -> Iterator[MetricSamples]:
        accuracy = self.group.accuracy
        total_sums = self._sum_by_channel_label(accuracy.total_sums)
        recent_metrics = self._sum_by_channel_label(accuracy.recent_sums).compute_metrics()
        labels = [
            {"lead": str(lead), "channel": channel}
            for lead in accuracy.leads
            for channel in self._channel_labels
        ]
        for field, (name, help_text) in _ERROR_COUNTERS.items():
            yield build_counter(
                name, help_text, zip(labels, getattr(total_sums, field).flat, strict=True)
            )
        for name, help_text in _ACCURACY_GAUGES.items():
            yield build_gauge(
                f"forecast_{name}", help_text, zip(labels, recent_metrics[name].flat, strict=True)
            )

    def _sum_by_channel_label(self, stacked_sums: FloatArray) -> ErrorSums:
        """Return the sums with all channels after `_MAX_LABELED_CHANNELS` added into one."""
        return ErrorSums(
            *np.add.reduceat(stacked_sums, np.arange(len(self._channel_labels)), axis=-1)
        )

    def _get_channel_label(self, channel: str) -> str:
        return channel if channel in self._channel_labels else _OTHER_CHANNELS

    def _collect_drift_metrics(self) -> list[MetricSamples]:
        keys = [(signal, channel) for signal in DRIFT_SIGNALS for channel in self._channel_labels]
        counts = dict.fromkeys(keys, 0)
        for (signal, channel), count in self.group.drift_counts.items():
            counts[signal, self._get_channel_label(channel)] += count
        drifting_keys = {
            (signal, self._get_channel_label(channel))
            for signal, channels in self.group.drift_detector.get_drifting_channels().items()
            for channel in channels
        }
        labels = {
            (signal, channel): {"signal": signal, "channel": channel} for signal, channel in keys
        }
        return [
            build_counter(
                "drifts", "Drifts detected.", [(labels[key], counts[key]) for key in keys]
            ),
            build_gauge(
                "drifting",
                "1 during a drift.",
                [(labels[key], key in drifting_keys) for key in keys],
            ),
        ]

    def _collect_model_metrics(self) -> list[MetricSamples]:
        group, model, learning = self.group, self.group.model_summary, self.group.config.learning
        return [
            build_gauge(
                "model_info",
                "The serving model version.",
                [({"model": model["id"], "network": model["network"] or ""}, 1)] if model else [],
            ),
            build_gauge(
                "model_timestamp_seconds",
                "Event time of the model's latest training row.",
                model.get("time", math.nan) / SECOND,
            ),
            build_gauge(
                "model_validation_loss",
                "The model's loss on held-out rows.",
                math.nan if model.get("validation_loss") is None else model["validation_loss"],
            ),
            build_gauge(
                "model_warm_up_ratio",
                "Progress towards the first network.",
                1 if group.has_network else group.warm_up_progress,
            ),
            build_counter(
                "learning_decisions",
                "The trainer's decisions.",
                [({"action": name}, group.decision_counts[name]) for name in LEARNING_ACTIONS],
            ),
            build_gauge(
                "learning_wait_ratio",
                "Steps since the trainer's last decision, divided by learning.every.",
                group.steps_since_decision / learning.every if learning.enabled or not model else 0,
            ),
        ]
