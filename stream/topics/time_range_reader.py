"""Reads the records that topics received in a period, for CLI commands."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

from kafka import TopicPartition
from kafka.consumer.fetcher import ConsumerRecord
from kafka.errors import KafkaError

from stream.config import Config
from stream.errors import UserError
from stream.kafka import create_admin_client, create_consumer, read_range, translate_kafka_errors
from stream.kafka.admin import fetch_partition_counts, hash_key

_BATCH_RECORD_COUNT = 2000


@contextmanager
def report_kafka_errors(config: Config) -> Iterator[None]:
    """Convert every Kafka error to a `UserError`, for commands that do not retry."""
    try:
        with translate_kafka_errors(config):
            yield
    except KafkaError as error:
        raise UserError(
            f"A request to Kafka at {config.kafka.brokers} failed: {error}. Retry the command."
        ) from None


def list_partitions(
    config: Config, topics: Sequence[str], *, missing_ok: bool = False
) -> list[TopicPartition]:
    """Return the partitions of `topics`. Unless `missing_ok`, each of them must exist."""
    with report_kafka_errors(config), create_admin_client(config) as admin:
        counts = fetch_partition_counts(admin, topics)
    if not missing_ok and (missing_topics := [topic for topic in topics if topic not in counts]):
        raise UserError(
            f"Topic {', '.join(missing_topics)} does not exist at {config.kafka.brokers}. "
            "Check `name`, input.topics and kafka.brokers."
        )
    return [TopicPartition(topic, index) for topic in counts for index in range(counts[topic])]


def read_time_range(
    config: Config,
    topics: Sequence[str],
    start_ms: int,
    end_ms: int | None = None,
    key: bytes | None = None,
) -> Iterator[Sequence[ConsumerRecord]]:
    """Yield batches of committed records, one partition after another.

    Each partition is read from its first record with a timestamp of at least `start_ms`, up to its
    first with at least `end_ms`. With `key`, only the partition of that key in the one topic is
    read. No consumer group is joined.
    """
    partitions = list_partitions(config, topics)
    if key is not None:
        partitions = [partitions[hash_key(key) % len(partitions)]]
    with report_kafka_errors(config), create_consumer(config, fetch_max_wait_ms=10) as consumer:
        last_offsets = consumer.end_offsets(partitions)

        def find_offsets(time_ms: int) -> dict[TopicPartition, int]:
            found = consumer.offsets_for_times(dict.fromkeys(partitions, max(time_ms, 0)))
            return {
                partition: min(match.offset, end) if (match := found.get(partition)) else end
                for partition, end in last_offsets.items()
            }

        starts = find_offsets(start_ms)
        for partition, end in (last_offsets if end_ms is None else find_offsets(end_ms)).items():
            records = read_range(consumer, partition, starts[partition], end)
            yield from batched(records, _BATCH_RECORD_COUNT, strict=False)


def read_newest_first(config: Config, partition: TopicPartition) -> Generator[ConsumerRecord]:
    """Yield the committed records of `partition` in descending order of offset."""
    with report_kafka_errors(config), create_consumer(config, fetch_max_wait_ms=10) as consumer:
        first_offset = consumer.beginning_offsets([partition])[partition]
        page_length = 10 * _BATCH_RECORD_COUNT
        for end in range(consumer.end_offsets([partition])[partition], first_offset, -page_length):
            records = list(read_range(consumer, partition, end - page_length, end))
            yield from (record for record in reversed(records) if record.offset < end)
