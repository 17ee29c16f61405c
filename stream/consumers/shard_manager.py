"""Keeps the state stores consistent with the worker's shard assignment and the committed state."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec
from kafka import IsolationLevel, KafkaAdminClient, OffsetAndMetadata, TopicPartition

from stream.batches.base import IntArray
from stream.batches.readings import Labels
from stream.config import Config
from stream.config.base import MINUTE
from stream.consumers.checkpoints import PartitionOffset, ShardCheckpoint, ShardProgress, TopicIds
from stream.consumers.group_reassignment import GroupReassigner
from stream.errors import UserError
from stream.kafka import (
    EndOffsets,
    GroupMembership,
    Heartbeat,
    Message,
    OffsetCommit,
    Topics,
    create_consumer,
    fetch_end_offsets,
    get_shard,
    get_topic_name,
    read_range,
)
from stream.process.log_setup import get_group_logger
from stream.state.changelog_entry import ChangelogEntry
from stream.state.changelog_reader import ChangelogReader, DeviceKey
from stream.state.changelog_writer import ChangelogWriter
from stream.state.store import StateStore
from stream.topics.state_changelog import ShardChangelog
from stream.topics.upgrade_barrier import has_outdated_members

_logger = logging.getLogger(__name__)

#: A worker that does not complete a loop iteration for this long loses its shards.
_MAX_POLL_INTERVAL_MS = 5 * MINUTE


@dataclass
class _Shard:
    checkpoint: ShardCheckpoint
    changelog: ShardChangelog
    progress: ShardProgress
    #: Its stored devices, with their labels, if they do not fit into the stores.
    waiting_devices: dict[DeviceKey, Labels]
    #: Messages for the state topic that the next commit must include.
    pending_messages: list[Message] = field(default_factory=list)

    def append_entry(self, entry: ChangelogEntry) -> None:
        self.pending_messages += self.changelog.encode_entry(entry)
        self.checkpoint.entry_count = entry.sequence + 1
        self.checkpoint.changelog_start_offset = self.changelog.start_offset

    def pop_messages(self) -> list[Message]:
        messages, self.pending_messages = self.pending_messages, []
        return messages


def join_worker_group(config: Config) -> GroupMembership:
    """Return a member of the workers' consumer group, whose partitions are the shards."""
    topic, protocol_suffix = get_topic_name(config, "routed"), "-keyed" * config.kafka.keyed
    return GroupMembership(config, config.name, topic, _MAX_POLL_INTERVAL_MS, protocol_suffix)


class ShardManager:
    """Restores assigned shards into each group's store, and encodes changes and checkpoints."""

    def __init__(
        self,
        config: Config,
        topics: Topics,
        stores: Mapping[str | None, StateStore],
        membership: GroupMembership,
        admin: KafkaAdminClient,
    ) -> None:
        self._config, self._topics, self._admin = config, topics, admin
        self._stores, self._membership = stores, membership
        self._reassigner = GroupReassigner(config, stores)
        self.shard_count = topics.partitions[get_topic_name(config, "state")]
        self._writer = ChangelogWriter(stores, partial(get_shard, shard_count=self.shard_count))
        self._shards: dict[int, _Shard] = {}
        #: Shards that have changed since the last `begin_commit`.
        self._modified_shards: set[int] = set()
        #: Shards whose changes are in a commit that has begun and is not confirmed.
        self._committing_shards: set[int] = set()
        #: The current ids of the input topics, the routed topic and the commands topic.
        self.topic_ids: TopicIds = {}

    @property
    def owned_shards(self) -> set[int]:
        """The shards that were restored, whether they are loaded or wait for capacity."""
        return set(self._shards)

    @property
    def loaded_shards(self) -> set[int]:
        return {index for index, shard in self._shards.items() if not shard.waiting_devices}

    @property
    def input_shard_count(self) -> int:
        """The owner of shard n reads each input partition whose index is n modulo this count."""
        return self.shard_count if self._config.kafka.keyed else 1

    def get_waiting_devices(self) -> dict[int, dict[DeviceKey, Labels]]:
        """Return the devices of each shard that waits for capacity."""
        waiting_shards = self.owned_shards - self.loaded_shards
        return {shard: self._shards[shard].waiting_devices for shard in waiting_shards}

    def can_load_waiting_shard(self) -> bool:
        """Return whether evictions have freed enough slots for a shard that waits."""
        return any(map(self._writer.has_capacity, self.get_waiting_devices().values()))

    def has_outdated_peers(self) -> bool:
        return has_outdated_members(self._admin, self._config, trainers=False)

    def get_shard_slots(self, group: str | None, shards: Collection[int]) -> IntArray:
        return self._writer.get_shard_slots(group, shards)

    def get_routed_partition(self, shard: int) -> TopicPartition:
        return TopicPartition(get_topic_name(self._config, "routed"), shard)

    def fetch_committed_offsets(
        self, partitions: Iterable[TopicPartition]
    ) -> dict[TopicPartition, int | None]:
        """Return the offset at which each partition resumes, or None for its oldest record.

        The group's offset may skip input, but never rewinds: a row would be scored twice.
        """
        stored_offsets = {
            TopicPartition(topic, partition): offset
            for shard in self._shards.values()
            for topic, partition, offset in shard.progress.offsets
        }
        offsets: dict[TopicPartition, int | None] = {}
        for partition in partitions:
            progress = self._shards[self._get_reading_shard(partition)].progress
            if progress.is_recreated(partition.topic, self.topic_ids):
                _logger.warning("%s-%d was recreated. Reading from its oldest offset.", *partition)
                offsets[partition] = None
            elif committed := self._membership.fetch_committed_offset(partition):
                offsets[partition] = max(committed.offset, stored_offsets.get(partition, 0))
            else:
                offsets[partition] = stored_offsets.get(partition)
        return offsets

    def release_stale_shards(self) -> list[DeviceKey]:
        """Drop shards that were revoked, differ from their checkpoint or wait for capacity.

        Return their devices.
        """
        kept_shards = self.loaded_shards & self._membership.assigned_partitions
        current_shards = {
            shard
            for shard in kept_shards - self._modified_shards - self._committing_shards
            if self._fetch_checkpoint(shard) == self._shards[shard].checkpoint
        }
        stale_shards = self.owned_shards - current_shards
        self._modified_shards, self._committing_shards = set(), set()
        devices = [
            device for shard in stale_shards for device in self._shards.pop(shard).waiting_devices
        ]
        return devices + self._writer.release_shards(stale_shards)

    def restore_shard(
        self, shard: int, next_command_offset: int, heartbeat: Heartbeat
    ) -> ChangelogReader:
        """Load `shard` from the state topic, or let it wait if its devices do not fit.

        `next_command_offset` applies to a new shard. Return the stored records.
        """
        # Read the checkpoint first: it blocks until the previous owner's transaction has ended.
        checkpoint = self._fetch_checkpoint(shard)
        partition = TopicPartition(get_topic_name(self._config, "state"), shard)
        end = fetch_end_offsets(self._admin, [partition], IsolationLevel.READ_UNCOMMITTED)[
            partition
        ]
        changelog, reader = ShardChangelog(partition, self._topics.max_bytes), ChangelogReader()
        if end:
            start = checkpoint.changelog_start_offset if checkpoint else 0
            with create_consumer(
                self._config, max_partition_fetch_bytes=2**23, fetch_max_wait_ms=10
            ) as consumer:
                reader = changelog.read_entries(
                    read_range(consumer, partition, start, end, heartbeat)
                )
        progress = msgspec.json.decode(changelog.stored_progress or b"{}", type=ShardProgress)
        if not checkpoint and progress.checkpoint:
            checkpoint = self._decode_checkpoint(progress.checkpoint, f"topic {partition.topic}")
        checkpoint = checkpoint or ShardCheckpoint(
            shard_count=self.shard_count, next_command_offset=next_command_offset
        )
        if progress.is_recreated(get_topic_name(self._config, "commands"), self.topic_ids):
            checkpoint.next_command_offset = 0
        if not reader.is_complete or reader.next_sequence < checkpoint.entry_count:
            raise UserError(
                f"The state in {partition.topic}-{shard} is incomplete: the topic was probably "
                "deleted or truncated. Start a new pipeline under another `name`."
            )
        if dropped_count := reader.reassign_devices(self._reassigner.reassign_device):
            _logger.warning(
                "Shard %d has %d devices that no longer belong to their group, and to no other "
                "with the same channels and step. They warm up again if they match a group.",
                shard, dropped_count,
            )  # fmt: skip
        waiting_keys = [] if self._writer.restore_shard(shard, reader) else reader.list_devices()
        waiting_devices = {key: reader.get_labels(key) for key in waiting_keys}
        self._shards[shard] = _Shard(checkpoint, changelog, progress, waiting_devices)
        self._log_restore(shard, reader, len(waiting_devices))
        return reader

    def remove_dropped_devices(self, shard: int, keys: Iterable[DeviceKey]) -> None:
        """Delete with the next commit the stored state of those `keys` that were not restored."""
        self._modified_shards.add(shard)
        for entry in self._writer.remove_dropped_devices(shard, keys):
            self._shards[shard].append_entry(entry)

    def get_waiting_since(self, shard: int) -> int | None:
        return self._shards[shard].checkpoint.waiting_since

    def set_waiting_since(self, shard: int, time_ms: int | None) -> None:
        """Store with the next commit that `shard` waits from `time_ms` on, or no longer waits."""
        self._shards[shard].checkpoint.waiting_since = time_ms
        self._modified_shards.add(shard)

    def get_command_offsets(self) -> dict[int, int]:
        """Return, for each loaded shard, the offset of the next command to apply."""
        return {
            shard: self._shards[shard].checkpoint.next_command_offset
            for shard in self.loaded_shards
        }

    def advance_command_offsets(self, offset: int) -> None:
        """Record that every loaded shard has applied the commands before `offset`."""
        for shard, next_offset in self.get_command_offsets().items():
            self._shards[shard].checkpoint.next_command_offset = max(next_offset, offset)
            self._modified_shards.add(shard)

    def encode_state_changes(self) -> list[Message]:
        """Return messages for the state topic with all changes since the last call."""
        messages = []
        for index, entry in self._writer.collect_entries():
            self._modified_shards.add(index)
            self._shards[index].append_entry(entry)
            messages += self._shards[index].pop_messages()
        return messages

    def begin_commit(
        self, offsets: dict[TopicPartition, int]
    ) -> tuple[list[Message], OffsetCommit]:
        """Return what completes a commit of `offsets` and of the state changes encoded so far.

        The previous commit must have been confirmed. Later changes belong to the next one.
        """
        messages = self._encode_progress(offsets)
        self._committing_shards, self._modified_shards = self._modified_shards, set()
        return messages, self.build_offset_commit(offsets)

    def _encode_progress(self, offsets: dict[TopicPartition, int]) -> list[Message]:
        """Return a commit's last state messages, for shards whose state or `offsets` changed."""
        offsets_by_shard: dict[int, list[PartitionOffset]] = {shard: [] for shard in self._shards}
        for partition, offset in sorted(offsets.items()):
            offsets_by_shard[self._get_reading_shard(partition)].append(
                PartitionOffset(partition.topic, partition.partition, offset)
            )
        messages = []
        for index, shard in self._shards.items():
            current = offsets_by_shard[index], self.topic_ids
            stored = shard.progress.offsets, shard.progress.topic_ids
            if index in self._modified_shards or current != stored:
                self._modified_shards.add(index)
                shard.checkpoint.revision += 1
                shard.progress = ShardProgress(msgspec.to_builtins(shard.checkpoint), *current)
                value = msgspec.json.encode(shard.progress)
                messages += [*shard.pop_messages(), shard.changelog.encode_progress(value)]
        return messages

    def build_offset_commit(self, offsets: dict[TopicPartition, int]) -> OffsetCommit:
        """Return `offsets` with each shard's checkpoint attached to its routed partition."""
        metadata = {
            self.get_routed_partition(index): msgspec.json.encode(shard.checkpoint).decode()
            for index, shard in self._shards.items()
        }
        offsets_with_metadata = {
            partition: OffsetAndMetadata(offset, metadata.get(partition, ""))
            for partition, offset in offsets.items()
        }
        return OffsetCommit(offsets_with_metadata, self._membership.group_metadata)

    def confirm_commit(self, end_offsets: EndOffsets) -> None:
        """Record that the commit of the last `begin_commit` has succeeded."""
        for changelog in (self._shards[shard].changelog for shard in self._committing_shards):
            changelog.end_offset = end_offsets[changelog.partition]
        self._committing_shards = set()

    def _get_reading_shard(self, partition: TopicPartition) -> int:
        """Return the shard whose owner reads an input partition or a routed partition."""
        is_routed = partition == self.get_routed_partition(partition.partition)
        return int(
            partition.partition % (self.shard_count if is_routed else self.input_shard_count)
        )

    def _fetch_checkpoint(self, shard: int) -> ShardCheckpoint | None:
        """Return the checkpoint, or None if `shard` is new or its offsets expired or were reset."""
        committed = self._membership.fetch_committed_offset(self.get_routed_partition(shard))
        if not committed or not committed.metadata:
            return None
        document = msgspec.json.decode(committed.metadata, type=dict)
        return self._decode_checkpoint(document, f"consumer group {self._config.name}")

    def _decode_checkpoint(self, document: dict[str, object], source: str) -> ShardCheckpoint:
        checkpoint = ShardCheckpoint.from_document(document, source)
        if checkpoint.shard_count != self.shard_count:
            raise UserError(
                f"The state was stored in {checkpoint.shard_count} shards, but its topics now have "
                f"{self.shard_count} partitions. The shard count is fixed at the first start. "
                "Start a new pipeline under another `name`."
            )
        return checkpoint

    def _log_restore(self, shard: int, reader: ChangelogReader, waiting_count: int) -> None:
        for group, layout in reader.group_devices():
            if changes := self._stores[group].get_layout().describe_changes(layout):
                summary = "; ".join(f"{key}: {', '.join(names)}" for key, names in changes.items())
                get_group_logger(_logger, group).info(
                    "Shard %d was stored under a different config (%s).", shard, summary
                )
        if waiting_count:
            _logger.error(
                "Shard %d waits: it has %d devices, and this worker has capacity for %s more. "
                "Raise devices.max or devices.memory, or start more workers.",
                shard, waiting_count, ", ".join(
                    f"{store.capacity - len(store)}" + (f" in {group}" if group else "")
                    for group, store in self._stores.items()
                ),
            )  # fmt: skip
