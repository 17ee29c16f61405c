"""Follows one store's devices between commits: their shards, and how each has changed."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from stream.batches.base import IntArray, NameArray
from stream.state.change_tracker import ChangeTracker
from stream.state.record_layout import RecordBytes, RecordLayout
from stream.state.store import StateStore

_NO_BYTES = memoryview(b"")


@dataclass
class ShardChanges:
    """The changes of one store's devices in one shard. The fields are `ChangelogEntry`'s."""

    removed_devices: list[str] = field(default_factory=list)
    patched_devices: list[str] = field(default_factory=list)
    patch_runs: memoryview = _NO_BYTES
    patch_words: memoryview = _NO_BYTES
    snapshot_devices: list[str] = field(default_factory=list)


class StoreTracker:
    """Listens to `store`, which must be empty and have all its state groups declared."""

    def __init__(self, store: StateStore, get_shard: Callable[[str], int]) -> None:
        self.store, self._get_shard, self._tracker = store, get_shard, ChangeTracker(store)
        self.layout = self._tracker.layout
        self._shard_by_slot = np.zeros(store.capacity, np.int64)
        self._is_tracked = np.zeros(store.capacity, bool)
        #: By slot: the changelog has no snapshot in the current layout to which a patch applies.
        self._needs_snapshot = np.zeros(store.capacity, bool)
        #: The devices that were in the tracked slots when tracking began.
        self._tracked_devices: list[NameArray] = []
        store.add_modify_listener(self._track_slots)
        store.add_admit_listener(self._register_new_slots)

    def get_shard_slots(self, shards: Collection[int]) -> IntArray:
        slots = self.store.get_occupied_slots()
        return slots[np.isin(self._shard_by_slot[slots], list(shards))]

    def collect_changes(self) -> dict[int, ShardChanges]:
        """Return the changes since the last call, for each shard that has any."""
        if not self._tracked_devices:
            return {}
        slots, old_devices = self._tracker.take_snapshot(), np.concatenate(self._tracked_devices)
        self._is_tracked[slots], self._tracked_devices = False, []
        devices = self.store.device_names[slots]
        removed_by_shard = defaultdict(list)
        for device in old_devices[old_devices != devices]:
            if device is not None:
                removed_by_shard[self._get_shard(device)].append(device)
        shards = np.where(np.equal(devices, np.array(None)), -1, self._shard_by_slot[slots])
        needs_snapshot, changes = self._needs_snapshot[slots], {}
        for shard in {*shards.tolist(), *removed_by_shard} - {-1}:
            rows = np.flatnonzero((shards == shard) & ~needs_snapshot)
            runs, words = self._tracker.compute_patch(rows, slots[rows])
            snapshot_devices = devices[(shards == shard) & needs_snapshot].tolist()
            if len(runs) or snapshot_devices or removed_by_shard[shard]:
                changes[shard] = ShardChanges(
                    removed_by_shard[shard], devices[rows].tolist(), runs.view(np.uint8).data,
                    words.data, snapshot_devices,
                )  # fmt: skip
        return changes

    def export_snapshots(self, devices: list[str]) -> memoryview:
        """Return the concatenated records of `devices`, to which later patches apply."""
        slots = self.store.find_slots(devices)
        self._needs_snapshot[slots] = False
        return self._tracker.export_records(slots).reshape(-1).data

    def restore_records(
        self, shard: int, devices: list[str], records: RecordBytes, layout: RecordLayout
    ) -> None:
        slots = self.store.restore_records(devices, records, layout)
        self._shard_by_slot[slots] = shard
        self._needs_snapshot[slots] = layout != self.layout

    def require_snapshot(self, device: str) -> None:
        """Store the next change of `device` as a snapshot, not as a patch."""
        self._needs_snapshot[self.store.find_slots([device])] = True

    def release_shards(self, shards: Collection[int]) -> list[str]:
        """Free and return the devices of `shards`, and discard the changes of all shards."""
        self._is_tracked[self._tracker.take_snapshot()], self._tracked_devices = False, []
        return self.store.release_slots(self.get_shard_slots(shards))

    def _track_slots(self, slots: IntArray) -> None:
        slots = np.unique(slots[~self._is_tracked[slots]])
        if len(slots):
            self._is_tracked[slots] = True
            self._tracked_devices.append(self.store.device_names[slots])
            self._tracker.track_slots(slots)

    def _register_new_slots(self, slots: IntArray) -> None:
        self._track_slots(slots)
        self._needs_snapshot[slots] = True
        self._shard_by_slot[slots] = list(map(self._get_shard, self.store.device_names[slots]))
