"""Lists the devices of a running or stopped pipeline, with their latest scores."""

from collections.abc import Iterable
from contextlib import closing

import msgspec

from stream.batches.readings import Labels
from stream.config import Config
from stream.kafka import MAX_REQUEST_BYTES, create_consumer, get_topic_name, hash_key, read_range
from stream.outputs.message_types import Score
from stream.state.changelog_reader import DeviceKey
from stream.topics.state_changelog import ShardChangelog
from stream.topics.time_range_reader import list_partitions, read_newest_first, report_kafka_errors


def list_devices(config: Config) -> dict[DeviceKey, Labels]:
    """Return the labels of each device that has committed state, sorted by group and id."""
    devices: dict[DeviceKey, Labels] = {}
    partitions = list_partitions(config, [get_topic_name(config, "state")], missing_ok=True)
    settings = {"max_partition_fetch_bytes": 2**23, "fetch_max_wait_ms": 10}
    with report_kafka_errors(config), create_consumer(config, **settings) as consumer:
        for partition in partitions:
            changelog = ShardChangelog(partition, MAX_REQUEST_BYTES)
            reader = changelog.read_entries(read_range(consumer, partition))
            devices |= {key: reader.get_labels(key) for key in reader.list_devices()}
    return {key: devices[key] for key in sorted(devices, key=lambda key: (key[0] or "", key[1]))}


def read_latest_scores(config: Config, devices: Iterable[DeviceKey]) -> dict[DeviceKey, Score]:
    """Return the newest score of each of `devices` that has one in the scores topic."""
    partitions = list_partitions(config, [get_topic_name(config, "scores")])
    #: By partition and message key, the groups whose score has not been found.
    pending: list[dict[bytes, set[str | None]]] = [{} for _ in partitions]
    for group, device in devices:
        key = device.encode()
        pending[hash_key(key) % len(partitions)].setdefault(key, set()).add(group)
    scores: dict[DeviceKey, Score] = {}
    for partition, groups_by_key in zip(partitions, pending, strict=True):
        with closing(read_newest_first(config, partition)) as records:
            while groups_by_key and (record := next(records, None)):
                if groups := groups_by_key.get(record.key):
                    score = msgspec.json.decode(record.value, type=Score)
                    scores.setdefault((score.group, score.device), score)
                    groups.discard(score.group)
                    if not groups:
                        del groups_by_key[record.key]
    return scores
