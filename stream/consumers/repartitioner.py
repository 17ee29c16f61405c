"""Sends each device's readings to its shard through the routed topic."""

from collections.abc import Collection
from dataclasses import replace

import msgspec
import numpy as np

from stream.batches.group_channels import GroupChannels
from stream.batches.readings import Labels, Readings
from stream.config import Config
from stream.consumers.record_batch import RecordBatch, SourceRecord
from stream.kafka import Message, Topics, encode_in_parts, get_shard, get_topic_name
from stream.kafka.serialization import PackedArray, decode_message, pack_columns, unpack_columns
from stream.migrations.routed import ROUTED_FORMAT


class _RoutedMessage(msgspec.Struct, kw_only=True):
    """Contains either readings or watermarks."""

    format: int = ROUTED_FORMAT.version
    columns: dict[str, PackedArray] = msgspec.field(default_factory=dict)
    devices: list[str] = msgspec.field(default_factory=list)
    #: One entry for each of `devices`, or None without `input.labels`.
    labels: list[Labels] | None = None
    #: Names rather than config indices, because workers' configs differ during a deployment.
    channels: list[str] = msgspec.field(default_factory=list)
    #: The group of each of `channels`. Empty if the sender's config has no `groups`.
    groups: list[str] = msgspec.field(default_factory=list)
    records: list[SourceRecord] = msgspec.field(default_factory=list)
    #: By input shard, the wall-clock time before which all of its input has been routed.
    watermarks: dict[int, int] = msgspec.field(default_factory=dict)


class Repartitioner:
    """Encodes and decodes the messages of the routed topic."""

    def __init__(self, config: Config, topics: Topics) -> None:
        self._topic, self._channels = get_topic_name(config, "routed"), GroupChannels(config)
        self._shard_count, self._max_bytes = topics.partitions[self._topic], topics.max_bytes
        #: Routed readings of channels that only the sender's config has.
        self.unknown_channel_count = 0

    def route_batch(
        self, batch: RecordBatch, local_shards: Collection[int]
    ) -> tuple[RecordBatch, list[Message]]:
        """Return the part of `batch` that belongs to `local_shards`, and messages with the rest."""
        if len(local_shards) == self._shard_count:
            return batch, []
        device_shards = [get_shard(name, self._shard_count) for name in batch.readings.device_names]
        shards = np.array(device_shards, np.int64)[batch.readings.device_index]
        messages = [
            Message(self._topic, shard, None, value)
            for shard in sorted(set(device_shards).difference(local_shards))
            for value in encode_in_parts(batch[shards == shard], self._pack_batch, self._max_bytes)
        ]
        return batch[np.isin(shards, list(local_shards))], messages

    def encode_watermarks(
        self, watermarks: dict[int, int], local_shards: Collection[int]
    ) -> list[Message]:
        """Return a message with `watermarks` for each shard that is not in `local_shards`."""
        value = msgspec.msgpack.encode(_RoutedMessage(watermarks=watermarks))
        return [
            Message(self._topic, shard, None, value)
            for shard in range(self._shard_count)
            if shard not in local_shards
        ]

    def decode_value(self, value: bytes | None) -> tuple[RecordBatch | None, dict[int, int]]:
        """Return the readings of configured channels, or None, and the watermarks."""
        message = decode_message(value, _RoutedMessage, ROUTED_FORMAT, self._topic)
        if not message.columns:
            return None, message.watermarks
        readings = Readings(
            **unpack_columns(message.columns),
            device_names=message.devices,
            device_labels=message.labels,
        )
        channel_indices = np.array(self._find_channel_indices(message))
        readings = replace(readings, channel=channel_indices[readings.channel])
        known_readings = readings[readings.channel >= 0]
        self.unknown_channel_count += len(readings) - len(known_readings)
        return RecordBatch(known_readings, np.fromiter(message.records, object)), {}

    def _find_channel_indices(self, message: _RoutedMessage) -> list[int]:
        """Return the index of each channel of `message` in this worker's config, or -1.

        If only one side has `groups`, the only group that has all of a group's channels takes them.
        """
        indices, group_names = self._channels.index_by_key, self._channels.group_names
        groups: list[str | None] = [*message.groups] or [None] * len(message.channels)
        keys = list(zip(groups, message.channels, strict=True))
        for old_group in set(groups).difference(group_names):
            names = [name for group, name in keys if group == old_group]
            matching_groups = [
                each for each in group_names if all((each, name) in indices for name in names)
            ]
            if len(matching_groups) == 1 and None in (old_group, *matching_groups):
                keys = [
                    (matching_groups[0] if group == old_group else group, name)
                    for group, name in keys
                ]
        return [indices.get(key, -1) for key in keys]

    def _pack_batch(self, batch: RecordBatch) -> bytes:
        # A source value that is too large is omitted. Its offset still identifies it.
        max_field_bytes = self._max_bytes // 4
        records = [
            SourceRecord(
                record.topic,
                record.partition,
                record.offset,
                record.timestamp,
                record.key and record.key[:max_field_bytes],
                record.value if len(record.value) <= max_field_bytes else None,
            )
            for record in batch.records
        ]
        used_channels, channel = np.unique(batch.readings.channel, return_inverse=True)
        keys, labels = (
            [self._channels.keys[index] for index in used_channels.tolist()],
            batch.readings.device_labels,
        )
        message = _RoutedMessage(
            columns=pack_columns(replace(batch.readings, channel=channel)),
            devices=list(batch.readings.device_names),
            labels=None if labels is None else list(labels),
            channels=[name for _, name in keys],
            groups=[group for group, _ in keys if group],
            records=records,
        )
        return msgspec.msgpack.encode(message)
