"""The state of a worker and its groups, as shown by `/metrics` and the live page."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from stream.batches.readings import InputStatistics
from stream.config import Config
from stream.config.base import MINUTE
from stream.monitor.group_monitor import GroupMonitor
from stream.monitor.rejected_devices import RejectedDeviceTracker

#: The worker is stalled after this time without a heartbeat.
_HEARTBEAT_TIMEOUT_MS = 5 * MINUTE
#: Upper bounds of the latency histogram's buckets.
LATENCY_BOUNDS_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, float("inf"))


@dataclass
class WorkerHealth:
    """The state that the worker loop reports about itself."""

    #: Wall-clock time of the last heartbeat, in epoch milliseconds.
    heartbeat_time: int
    is_ready: bool = False
    is_caught_up: bool = True
    lag_records: int = 0
    partition_count: int = 0
    #: Assigned shards that are not scored, by cause, and the devices of those that lack capacity.
    capacity_waiting_shard_count: int = 0
    upgrade_waiting_shard_count: int = 0
    waiting_device_count: int = 0
    expired_record_count: int = 0
    aborted_transaction_count: int = 0
    trainer_failure_count: int = 0


class Monitor:
    """Aggregates the events of a worker. `groups` aggregates the results of its pipelines.

    The pipelines' thread calls the methods. Other threads read the attributes while holding `lock`.
    """

    def __init__(self, config: Config, clock: Callable[[], int]) -> None:
        """`clock` returns wall-clock time in epoch milliseconds."""
        self.config, self.clock, self.lock = config, clock, threading.RLock()
        self.health = WorkerHealth(clock())
        group_configs = config.resolve_groups()
        #: By group name. Without `groups`, the only key is None.
        self.groups = {
            name: GroupMonitor(self, group_config, len(group_configs))
            for name, group_config in group_configs.items()
        }
        #: Readings by outcome, and dead letters by reason.
        self.reading_counts: Counter[str] = Counter(used=0)
        self.rejection_counts: Counter[str] = Counter()
        self.rejected_devices = RejectedDeviceTracker(
            max(group_config.step_ms for group_config in group_configs.values())
        )
        #: Commits by the upper bound of their latency bucket.
        self.latency_counts: Counter[float] = Counter()
        self.latency_sum_seconds = 0.0

    @property
    def is_stalled(self) -> bool:
        return self.clock() - self.health.heartbeat_time > _HEARTBEAT_TIMEOUT_MS

    @property
    def has_network(self) -> bool:
        """Whether every group serves a network."""
        return all(group.has_network for group in self.groups.values())

    @property
    def row_count(self) -> int:
        return sum(group.row_count for group in self.groups.values())

    def record_latency(self, seconds: float) -> None:
        """Record the time from a batch's oldest record reaching Kafka to its commit."""
        with self.lock:
            bound = next(bound for bound in LATENCY_BOUNDS_SECONDS if seconds <= bound)
            self.latency_counts[bound] += 1
            self.latency_sum_seconds += max(seconds, 0)

    def record_input_statistics(self, statistics: InputStatistics) -> None:
        """Add `statistics`. Call it for those that no results contain, such as the decoder's."""
        with self.lock:
            self.reading_counts.update(statistics.reading_counts)
            self.rejection_counts.update(rejection.reason for rejection in statistics.rejections)
            self.rejected_devices.record_rejections(statistics.rejections, self.clock())

    def record_heartbeat(self, **health_fields: Any) -> None:
        """Record that the worker loop is alive, and set the given fields of `WorkerHealth`.

        It calls each group's `get_recent_rows`, so once that is set, only the pipelines' thread
        may send heartbeats.
        """
        with self.lock:
            self.health = replace(self.health, **health_fields, heartbeat_time=self.clock())
            for group in self.groups.values():
                if health_fields.get("is_caught_up"):
                    group.incidents.export_deferred_incidents(self.clock())
                group.backfill_rows()

    def record_aborted_transaction(self) -> None:
        with self.lock:
            self.health.aborted_transaction_count += 1

    def record_expired_records(self, count: int) -> None:
        with self.lock:
            self.health.expired_record_count += count

    def record_trainer_failure(self) -> None:
        with self.lock:
            self.health.trainer_failure_count += 1

    @contextmanager
    def track_delivery(self) -> Iterator[None]:
        """Wrap a scrape or a push. Only one that succeeds counts towards `metrics.hold`."""
        start_time = self.clock()
        yield
        with self.lock:
            for group in self.groups.values():
                group.incidents.record_delivery(start_time)
