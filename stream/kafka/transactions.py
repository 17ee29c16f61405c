"""Commits messages and consumer offsets atomically, in one Kafka transaction."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kafka import ConsumerGroupMetadata, KafkaProducer, OffsetAndMetadata, TopicPartition

from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.kafka.admin import Topics
from stream.kafka.clients import create_producer
from stream.kafka.messages import Message
from stream.kafka.patches import call_with_timeout, close_without_flush, send_messages

#: Time beyond the transaction timeout in which the client can still learn the outcome.
_COMMIT_GRACE_MS = 20_000

#: The offset after the last message that a transaction wrote, by topic and partition.
type EndOffsets = dict[tuple[str, int], int]


class OffsetCommit(NamedTuple):
    """Offsets to commit. The broker rejects them if `group_metadata` is from an old generation."""

    offsets: dict[TopicPartition, OffsetAndMetadata]
    group_metadata: ConsumerGroupMetadata


class TransactionalProducer:
    """A producer that connects on demand, and is replaced after every failed transaction.

    Connecting fences the previous producer with the same `id_suffix` and aborts its open
    transaction. `id_suffix` defaults to a random one, and `timeout_ms` to `kafka.session_timeout`.
    """

    def __init__(
        self, config: Config, topics: Topics, id_suffix: str = "", timeout_ms: int = 0
    ) -> None:
        self._config, self._max_bytes = config, topics.max_bytes
        self._transactional_id = f"{config.name}.{id_suffix or uuid.uuid4().hex}"
        self._timeout_ms = timeout_ms or config.kafka.session_timeout
        self._producer: KafkaProducer | None = None

    def ensure_connected(self) -> KafkaProducer:
        """Return the underlying producer, creating it and initializing transactions if needed."""
        if self._producer is None:
            self._producer = create_producer(
                self._config,
                transactional_id=self._transactional_id,
                transaction_timeout_ms=self._timeout_ms,
                # The broker would recreate a deleted topic with settings that lose state.
                allow_auto_create_topics=False,
                batch_size=min(self._max_bytes, 2**19),
                # The client's cost is mostly per request, so one request carries many batches.
                max_request_size=2**23,
                # Every transaction is flushed, so sending a batch earlier gains nothing.
                linger_ms=1000,
            )
            try:
                self._producer.init_transactions()
            except BaseException:
                self.close()
                raise
        return self._producer

    def commit_messages(
        self, messages: Sequence[Message], offset_commit: OffsetCommit | None = None
    ) -> EndOffsets:
        """Commit `messages` and `offset_commit`. Return the end offset of each written partition.

        After a `KafkaError` the outcome is unknown until the committed offsets are read again.
        """
        producer = self.ensure_connected()
        try:
            return call_with_timeout(
                lambda: _run_transaction(producer, messages, offset_commit),
                self._timeout_ms + _COMMIT_GRACE_MS,
            )
        except BaseException:
            # The client would resend rejected offsets with the next transaction.
            self.close()
            raise

    def close(self) -> None:
        if self._producer:
            close_without_flush(self._producer)
            self._producer = None


def _run_transaction(
    producer: KafkaProducer, messages: Sequence[Message], offset_commit: OffsetCommit | None
) -> EndOffsets:
    messages_by_partition: defaultdict[tuple[str, int], list[Message]] = defaultdict(list)
    for message in messages:
        messages_by_partition[message.topic, message.partition].append(message)
    producer.begin_transaction()
    futures_by_partition = {
        partition: send_messages(producer, TopicPartition(*partition), queue, get_wall_clock_ms())
        for partition, queue in messages_by_partition.items()
    }
    # Committing with unsent messages would permanently disable the client's batching.
    producer.flush()
    end_offsets = {
        partition: future.get().offset + message_count
        for partition, batch_futures in futures_by_partition.items()
        for future, message_count in batch_futures
    }
    if offset_commit:
        producer.send_offsets_to_transaction(offset_commit.offsets, offset_commit.group_metadata)
    producer.commit_transaction()
    return end_offsets
