"""The rows topic, on which workers send training rows and drift notifications to the trainer."""

import msgspec
import numpy as np

from stream.batches.training import TrainingRows
from stream.config import Config
from stream.kafka import Message, Topics, encode_in_parts, get_topic_name, hash_key
from stream.kafka.serialization import PackedArray, decode_message, pack_columns, unpack_columns
from stream.migrations.rows import ROWS_FORMAT

#: In a larger fleet, about this many devices send their rows at a time.
_MAX_SAMPLED_DEVICES = 1024
#: A device is sampled for this many of the longest training windows, then the next group is.
_WINDOWS_PER_SAMPLING_INTERVAL = 4


class _TrainingRowsMessage(msgspec.Struct, kw_only=True):
    format: int = ROWS_FORMAT.version
    columns: dict[str, PackedArray] = msgspec.field(default_factory=dict)
    #: Identifies the channel list and the step.
    schema_hash: int = 0
    drift_detected: bool = False
    group: str | None = None


class _GroupHeader(msgspec.Struct):
    group: str | None = None


def read_group_name(value: bytes | None) -> str | None:
    """Return the group of a message, or None. `decode_value` reports an invalid message."""
    try:
        return msgspec.msgpack.decode(value or b"", type=_GroupHeader).group
    except msgspec.DecodeError:
        return None


class TrainingRowsCodec:
    """Encodes and decodes one group's messages of the rows topic."""

    def __init__(self, config: Config, topics: Topics) -> None:
        self.topic, self._max_bytes = get_topic_name(config, "rows"), topics.max_bytes
        self._group_name = config.group_name
        self._schema_hash = hash_key(msgspec.json.encode([config.channel_names, config.step_ms]))
        window_rows = max(config.model.context, config.forecast.lookback) + config.forecast.horizon
        self._sampling_interval_ms = _WINDOWS_PER_SAMPLING_INTERVAL * window_rows * config.step_ms

    def encode_rows(self, rows: TrainingRows, fleet_size: int) -> list[Message]:
        """Return messages with the `rows` of the devices that are currently sampled.

        `fleet_size` is the approximate number of devices on all workers.
        """
        # A power of two, so that the groups are stable under small changes of `fleet_size`.
        group_count = 1 << (max(fleet_size - 1, 0) // _MAX_SAMPLED_DEVICES).bit_length()
        if group_count > 1:
            # The low bits of the hash select the shard, so the high bits select the group.
            hashes = np.fromiter(map(hash_key, map(str.encode, rows.device)), np.int64) >> 16
            rows = rows[(hashes + rows.time // self._sampling_interval_ms) % group_count == 0]
        values = encode_in_parts(rows, self._pack_rows, self._max_bytes) if len(rows) else []
        return [Message(self.topic, 0, None, value) for value in values]

    def encode_drift_notification(self) -> Message:
        message = _TrainingRowsMessage(drift_detected=True, group=self._group_name)
        return Message(self.topic, 0, None, msgspec.msgpack.encode(message))

    def decode_value(self, value: bytes | None) -> tuple[TrainingRows | None, bool]:
        """Return the rows, or None if they are of another schema, and whether drift was found."""
        message = decode_message(value, _TrainingRowsMessage, ROWS_FORMAT, self.topic)
        if message.columns and message.schema_hash == self._schema_hash:
            return TrainingRows(**unpack_columns(message.columns)), message.drift_detected
        return None, message.drift_detected

    def _pack_rows(self, rows: TrainingRows) -> bytes:
        return msgspec.msgpack.encode(
            _TrainingRowsMessage(
                columns=pack_columns(rows), schema_hash=self._schema_hash, group=self._group_name
            )
        )
