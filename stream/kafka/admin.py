"""The topics of a pipeline: their names and settings, their creation and their validation."""

import logging
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from kafka import KafkaAdminClient, TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.partitioner.default import murmur2

from stream.config import Config
from stream.config.base import DAY, HOUR, MINUTE
from stream.errors import UserError

_logger = logging.getLogger(__name__)

# A topic's kind is the suffix of its name.
_OUTPUT_KINDS = ("scores", "forecasts", "alerts", "dead-letter")
#: Partition n of each belongs to shard n.
_SHARDED_KINDS = ("routed", "state")
_COMPACTED_KINDS = ("state", "models", "commands", "sample")
#: These have one partition, so that all consumers see the same order.
SINGLE_PARTITION_KINDS = ("models", "commands", "sample", "rows")
ALL_TOPIC_KINDS = _OUTPUT_KINDS + _SHARDED_KINDS + SINGLE_PARTITION_KINDS
_MIN_DEFAULT_SHARD_COUNT, _MAX_DEFAULT_SHARD_COUNT = 6, 48
#: kafka-python's default limit on the size of a request.
MAX_REQUEST_BYTES = 2**20
_MIN_MESSAGE_BYTES = 2**15
#: How long a broker may report a topic as unknown, after the topic or the broker was created.
_METADATA_PROPAGATION_SECONDS = 3
#: Other topic settings only reduce disk usage and restore time. Managed services reject some.
_REQUIRED_SETTING_NAMES = ("cleanup.policy", "retention.ms")
_SUCCESS_CODES = (errors.NoError.errno, errors.TopicAlreadyExistsError.errno)

type InputPartitions = list[TopicPartition]


@dataclass(frozen=True)
class Topics:
    """Metadata of the topics that `prepare_topics` has validated."""

    #: The partition count, by topic name.
    partitions: dict[str, int]
    #: The maximum size of a key plus its value that all of the topics accept.
    max_bytes: int


def get_topic_name(config: Config, kind: str) -> str:
    return f"{config.name}.{kind}"


@lru_cache(maxsize=2**18)
def hash_key(key: bytes) -> int:
    """Return the hash that the Java producer partitions by, modulo the partition count."""
    return int(murmur2(key) & 0x7FFFFFFF)


def get_shard(device: str, shard_count: int) -> int:
    return hash_key(device.encode()) % shard_count


def get_topic_settings(config: Config, kind: str) -> dict[str, str]:
    """Return the Kafka settings with which a topic of `kind` is created."""
    if kind in _COMPACTED_KINDS:
        # Kafka never compacts the active segment, so segments are small and roll often.
        return {
            "cleanup.policy": "compact",
            "segment.bytes": str(2**25),
            "segment.ms": str(10 * MINUTE),
            "min.cleanable.dirty.ratio": "0.3",
            "delete.retention.ms": str(10 * MINUTE if kind == "state" else DAY),
        }
    return {
        "cleanup.policy": "delete",
        "retention.ms": str(config.kafka.retention),
        "segment.ms": str(max(config.kafka.retention // 7, HOUR)),
    }


def fetch_partition_counts(admin: KafkaAdminClient, topic_names: Collection[str]) -> dict[str, int]:
    """Return the partition count of each of `topic_names` that exists."""
    topics = admin.describe_topics(list(topic_names))
    for topic in topics:
        if errors.for_code(topic["error_code"]) is errors.TopicAuthorizationFailedError:
            raise errors.TopicAuthorizationFailedError(f"Describe on topic {topic['name']}")
    return {topic["name"]: len(topic["partitions"]) for topic in topics if topic["partitions"]}


def fetch_topic_settings(
    admin: KafkaAdminClient, topic_names: Collection[str]
) -> dict[str, dict[str, str]]:
    """Return each topic's Kafka settings, which are empty without the DescribeConfigs right."""
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in topic_names]
    entries_by_topic = admin.describe_configs(resources, config_filter="all")["topic"]
    return {
        name: {key: entry["value"] for key, entry in entries_by_topic.get(name, {}).items()}
        for name in topic_names
    }


def create_topics(admin: KafkaAdminClient, topic_specs: dict[str, dict[str, Any]]) -> bool:
    """Create the topics and wait for their metadata. Return False if all existed already.

    An optional setting that the cluster rejects is omitted.
    """
    results = _request_creation(admin, topic_specs)
    for name, spec in topic_specs.items():
        if results[name]["error_code"] in _SUCCESS_CODES:
            continue
        for fallback_spec in _generate_fallback_specs(admin, name, spec):
            results |= _request_creation(admin, {name: fallback_spec})
            if results[name]["error_code"] in _SUCCESS_CODES:
                omitted_names = sorted(spec["configs"].keys() - fallback_spec["configs"].keys())
                _logger.info("Topic %s omits the rejected settings %s.", name, omitted_names)
                break
        else:
            cause = results[name]["error_message"] or errors.for_code(results[name]["error_code"])
            raise UserError(
                f"Cannot create topic {name}: {cause} "
                f"Grant Create on it, or create it with {fallback_spec}."
            )
    admin.wait_for_topics(list(topic_specs), timeout_ms=30_000)
    return any(result["error_code"] == errors.NoError.errno for result in results.values())


def _request_creation(
    admin: KafkaAdminClient, topic_specs: dict[str, dict[str, Any]], validate_only: bool = False
) -> dict[str, dict[str, Any]]:
    """Send one CreateTopics request, and return its results by topic name."""
    create = partial(admin.create_topics, validate_only=validate_only, raise_errors=False)
    try:
        response = create(topic_specs)
    except errors.IncompatibleBrokerVersion:
        # Protocol versions before Kafka 2.4 cannot request the cluster's default counts.
        broker_count = len(admin.describe_cluster()["brokers"])
        counts = {"num_partitions": 1, "replication_factor": min(broker_count, 3)}
        response = create({name: counts | spec for name, spec in topic_specs.items()})
    return {result["name"]: result for result in response["topics"]}


def _generate_fallback_specs(
    admin: KafkaAdminClient, name: str, spec: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield `spec` with the optional settings that pass validation, and then with none of them."""
    settings = spec["configs"]
    required = {key: settings[key] for key in _REQUIRED_SETTING_NAMES if key in settings}
    accepted = required
    for key in sorted(settings.keys() - required.keys()):
        candidate = accepted | {key: settings[key]}
        results = _request_creation(admin, {name: spec | {"configs": candidate}}, True)
        if results[name]["error_code"] in _SUCCESS_CODES:
            accepted = candidate
    if accepted != required:
        yield spec | {"configs": accepted}
    yield spec | {"configs": required}


def list_input_partitions(admin: KafkaAdminClient, config: Config) -> InputPartitions:
    """Return the sorted partitions of those `input.topics` that exist."""
    if not config.input.topics:
        raise UserError("input.topics is not set. List the topics that contain the readings.")
    for name in config.input.topics:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
            raise UserError(
                f"Invalid topic name {name!r}: expected 1 to 249 letters, digits, '.', '_' or '-'."
            )
    counts = fetch_partition_counts(admin, config.input.topics)
    return [TopicPartition(name, index) for name in sorted(counts) for index in range(counts[name])]


def find_missing_input_topics(config: Config, partitions: InputPartitions) -> list[str]:
    return sorted(set(config.input.topics) - {partition.topic for partition in partitions})


def require_input_topics(config: Config, partitions: InputPartitions) -> None:
    """Raise `UserError` if one of `input.topics` has no partition in `partitions`."""
    if missing_topics := find_missing_input_topics(config, partitions):
        raise UserError(
            f"Topic {', '.join(missing_topics)} does not exist at {config.kafka.brokers}. "
            "Check the name, or create the topic."
        )


def prepare_topics(admin: KafkaAdminClient, config: Config, kinds: Sequence[str]) -> Topics:
    """Create the missing topics of `kinds`, validate all of them and return their metadata."""
    name_by_kind = {kind: get_topic_name(config, kind) for kind in kinds}
    if own_topics := set(config.input.topics) & set(name_by_kind.values()):
        raise UserError(f"input.topics contains {own_topics.pop()}, which this pipeline writes.")
    counts = fetch_partition_counts(admin, name_by_kind.values())
    if missing_kinds := [kind for kind in kinds if name_by_kind[kind] not in counts]:
        shard_count = (
            1
            if set(kinds) <= set(SINGLE_PARTITION_KINDS)
            else _choose_shard_count(admin, config, counts)
        )
        topic_specs = {
            name_by_kind[kind]: {
                "num_partitions": 1 if kind in SINGLE_PARTITION_KINDS else shard_count,
                "configs": get_topic_settings(config, kind),
            }
            for kind in missing_kinds
        }
        create_topics(admin, topic_specs)
        deadline = time.monotonic() + _METADATA_PROPAGATION_SECONDS
        while time.monotonic() < deadline:
            with suppress(errors.UnknownTopicOrPartitionError, errors.AuthorizationError):
                return _validate_topics(admin, config, name_by_kind)
            time.sleep(0.1)
    return _validate_topics(admin, config, name_by_kind)


def check_topics_unchanged(admin: KafkaAdminClient, config: Config, topics: Topics) -> None:
    """Raise `UserError` if one of `topics` was deleted, or a sharded one has gained partitions."""
    counts = fetch_partition_counts(admin, topics.partitions)
    if len(counts) < len(topics.partitions):
        time.sleep(_METADATA_PROPAGATION_SECONDS)
        counts = fetch_partition_counts(admin, topics.partitions)
    sharded_topics = [get_topic_name(config, kind) for kind in _SHARDED_KINDS]
    for name, expected_count in topics.partitions.items():
        if counts.get(name, 0) < expected_count:
            raise UserError(f"Topic {name} was deleted while in use. Restart the worker.")
        if name in sharded_topics and counts[name] != expected_count:
            raise UserError(
                f"Topic {name} now has {counts[name]} partitions, but the shard count is fixed at "
                f"{expected_count}. Start a new pipeline under another `name`."
            )


def _choose_shard_count(admin: KafkaAdminClient, config: Config, counts: dict[str, int]) -> int:
    for kind in _SHARDED_KINDS:
        if existing_count := counts.get(get_topic_name(config, kind)):
            return existing_count
    default_count = min(
        max(len(list_input_partitions(admin, config)), _MIN_DEFAULT_SHARD_COUNT),
        _MAX_DEFAULT_SHARD_COUNT,
    )
    return config.kafka.partitions or default_count


def _validate_topics(
    admin: KafkaAdminClient, config: Config, name_by_kind: dict[str, str]
) -> Topics:
    counts = fetch_partition_counts(admin, name_by_kind.values())
    if missing_topics := set(name_by_kind.values()) - counts.keys():
        raise errors.UnknownTopicOrPartitionError(min(missing_topics))
    shard_count = config.kafka.partitions or counts.get(get_topic_name(config, "state"))
    for kind, name in name_by_kind.items():
        if kind in _SHARDED_KINDS and counts[name] != shard_count:
            raise UserError(
                f"Topic {name} has {counts[name]} partitions, expected {shard_count}. The shard "
                "count is fixed at the first start: restore kafka.partitions, or start a new "
                "pipeline under another `name`."
            )
        if kind == "rows" and counts[name] != 1:
            raise UserError(
                f"Topic {name} has {counts[name]} partitions, expected 1: each partition would "
                "elect a trainer. Delete the topic, or create it with one partition."
            )
    settings_by_topic = fetch_topic_settings(admin, name_by_kind.values())
    max_batch_bytes = MAX_REQUEST_BYTES
    for kind, name in name_by_kind.items():
        _check_topic_settings(kind, name, settings_by_topic[name])
        max_batch_bytes = min(max_batch_bytes, _get_max_message_bytes(settings_by_topic[name]))
    # The broker's limit applies to a whole batch, and compression can add overhead.
    return Topics(counts, max_batch_bytes - max_batch_bytes // 16)


def _get_max_message_bytes(settings: dict[str, str]) -> int:
    """Return the topic's size limit. Services that only emulate Kafka may not report one."""
    return int(settings.get("max.message.bytes") or MAX_REQUEST_BYTES)


def _check_topic_settings(kind: str, name: str, settings: dict[str, str]) -> None:
    """Raise if the `settings` of topic `name` are unreadable or would lose data."""
    if not settings:
        raise errors.TopicAuthorizationFailedError(f"DescribeConfigs on topic {name}")
    required_policy = "compact" if kind in _COMPACTED_KINDS else "delete"
    if kind not in _OUTPUT_KINDS and settings["cleanup.policy"] != required_policy:
        raise UserError(
            f"Topic {name} has cleanup.policy={settings['cleanup.policy']}, which would lose its "
            f"data. Set it to {required_policy}."
        )
    if kind == "dead-letter" and "compact" in settings["cleanup.policy"]:
        raise UserError(
            f"Topic {name} is compacted, but some dead letters have no key. "
            "Set cleanup.policy to delete."
        )
    if _get_max_message_bytes(settings) < _MIN_MESSAGE_BYTES:
        raise UserError(
            f"Topic {name} has max.message.bytes={settings['max.message.bytes']}. "
            f"Raise it to at least {_MIN_MESSAGE_BYTES}."
        )
