"""A small store with every kind of field, and a changelog that is log_bytes in memory."""

import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from stream.config import Config
from stream.state.changelog_entry import ChangelogEntry
from stream.state.changelog_reader import ChangelogReader
from stream.state.changelog_writer import ChangelogWriter
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

SHARD_COUNT = 2


class LevelArrays(NamedTuple):
    mean: Any
    seen: Any
    pairs: Any


class RingArrays(NamedTuple):
    count: Any
    values: Any


class ExampleStore:
    def __init__(self, channels="abc", length=5, compatibility_key="", logs=None, **settings):
        self.store = StateStore(Config.from_settings({"channels": list(channels), **settings}))
        self.ring = self.store.declare_group(
            "ring_buffer",
            RingArrays,
            count=StateField((), np.int64),
            values=StateField((length, CHANNEL_AXIS), np.float32, np.nan, "count"),
        )
        self.levels = self.store.declare_group(
            "levels",
            LevelArrays,
            compatibility_key,
            mean=StateField((CHANNEL_AXIS,), fill=-1),
            seen=StateField((CHANNEL_AXIS,), bool),
            pairs=StateField((CHANNEL_AXIS, CHANNEL_AXIS), np.float32),
        )
        self.writer = ChangelogWriter(
            {None: self.store}, lambda name: zlib.crc32(name.encode()) % SHARD_COUNT
        )
        self.logs = defaultdict(list, {shard: list(log) for shard, log in (logs or {}).items()})
        self.waiting_devices = []
        for shard, log in self.logs.items():
            reader = ChangelogReader()
            for data in log:
                reader.apply_entry(ChangelogEntry.from_bytes(data))
            assert reader.is_complete
            if not self.writer.restore_shard(shard, reader):
                self.waiting_devices += [device for _, device in reader.list_devices()]

    def write_rows(self, device, row_count):
        (slot,) = slots = self.store.admit_devices([device])
        self.store.mark_modified(slots)
        ring, levels = self.ring.arrays, self.levels.arrays
        for _ in range(row_count):
            row = np.array([ord(name) for name in self.store.channel_names]) * (
                ring.count[slot] + 1.0
            )
            ring.values[slot, ring.count[slot] % ring.values.shape[1]] = row
            ring.count[slot] += 1
            levels.mean[slot], levels.pairs[slot] = row, np.subtract.outer(row, 2 * row)
            levels.seen[slot, ring.count[slot] % len(row)] ^= True

    def remove_device(self, device):
        slots = self.store.find_slots([device])
        self.store.evict_slots(slots[slots >= 0])

    def commit_changes(self, escapes_compaction=lambda: False):
        """Append an entry per changed shard, compact the logs, and return the bytes appended."""
        written_bytes = 0
        for shard, entry in self.writer.collect_entries():
            self.logs[shard] = [
                data for data in self.logs[shard]
                if ChangelogEntry.from_bytes(data).sequence >= entry.oldest_required_sequence
                or escapes_compaction()
            ] + [entry.to_bytes()]  # fmt: skip
            written_bytes += len(self.logs[shard][-1])
        return written_bytes

    def get_records(self):
        slots = self.store.get_occupied_slots()
        return dict(
            zip(
                self.store.device_names[slots],
                map(bytes, self.store.export_records(slots)),
                strict=True,
            )
        )

    def get_fields(self, device):
        (slot,) = self.store.find_slots([device])
        arrays = self.ring.arrays._asdict() | self.levels.arrays._asdict()
        return {name: array[slot] for name, array in arrays.items()}
