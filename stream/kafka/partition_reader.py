"""Reads a partition up to a known end offset."""

import time
from collections.abc import Callable, Iterable, Iterator

from kafka import (
    IsolationLevel,
    KafkaAdminClient,
    KafkaConsumer,
    OffsetSpec,
    TopicPartition,
    errors,
)
from kafka.consumer.fetcher import ConsumerRecord

from stream.kafka.clients import REQUEST_TIMEOUT_MS

#: Longer than any of sensorcast's transactions can stay open and block a consumer.
_STALL_TIMEOUT_SECONDS = 90

#: Called regularly during a long operation to report liveness. It may raise to cancel.
type Heartbeat = Callable[[], None]


def get_position(consumer: KafkaConsumer, partition: TopicPartition) -> int:
    """Return the offset that `consumer` reads next, or raise `KafkaTimeoutError`."""
    offset: int | None = consumer.position(partition, REQUEST_TIMEOUT_MS)
    if offset is None:
        raise errors.KafkaTimeoutError(f"Cannot determine the position in topic {partition.topic}")
    return offset


def fetch_end_offsets(
    admin: KafkaAdminClient,
    partitions: Iterable[TopicPartition],
    isolation: IsolationLevel = IsolationLevel.READ_COMMITTED,
) -> dict[TopicPartition, int]:
    """Return the end offsets. A consumer's own request would queue behind its pending fetch."""
    ends = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST), isolation)
    return {partition: end.offset for partition, end in ends.items()}


def read_range(
    consumer: KafkaConsumer,
    partition: TopicPartition,
    start_offset: int = 0,
    end_offset: int | None = None,
    heartbeat: Heartbeat = lambda: None,
) -> Iterator[ConsumerRecord]:
    """Yield records from `start_offset`, or the oldest retained, to at least `end_offset`.

    `end_offset` defaults to the end of the committed records. Progress is measured by position,
    because the last offset may be a transaction marker or have been removed by compaction.
    """
    consumer.assign([partition])
    end_offset = consumer.end_offsets([partition])[partition] if end_offset is None else end_offset
    position = max(start_offset, consumer.beginning_offsets([partition])[partition])
    consumer.seek(partition, position)
    deadline = time.monotonic() + _STALL_TIMEOUT_SECONDS
    while position < end_offset:
        heartbeat()
        yield from consumer.poll(20).get(partition, ())
        previous_position, position = position, get_position(consumer, partition)
        if position > previous_position:
            deadline = time.monotonic() + _STALL_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            raise errors.KafkaTimeoutError(
                f"Reading topic {partition.topic} stalled at offset {position}"
            )
