"""Samples the newest messages of the input topics, for `init`."""

from kafka.consumer.fetcher import ConsumerRecord

from stream.config import Config
from stream.consumers.record_batch import get_decoder_input
from stream.errors import UserError
from stream.kafka import (
    create_admin_client,
    create_consumer,
    list_input_partitions,
    read_range,
    require_input_topics,
    translate_kafka_errors,
)

_MAX_SAMPLE_BYTES = 2**27


def sample_topic(
    config: Config, count: int
) -> tuple[list[bytes | None], list[bytes | None], list[int]]:
    """Return the values, keys and timestamps of up to `count` messages, sorted by timestamp.

    Each partition contributes a contiguous range near its end, in proportion to its length. No
    consumer group is joined and no offset is committed.
    """
    sample: list[ConsumerRecord] = []
    with (
        translate_kafka_errors(config),
        create_admin_client(config) as admin,
        create_consumer(config, fetch_max_wait_ms=10) as consumer,
    ):
        partitions = list_input_partitions(admin, config)
        require_input_topics(config, partitions)
        starts, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        total_length = max(sum(ends[partition] - starts[partition] for partition in partitions), 1)
        for partition in partitions:
            length, end_offset = ends[partition] - starts[partition], ends[partition]
            message_count = -(-count * length // total_length)
            available_bytes = _MAX_SAMPLE_BYTES * length // total_length
            for record in read_range(consumer, partition, end_offset - message_count, end_offset):
                if record.offset >= end_offset or available_bytes < 0:
                    break
                available_bytes -= len(record.value or b"")
                sample.append(record)
    if not sample:
        raise UserError(
            f"Topic {', '.join(config.input.topics)} contains no messages yet. "
            "Produce some, and retry."
        )
    return get_decoder_input(sorted(sample, key=lambda record: record.timestamp)[-count:])
