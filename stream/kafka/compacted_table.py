"""A key-value view of a compacted single-partition topic, for values of any size."""

import logging
import struct
from collections.abc import Iterable
from typing import NamedTuple

from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import ConsumerRecord

from stream.kafka.messages import Message, split_chunks
from stream.kafka.partition_reader import Heartbeat, read_range
from stream.migrations.table import TABLE_FORMAT

_logger = logging.getLogger(__name__)

#: Precedes chunk 0 of a value: the format version and the chunk count.
_HEADER = struct.Struct("<BI")


class _TableEntry(NamedTuple):
    offset: int
    format_version: int
    chunk_count: int


class CompactedTable:
    """Maps names to values, each stored as chunks under the keys `<chunk index>/<name>`.

    The `encode_*` methods only return messages. The view changes when those are read back.
    """

    _stored_format = TABLE_FORMAT

    def __init__(self, topic: str, max_bytes: int) -> None:
        self.partition, self._max_bytes = TopicPartition(topic, 0), max_bytes
        #: By name, oldest first.
        self._entries: dict[str, _TableEntry] = {}
        self._chunks: dict[bytes, bytes] = {}
        self.next_offset = 0

    def load_records(
        self,
        consumer: KafkaConsumer,
        heartbeat: Heartbeat = lambda: None,
        end_offset: int | None = None,
    ) -> None:
        """Read from `next_offset` to `end_offset`, or to the end of the committed records."""
        self.apply_records(
            read_range(consumer, self.partition, self.next_offset, end_offset, heartbeat)
        )

    def apply_records(self, records: Iterable[ConsumerRecord]) -> None:
        for record in records:
            self.next_offset, key, value = record.offset + 1, record.key or b"", record.value
            chunk_index, _, name = key.decode(errors="replace").partition("/")
            self._chunks.pop(key, None)
            if chunk_index == "0":
                self._entries.pop(name, None)
            if value is None:
                continue
            if chunk_index != "0":
                self._chunks[key] = value
            elif len(value) >= _HEADER.size and 1 <= value[0] <= self._stored_format.version:
                self._chunks[key] = value[_HEADER.size :]
                self._entries[name] = _TableEntry(record.offset, *_HEADER.unpack_from(value))
                self._on_value_read(name)
            else:
                _logger.warning("Skipped entry %r in topic %s: unknown format.", name, record.topic)

    def get_value(self, name: str) -> bytes | None:
        """Return the value of `name` in the current format, or None if absent or incomplete."""
        keys = self._list_keys(name)
        if not keys or not all(key in self._chunks for key in keys):
            return None
        _, value = self._stored_format.migrate_document(
            (name, b"".join(self._chunks[key] for key in keys)),
            self._entries[name].format_version,
            f"topic {self.partition.topic}",
        )
        return value

    def encode_value(self, name: str, value: bytes) -> list[Message]:
        """Return messages that set `name` to `value`, with tombstones for surplus old chunks."""
        chunks = split_chunks(value, self._max_bytes)
        chunks[0] = _HEADER.pack(self._stored_format.version, len(chunks)) + chunks[0]
        messages = [
            Message(self.partition.topic, 0, _make_key(name, index), chunk)
            for index, chunk in enumerate(chunks)
        ]
        # Chunk 0 is written last, so that a consumer that has read it has read all chunks.
        return messages[::-1] + self._encode_deletion(name)[len(chunks) :]

    def discard_values(self) -> None:
        """Free the values, but keep their chunk counts, which `encode_value` needs."""
        self._chunks.clear()

    def record_write(self, name: str, messages: list[Message]) -> None:
        """Update the chunk count of `name` from committed `messages` that will not be read back."""
        chunk_count = sum(message.value is not None for message in messages)
        self._entries[name] = _TableEntry(0, self._stored_format.version, chunk_count)

    def _on_value_read(self, name: str) -> None:
        """Hook that is called for each value read, including one that a later value replaces."""

    def _encode_deletion(self, name: str) -> list[Message]:
        return [Message(self.partition.topic, 0, key, None) for key in self._list_keys(name)]

    def _list_keys(self, name: str) -> list[bytes]:
        chunk_count = self._entries[name].chunk_count if name in self._entries else 0
        return [_make_key(name, index) for index in range(chunk_count)]


def _make_key(name: str, chunk_index: int) -> bytes:
    return f"{chunk_index}/{name}".encode()
