"""Exports the state of a `Monitor` as the Prometheus metrics that docs/metrics.md lists."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from stream.batches.readings import Labels
from stream.config.base import SECOND
from stream.monitor.group_metrics import GroupCollector
from stream.monitor.metric_samples import MetricSamples, build_counter, build_gauge, label_values
from stream.monitor.monitor import LATENCY_BOUNDS_SECONDS, Monitor


def create_registry(monitor: Monitor) -> CollectorRegistry:
    """Return a registry with the metrics of `monitor` and of this process."""
    registry = CollectorRegistry()
    registry.register(_MonitorCollector(monitor))
    ProcessCollector(registry=registry)
    return registry


class _MonitorCollector:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._group_collectors = list(map(GroupCollector, monitor.groups.values()))

    def collect(self) -> list[Metric]:
        """Return one family per metric, with the samples of all groups. NaN gets no series."""
        families: dict[str, Metric] = {}
        with self._monitor.lock:
            for common_labels, (metric_type, name, help_text, samples) in self._iter_metrics():
                family = families.setdefault(
                    name, Metric(f"sensorcast_{name}", help_text, metric_type)
                )
                sample_name = family.name + "_total" * (metric_type == "counter")
                for labels, value in samples if isinstance(samples, Iterable) else [({}, samples)]:
                    if not math.isnan(value):
                        family.add_sample(sample_name, {**common_labels, **labels}, float(value))
            return [*families.values(), self._build_latency_histogram()]

    def _iter_metrics(self) -> Iterator[tuple[Labels, MetricSamples]]:
        """Yield each metric with the labels that all its samples have."""
        labels, now = {"pipeline": self._monitor.config.name}, self._monitor.clock()
        for metric in self._collect_worker_metrics():
            yield labels, metric
        for collector in self._group_collectors:
            for metric in collector.collect_metrics(now):
                yield labels | collector.group_labels, metric
        yield labels, self._collect_device_rejections(now)

    def _collect_device_rejections(self, now: int) -> MetricSamples:
        """Return the rejections, with a group and labels for the devices that have had a row."""
        samples = []
        for device, reason, count in self._monitor.rejected_devices.list_rejected_devices(now):
            labels = {"device": device}
            for collector in self._group_collectors:
                if device in collector.group.device_table:
                    labels = collector.group_labels | collector.build_device_labels(device)
            samples.append((labels | {"reason": reason}, count))
        help_text = "Rejected messages of a device, while its rejections continue."
        return build_gauge("device_rejections", help_text, samples)

    def _collect_worker_metrics(self) -> list[MetricSamples]:
        monitor, health = self._monitor, self._monitor.health
        return [
            build_gauge(
                "loop_timestamp_seconds", "Last heartbeat time.", health.heartbeat_time / SECOND
            ),
            build_gauge("ready", "1 while the worker is consuming.", health.is_ready),
            build_gauge("partitions", "Loaded shards.", health.partition_count),
            build_gauge("lag_records", "Unread input records.", health.lag_records),
            build_gauge(
                "waiting_shards",
                "Assigned shards that are not scored yet.",
                [
                    ({"reason": "capacity"}, health.capacity_waiting_shard_count),
                    ({"reason": "upgrade"}, health.upgrade_waiting_shard_count),
                ],
            ),
            build_gauge(
                "waiting_devices", "Devices that wait for capacity.", health.waiting_device_count
            ),
            build_counter(
                "expired_records", "Records that expired unread.", health.expired_record_count
            ),
            build_counter(
                "aborted_transactions", "Aborted transactions.", health.aborted_transaction_count
            ),
            build_counter(
                "readings",
                "Readings by outcome: used, or the reason why not.",
                label_values("outcome", monitor.reading_counts),
            ),
            build_counter(
                "dead_letters",
                "Input sent to the dead-letter topic.",
                label_values("reason", monitor.rejection_counts),
            ),
            build_counter(
                "trainer_failures",
                "Unexpected exits of this worker's trainer process.",
                health.trainer_failure_count,
            ),
        ]

    def _build_latency_histogram(self) -> Metric:
        metric = HistogramMetricFamily(
            "sensorcast_latency_seconds",
            "Time from a batch's oldest record reaching Kafka to the commit of its results.",
            labels=["pipeline"],
        )
        counts = accumulate(self._monitor.latency_counts[bound] for bound in LATENCY_BOUNDS_SECONDS)
        buckets = list(zip(map(floatToGoString, LATENCY_BOUNDS_SECONDS), counts, strict=True))
        metric.add_metric([self._monitor.config.name], buckets, self._monitor.latency_sum_seconds)
        return metric
