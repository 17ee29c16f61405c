"""Rebuilds one shard's records from its changelog."""

from collections.abc import Callable, Iterator
from copy import copy
from itertools import batched
from typing import NamedTuple

import numpy as np

from stream.batches.readings import Labels
from stream.state.changelog_entry import ChangelogEntry
from stream.state.device_labels import read_stored_labels
from stream.state.diff_kernels import PatchRun, apply_patch
from stream.state.record_layout import WORD_BYTES, RecordBytes, RecordLayout

#: The approximate size of a batch of `iter_record_batches`.
_BATCH_BYTES = 2**23

#: A group's name and a device id. The same id in two groups is two devices.
type DeviceKey = tuple[str | None, str]


class _Snapshot(NamedTuple):
    #: The sequence number of the entry that contained it.
    sequence: int
    layout: RecordLayout
    #: In bytes from the start of `ChangelogReader._records`.
    offset: int


class ChangelogReader:
    """Applies entries in order. Those before `oldest_required_sequence` may be missing."""

    def __init__(self) -> None:
        #: The distinct layouts of the snapshots. Each maps to itself, to share one instance.
        self._layouts: dict[RecordLayout, RecordLayout] = {}
        self.oldest_required_sequence = self.next_sequence = 0
        self._records = bytearray()
        #: Each device's last snapshot, oldest first.
        self._snapshots: dict[DeviceKey, _Snapshot] = {}
        #: For each device that `reassign_devices` has moved, the group that it was stored in.
        self.previous_groups: dict[DeviceKey, str | None] = {}
        #: The snapshots that `reassign_devices` has dropped, by their stored key.
        self._dropped_snapshots: dict[DeviceKey, _Snapshot] = {}
        #: No entry is missing from this sequence number on.
        self._contiguous_from = 0

    @property
    def is_complete(self) -> bool:
        """Whether every required entry was applied."""
        return self._contiguous_from <= self.oldest_required_sequence

    def apply_entry(self, entry: ChangelogEntry) -> None:
        if entry.sequence != self.next_sequence:
            self._contiguous_from = entry.sequence
        self.oldest_required_sequence = entry.oldest_required_sequence
        self.next_sequence = entry.sequence + 1
        for device in entry.removed_devices:
            self._snapshots.pop((entry.group, device), None)
        self._apply_patch(entry)
        if entry.layout:
            layout, size = self._layouts.setdefault(entry.layout, entry.layout), entry.record_size
            for index, device in enumerate(entry.snapshot_devices):
                old = self._snapshots.pop((entry.group, device), None)
                start = old.offset if old and old.layout.record_size == size else len(self._records)
                record = entry.snapshots[index * size : (index + 1) * size]
                self._records[start : start + size] = record
                self._snapshots[entry.group, device] = _Snapshot(entry.sequence, layout, start)

    def get_snapshot_sequence(self, key: DeviceKey) -> int:
        """Return the sequence number of the entry with the device's last snapshot."""
        return self._snapshots[key].sequence

    def get_labels(self, key: DeviceKey) -> Labels:
        _, layout, offset = self._snapshots[key]
        return read_stored_labels(layout, memoryview(self._records)[offset:])

    def list_devices(self) -> list[DeviceKey]:
        """Return the stored devices, in order of snapshot."""
        return [
            key
            for key, snapshot in self._snapshots.items()
            if snapshot.sequence >= self.oldest_required_sequence
        ]

    def reassign_devices(
        self, reassign: Callable[[DeviceKey, Labels, RecordLayout], DeviceKey | None]
    ) -> int:
        """Give each device the key that `reassign` returns. Return the number of dropped devices.

        Call it after the last entry. Of two devices with one new key, the newer snapshot is kept.
        """
        snapshots: dict[DeviceKey, _Snapshot] = {}
        for key in (keys := self.list_devices()):
            if new_key := reassign(key, self.get_labels(key), self._snapshots[key].layout):
                snapshots.pop(new_key, None)
                snapshots[new_key] = self._snapshots[key]
                if new_key != key:
                    self.previous_groups[new_key] = key[0]
        kept_offsets = {snapshot.offset for snapshot in snapshots.values()}
        self._dropped_snapshots = {
            key: self._snapshots[key]
            for key in keys
            if self._snapshots[key].offset not in kept_offsets
        }
        self._snapshots = snapshots
        return len(self._dropped_snapshots)

    def select_devices(self, group: str | None, devices: list[str]) -> ChangelogReader:
        """Return a read-only view that has only `devices` of `group`."""
        return self._create_view({(group, name): self._snapshots[group, name] for name in devices})

    def select_dropped_devices(self) -> ChangelogReader:
        """Return a read-only view of the devices that `reassign_devices` has dropped."""
        return self._create_view(self._dropped_snapshots)

    def group_devices(self) -> dict[tuple[str | None, RecordLayout], list[str]]:
        """Return the stored devices by their group and layout."""
        devices_by_id: dict[tuple[str | None, int], list[str]] = {}
        # Layouts are shared instances, and slow to hash.
        for group, device in self.list_devices():
            layout_id = id(self._snapshots[group, device].layout)
            devices_by_id.setdefault((group, layout_id), []).append(device)
        return {
            (group, self._snapshots[group, devices[0]].layout): devices
            for (group, _), devices in devices_by_id.items()
        }

    def iter_record_batches(
        self,
    ) -> Iterator[tuple[str | None, list[str], RecordBytes, RecordLayout]]:
        """Yield a group, a batch of its devices, their records and the layout of those."""
        buffer = np.frombuffer(self._records, np.uint8)
        for (group, layout), devices in self.group_devices().items():
            for batch in batched(devices, _BATCH_BYTES // layout.record_size + 1, strict=False):
                offsets = (self._snapshots[group, device].offset for device in batch)
                records = [buffer[offset : offset + layout.record_size] for offset in offsets]
                yield group, list(batch), np.stack(records), layout

    def _create_view(self, snapshots: dict[DeviceKey, _Snapshot]) -> ChangelogReader:
        view = copy(self)
        view._snapshots = snapshots
        return view

    def _apply_patch(self, entry: ChangelogEntry) -> None:
        keys = ((entry.group, device) for device in entry.patched_devices)
        record_starts = [
            snapshot.offset // WORD_BYTES
            if snapshot and snapshot.layout.record_size == entry.record_size
            else -1
            for snapshot in map(self._snapshots.get, keys)
        ]
        apply_patch(
            np.frombuffer(self._records, np.uint64),
            np.array(record_starts, np.int64),
            np.frombuffer(entry.patch_runs, PatchRun.dtype).copy(),
            np.frombuffer(entry.patch_words, np.uint64).copy(),
        )
