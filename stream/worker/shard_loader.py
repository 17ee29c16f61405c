"""Restores a worker's assigned shards, and reports those that have to wait."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stream.batches.alerts import Alert, AlertKind, compute_incident_id
from stream.batches.readings import Labels
from stream.clock import get_wall_clock_ms
from stream.consumers.batch_sizer import MAX_TRANSACTION_BYTES
from stream.consumers.shard_manager import ShardManager
from stream.kafka import GroupMembership
from stream.process.memory import trim_heap
from stream.state.changelog_reader import DeviceKey
from stream.worker.orphaned_incidents import resolve_orphaned_incidents
from stream.worker.served_group import ServedGroup

_logger = logging.getLogger(__name__)

_UPGRADE_POLL_SECONDS = 0.2
_WAITING_KIND: AlertKind = "unscored"
_OPENED_SUMMARY = (
    "Not scored: its worker has no capacity for it. Its state and readings wait in Kafka. "
    "Start more workers, or raise devices.max or devices.memory."
)
_RESOLVED_SUMMARY = "A worker has capacity for it, and scores the readings that waited."


@dataclass
class ShardLoader:
    """Brings `manager`, and so every group's devices, in line with the worker's assignment."""

    manager: ShardManager
    membership: GroupMembership
    groups: Mapping[str | None, ServedGroup]
    #: Takes fields of `WorkerHealth` as keywords.
    heartbeat: Callable[..., None]
    #: By shard, the `resolved` alerts of incidents that its last restore did not keep.
    _orphaned_alerts: dict[int, list[Alert]] = field(default_factory=dict)

    def wait_for_upgrade(self) -> None:
        """Hold the assigned shards unread while a worker of release 0.1 is in the group.

        That worker then reads no newer format, and inherits no shard beyond its usual share.
        """
        self.membership.complete_rebalance(self.heartbeat)
        if self.manager.has_outdated_peers():
            _logger.warning("Waiting until the workers of release 0.1 have stopped.")
            while self.manager.has_outdated_peers():
                # Reported as ready, so that a rolling update goes on to the next worker.
                shard_count = len(self.membership.assigned_partitions)
                self.heartbeat(is_ready=True, upgrade_waiting_shard_count=shard_count)
                time.sleep(_UPGRADE_POLL_SECONDS)
                self.membership.complete_rebalance(self.heartbeat)
            self.heartbeat(upgrade_waiting_shard_count=0)

    def load_assigned_shards(self, next_command_offset: int) -> None:
        """Release the shards that are stale, and restore those that are missing."""
        manager = self.manager
        self.membership.complete_rebalance(self.heartbeat)
        self._release_stale_shards()
        while missing_shards := self.membership.assigned_partitions - manager.owned_shards:
            shard = min(missing_shards)
            self._restore_shard(shard, next_command_offset)
            for group in self.groups.values():
                slots, pipeline = manager.get_shard_slots(group.name, [shard]), group.pipeline
                if len(slots) * group.store.bytes_per_device > MAX_TRANSACTION_BYTES // 8:
                    trim_heap()
                group.monitor.restore_devices(
                    group.store.device_names[slots].tolist(),
                    pipeline.get_open_incidents(slots),
                    pipeline.get_device_labels(slots),
                )
            if self.membership.complete_rebalance(self.heartbeat):
                self._release_stale_shards()
        waiting_devices = manager.get_waiting_devices()
        self.heartbeat(
            is_ready=True,
            partition_count=len(manager.loaded_shards),
            capacity_waiting_shard_count=len(waiting_devices),
            waiting_device_count=sum(map(len, waiting_devices.values())),
        )
        _logger.info(
            "Assigned shards %s of %d, with %d devices",
            sorted(manager.owned_shards), manager.shard_count,
            sum(len(group.store) for group in self.groups.values()),
        )  # fmt: skip

    def update_waiting_incidents(self) -> dict[str | None, list[Alert]]:
        """Return by group the alerts that loading has caused. Commit them next.

        They report shards that started or ceased to wait, and incidents that were not restored.
        """
        manager, alerts, restored_alerts, now = self.manager, [], [], get_wall_clock_ms()
        waiting_devices = manager.get_waiting_devices()
        for shard in manager.owned_shards:
            devices, start_time = waiting_devices.get(shard), manager.get_waiting_since(shard)
            if devices and start_time:
                restored_alerts += _build_alerts(devices, start_time)
            elif devices:
                manager.set_waiting_since(shard, now)
                alerts += _build_alerts(devices, now)
            elif start_time:
                manager.set_waiting_since(shard, None)
                alerts += _build_alerts(self._get_loaded_devices(shard), start_time, now)
            if orphaned_alerts := self._orphaned_alerts.pop(shard, []):
                keys = dict.fromkeys((alert.group, alert.device) for alert in orphaned_alerts)
                manager.remove_dropped_devices(shard, keys)
                alerts += orphaned_alerts
        for name, group_alerts in self._split_by_group(restored_alerts).items():
            self.groups[name].monitor.restore_devices([], group_alerts)
        return self._split_by_group(alerts)

    def _restore_shard(self, shard: int, next_command_offset: int) -> None:
        reader = self.manager.restore_shard(shard, next_command_offset, self.heartbeat)
        pipelines = {name: group.pipeline for name, group in self.groups.items()}
        self._orphaned_alerts[shard] = (
            resolve_orphaned_incidents(reader, pipelines, get_wall_clock_ms())
            if shard in self.manager.loaded_shards
            else []
        )

    def _split_by_group(self, alerts: list[Alert]) -> dict[str | None, list[Alert]]:
        """The first group sends the alerts of groups that are no longer configured."""
        alerts_by_group: dict[str | None, list[Alert]] = {}
        for alert in alerts:
            name = alert.group if alert.group in self.groups else next(iter(self.groups))
            alerts_by_group.setdefault(name, []).append(alert)
        return alerts_by_group

    def _release_stale_shards(self) -> None:
        keys = self.manager.release_stale_shards()
        for group in self.groups.values():
            group.monitor.release_devices([device for name, device in keys if name == group.name])

    def _get_loaded_devices(self, shard: int) -> dict[DeviceKey, Labels]:
        devices = {}
        for name, group in self.groups.items():
            slots = self.manager.get_shard_slots(name, [shard])
            keys = ((name, device) for device in group.store.device_names[slots])
            devices.update(dict(zip(keys, group.pipeline.get_device_labels(slots), strict=True)))
        return devices


def _build_alerts(
    devices: Mapping[DeviceKey, Labels], start_time: int, end_time: int | None = None
) -> list[Alert]:
    """Return an `opened` alert for each waiting device or, with `end_time`, a `resolved` one."""
    return [
        Alert(
            id=compute_incident_id(_WAITING_KIND, device, start_time, "capacity"),
            event="resolved" if end_time else "opened",
            kind=_WAITING_KIND,
            device=device,
            time=end_time or start_time,
            started=start_time,
            summary=_RESOLVED_SUMMARY if end_time else _OPENED_SUMMARY,
            group=group,
            labels=labels,
        )
        for (group, device), labels in devices.items()
    ]
