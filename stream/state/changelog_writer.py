"""Writes the stores' changes to one changelog per shard, from whose tail the stores are restored.

An entry patches the words that changed. A commit also has snapshots of the devices whose last
snapshots are oldest, in any group, with a third as many bytes as the patches. The tail that
includes every device's last snapshot therefore stays about four times the size of the state, and a
row's cost is independent of the context.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from stream.batches.base import IntArray
from stream.migrations.changelog_entry import CHANGELOG_ENTRY_FORMAT
from stream.state.changelog_entry import ChangelogEntry
from stream.state.changelog_reader import ChangelogReader, DeviceKey
from stream.state.store import StateStore
from stream.state.store_tracker import ShardChanges, StoreTracker

#: A higher ratio writes less for each row, and reads more for each restore.
_PATCH_BYTES_PER_SNAPSHOT_BYTE = 3
#: An entry's cost in addition to its patch, so that many small entries also trigger snapshots.
_ENTRY_OVERHEAD_BYTES = 512
#: The limit on a commit's extra snapshots while it catches up after many devices were removed.
_MAX_CATCH_UP_BYTES = 2**20

type _ChangesByGroup = defaultdict[str | None, ShardChanges]


@dataclass
class _ShardLog:
    next_sequence: int = 0
    #: By device, the sequence number of its last snapshot, oldest first.
    snapshot_sequences: OrderedDict[DeviceKey, int] = field(default_factory=OrderedDict)
    #: For a device that has moved, the group under which its last snapshot is still stored.
    previous_groups: dict[DeviceKey, str | None] = field(default_factory=dict)
    #: The bytes of snapshots that the changelog's other bytes call for, and that are not written.
    pending_snapshot_bytes: int = 0


class ChangelogWriter:
    """Listens to `stores`, one for each group. They must be empty and fully declared."""

    def __init__(
        self, stores: Mapping[str | None, StateStore], get_shard: Callable[[str], int]
    ) -> None:
        self._trackers = {group: StoreTracker(store, get_shard) for group, store in stores.items()}
        self._logs: defaultdict[int, _ShardLog] = defaultdict(_ShardLog)

    def get_shard_slots(self, group: str | None, shards: Collection[int]) -> IntArray:
        return self._trackers[group].get_shard_slots(shards)

    def collect_entries(self) -> list[tuple[int, ChangelogEntry]]:
        """Return (shard, entry) for each shard and group that has changed since the last call."""
        changes_by_shard: dict[int, _ChangesByGroup] = {}
        for group, tracker in self._trackers.items():
            for shard, changes in tracker.collect_changes().items():
                changes_by_shard.setdefault(shard, defaultdict(ShardChanges))[group] = changes
        entries = []
        for shard, by_group in sorted(changes_by_shard.items()):
            log = self._logs[shard]
            self._renew_snapshots(log, by_group)
            _remove_from_previous_groups(log, by_group)
            entries += [(shard, self._build_entry(log, *item)) for item in by_group.items()]
        return entries

    def remove_dropped_devices(self, shard: int, keys: Iterable[DeviceKey]) -> list[ChangelogEntry]:
        """Return entries that delete the snapshots of those `keys` that no store has restored."""
        log = self._logs[shard]
        changes_by_group: _ChangesByGroup = defaultdict(ShardChanges)
        for group, device in keys:
            if (group, device) not in log.snapshot_sequences:
                changes_by_group[group].removed_devices.append(device)
        return [self._build_entry(log, *item) for item in changes_by_group.items()]

    def has_capacity(self, devices: Iterable[DeviceKey]) -> bool:
        """Return whether every store has a free slot for each of its `devices`."""
        counts = Counter(group for group, _ in devices)
        stores = ((self._trackers[group].store, count) for group, count in counts.items())
        return all(count <= store.capacity - len(store) for store, count in stores)

    def restore_shard(self, shard: int, reader: ChangelogReader) -> bool:
        """Load all devices of `reader`, or none and return False if a store lacks room.

        A later entry would drop from the changelog any device that was left out.
        """
        if not self.has_capacity(keys := reader.list_devices()):
            return False
        for group, devices, records, layout in reader.iter_record_batches():
            self._trackers[group].restore_records(shard, devices, records, layout)
        for group, device in reader.previous_groups:
            self._trackers[group].require_snapshot(device)
        sequences = OrderedDict((key, reader.get_snapshot_sequence(key)) for key in keys)
        self._logs[shard] = _ShardLog(reader.next_sequence, sequences, reader.previous_groups)
        return True

    def release_shards(self, shards: Collection[int]) -> list[DeviceKey]:
        """Drop `shards` from memory but not from their changelogs, and return their devices.

        The uncollected changes of all shards are discarded.
        """
        for shard in shards:
            self._logs.pop(shard, None)
        return [
            (group, device)
            for group, tracker in self._trackers.items()
            for device in tracker.release_shards(shards)
        ]

    def _renew_snapshots(self, log: _ShardLog, changes_by_group: _ChangesByGroup) -> None:
        """Add the devices with the oldest snapshots, for as many bytes as are pending."""
        due_bytes, replaced_keys = 0, set()
        for group, changes in changes_by_group.items():
            patch_bytes = changes.patch_runs.nbytes + changes.patch_words.nbytes
            due_bytes += (patch_bytes + _ENTRY_OVERHEAD_BYTES) // _PATCH_BYTES_PER_SNAPSHOT_BYTE
            for device in changes.removed_devices + changes.snapshot_devices:
                if (key := (group, device)) in log.snapshot_sequences and key not in replaced_keys:
                    replaced_keys.add(key)
                    log.pending_snapshot_bytes += self._trackers[group].layout.record_size
        log.pending_snapshot_bytes += due_bytes
        renewed_bytes = 0
        for group, device in log.snapshot_sequences:
            if (group, device) not in replaced_keys:
                record_size = self._trackers[group].layout.record_size
                max_bytes = due_bytes + max(_MAX_CATCH_UP_BYTES, record_size)
                if renewed_bytes + record_size > min(log.pending_snapshot_bytes, max_bytes):
                    break
                renewed_bytes += record_size
                changes_by_group[group].snapshot_devices.append(device)
        else:
            # Every snapshot is new, so bytes that are still pending need no later ones.
            renewed_bytes = log.pending_snapshot_bytes
        log.pending_snapshot_bytes -= renewed_bytes

    def _build_entry(
        self, log: _ShardLog, group: str | None, changes: ShardChanges
    ) -> ChangelogEntry:
        sequence, sequences = log.next_sequence, log.snapshot_sequences
        log.next_sequence += 1
        for device in changes.removed_devices + changes.snapshot_devices:
            sequences.pop((group, device), None)
        sequences.update(((group, device), sequence) for device in changes.snapshot_devices)
        # A group that is no longer configured has only removals.
        tracker, layout, snapshots = self._trackers.get(group), None, memoryview(b"")
        if tracker and changes.snapshot_devices:
            layout, snapshots = tracker.layout, tracker.export_snapshots(changes.snapshot_devices)
        return ChangelogEntry(
            format=CHANGELOG_ENTRY_FORMAT.version,
            sequence=sequence,
            oldest_required_sequence=next(iter(sequences.values()), sequence),
            group=group,
            snapshots=snapshots,
            record_size=tracker.layout.record_size if tracker else 0,
            layout=layout,
            **vars(changes),
        )


def _remove_from_previous_groups(log: _ShardLog, changes_by_group: _ChangesByGroup) -> None:
    """Remove a moved device's old snapshot in the commit that replaces or deletes it."""
    for group, changes in list(changes_by_group.items()) if log.previous_groups else ():
        for device in changes.removed_devices + changes.snapshot_devices:
            if (group, device) in log.previous_groups:
                previous_group = log.previous_groups.pop((group, device))
                if (previous_group, device) not in log.snapshot_sequences:
                    changes_by_group[previous_group].removed_devices.append(device)
