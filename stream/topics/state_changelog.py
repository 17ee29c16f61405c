"""Stores one shard's changelog in one partition of the compacted state topic."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from kafka import TopicPartition
from kafka.consumer.fetcher import ConsumerRecord

from stream.errors import UserError
from stream.kafka import Message, split_chunks
from stream.state.changelog_entry import ChangelogEntry
from stream.state.changelog_reader import ChangelogReader

#: The key of the one message that is not a chunk of an entry.
_PROGRESS_KEY = b"progress"


class _EntryLocation(NamedTuple):
    sequence: int
    chunk_count: int
    #: A lower bound on the offset of the entry's first chunk.
    min_offset: int

    @property
    def keys(self) -> list[bytes]:
        return [
            b"%d/%d/%d" % (self.sequence, chunk_index, self.chunk_count)
            for chunk_index in range(self.chunk_count)
        ]


class ShardChangelog:
    """Converts changelog entries to and from messages keyed `<sequence>/<chunk index>/<count>`."""

    def __init__(self, partition: TopicPartition, max_bytes: int) -> None:
        self.partition, self._max_bytes = partition, max_bytes
        #: The entries that a restore still requires, oldest first.
        self._live_entries: deque[_EntryLocation] = deque()
        #: A lower bound on the offset of the next message.
        self.end_offset = 0
        #: The last value of `encode_progress` that `read_entries` has read.
        self.stored_progress: bytes | None = None

    @property
    def start_offset(self) -> int:
        """The offset at which a restore can start, so that it does not depend on compaction."""
        return self._live_entries[0].min_offset if self._live_entries else 0

    def encode_entry(self, entry: ChangelogEntry) -> list[Message]:
        """Return the chunks of `entry`, and tombstones for the entries that it supersedes."""
        chunks = split_chunks(entry.to_bytes(), self._max_bytes)
        self._live_entries.append(_EntryLocation(entry.sequence, len(chunks), self.end_offset))
        topic, partition = self.partition
        messages = [
            Message(topic, partition, key, chunk)
            for key, chunk in zip(self._live_entries[-1].keys, chunks, strict=True)
        ]
        expired_keys = self._expire_entries(entry.oldest_required_sequence)
        return messages + [Message(topic, partition, key, None) for key in expired_keys]

    def encode_progress(self, value: bytes) -> Message:
        """Return a message with the shard's offsets. Write it after each commit's entries."""
        return Message(self.partition.topic, self.partition.partition, _PROGRESS_KEY, value)

    def read_entries(self, records: Iterable[ConsumerRecord]) -> ChangelogReader:
        """Return a reader to which every complete entry in `records` has been applied."""
        reader = ChangelogReader()
        chunks: dict[tuple[int, int], ConsumerRecord] = {}
        for record in records:
            self.end_offset = record.offset + 1
            if record.value is None:
                continue
            if record.key == _PROGRESS_KEY:
                self.stored_progress = record.value
                continue
            try:
                sequence, chunk_index, chunk_count = map(int, (record.key or b"").split(b"/"))
            except ValueError:
                raise UserError(
                    f"Topic {self.partition.topic} contains messages that are not sensorcast "
                    "state. Choose another `name`."
                ) from None
            if chunk_index == 0:
                chunks = {}
            chunks[sequence, chunk_index] = record
            is_last_chunk = chunk_index == chunk_count - 1
            # Compaction or the start offset may have removed chunks of a superseded entry.
            if is_last_chunk and all((sequence, index) in chunks for index in range(chunk_count)):
                data = b"".join(chunks[sequence, index].value for index in range(chunk_count))
                reader.apply_entry(ChangelogEntry.from_bytes(data))
                self._live_entries.append(
                    _EntryLocation(sequence, chunk_count, chunks[sequence, 0].offset)
                )
                self._expire_entries(reader.oldest_required_sequence)
        return reader

    def _expire_entries(self, oldest_required_sequence: int) -> list[bytes]:
        """Drop the entries before `oldest_required_sequence`, and return their message keys."""
        keys = []
        while self._live_entries and self._live_entries[0].sequence < oldest_required_sequence:
            keys += self._live_entries.popleft().keys
        return keys
