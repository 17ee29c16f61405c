"""What a commit stores about a shard besides its devices: its checkpoint and its offsets."""

from typing import Any, NamedTuple

import msgspec

from stream.migrations.checkpoint import CHECKPOINT_FORMAT

#: The unique id of each topic, by name. A recreated topic has a new one.
type TopicIds = dict[str, str]


class ShardCheckpoint(msgspec.Struct, kw_only=True):
    """Committed as the metadata of a shard's offset in the routed topic."""

    format: int = CHECKPOINT_FORMAT.version
    shard_count: int
    #: The number of commits that have written to the shard's partition of the state topic.
    revision: int = 0
    #: The number of changelog entries ever written.
    entry_count: int = 0
    #: The offset in the state topic from which the shard can be restored.
    changelog_start_offset: int = 0
    next_command_offset: int
    #: The start of the incidents that report the shard's wait for capacity, or None.
    waiting_since: int | None = None

    @staticmethod
    def from_document(document: dict[str, Any], source: str) -> ShardCheckpoint:
        # Without its stored version, the checkpoint is committed again under the current one.
        version = document.pop("format", 1)
        return msgspec.convert(
            CHECKPOINT_FORMAT.migrate_document(document, version, source), ShardCheckpoint
        )


class PartitionOffset(NamedTuple):
    topic: str
    partition: int
    offset: int


class ShardProgress(msgspec.Struct):
    """A copy in the state topic of what the group commits, because group offsets can be lost."""

    #: A `ShardCheckpoint`, which `ShardCheckpoint.from_document` migrates.
    checkpoint: dict[str, Any] = msgspec.field(default_factory=dict)
    #: Of the shard's routed partition, and of the input partitions that its owner reads.
    offsets: list[PartitionOffset] = msgspec.field(default_factory=list)
    #: Of the topics that `offsets` and the checkpoint's command offset refer to.
    topic_ids: dict[str, str] = msgspec.field(default_factory=dict)

    def is_recreated(self, topic: str, current_ids: TopicIds) -> bool:
        """Return whether `topic` had another id when this was stored."""
        stored_id, current_id = self.topic_ids.get(topic), current_ids.get(topic)
        return bool(stored_id and current_id and stored_id != current_id)
