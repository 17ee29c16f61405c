"""Kafka clients, transactions and topic administration.

`serialization` is not re-exported: it imports numpy, which a standby trainer does not load.
"""

from kafka.errors import KafkaError

from stream.kafka.admin import (
    MAX_REQUEST_BYTES,
    SINGLE_PARTITION_KINDS,
    InputPartitions,
    Topics,
    check_topics_unchanged,
    create_topics,
    fetch_topic_settings,
    find_missing_input_topics,
    get_shard,
    get_topic_name,
    hash_key,
    list_input_partitions,
    prepare_topics,
    require_input_topics,
)
from stream.kafka.clients import (
    create_admin_client,
    create_consumer,
    create_producer,
    translate_kafka_errors,
)
from stream.kafka.compacted_table import CompactedTable
from stream.kafka.consumer_group import GroupMembership
from stream.kafka.messages import Message, encode_in_parts, split_chunks
from stream.kafka.partition_reader import Heartbeat, fetch_end_offsets, get_position, read_range
from stream.kafka.retry import StopRequestedError, run_with_retries
from stream.kafka.transactions import EndOffsets, OffsetCommit, TransactionalProducer

__all__ = [
    "MAX_REQUEST_BYTES",
    "SINGLE_PARTITION_KINDS",
    "CompactedTable",
    "EndOffsets",
    "GroupMembership",
    "Heartbeat",
    "InputPartitions",
    "KafkaError",
    "Message",
    "OffsetCommit",
    "StopRequestedError",
    "Topics",
    "TransactionalProducer",
    "check_topics_unchanged",
    "create_admin_client",
    "create_consumer",
    "create_producer",
    "create_topics",
    "encode_in_parts",
    "fetch_end_offsets",
    "fetch_topic_settings",
    "find_missing_input_topics",
    "get_position",
    "get_shard",
    "get_topic_name",
    "hash_key",
    "list_input_partitions",
    "prepare_topics",
    "read_range",
    "require_input_topics",
    "run_with_retries",
    "split_chunks",
    "translate_kafka_errors",
]
