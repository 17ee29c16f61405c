"""Version 1 of the checkpoint and of the routed, rows and table messages."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from stream.config import Config
from stream.consumers.checkpoints import ShardCheckpoint
from stream.consumers.repartitioner import Repartitioner
from stream.errors import UserError
from stream.kafka.admin import Topics, hash_key
from stream.migrations.base import UnsupportedFormatError
from stream.topics.device_commands import CommandTable
from stream.topics.training_rows import TrainingRowsCodec

CONFIG = Config.from_settings({"name": "plant", "channels": ["a", "b"], "step": "1s"})
TOPICS = Topics({"plant.routed": 2}, 2**15)


def pack_array(values):
    array = np.array(values)
    return [array.dtype.str, array.shape, array.tobytes()]


def encode_v1(**fields):
    return msgspec.msgpack.encode({"format": 1, **fields})


def test_checkpoint_is_migrated():
    metadata = '{"format":1,"shards":2,"writer":"w","entries":3,"start":4,"command":5}'
    checkpoint = ShardCheckpoint.from_document(msgspec.json.decode(metadata), "test")
    assert msgspec.to_builtins(checkpoint) == {
        "format": 2,
        "shard_count": 2,
        "revision": 0,
        "entry_count": 3,
        "changelog_start_offset": 4,
        "next_command_offset": 5,
        "waiting_since": None,
    }


def test_routed_readings_and_watermarks_are_migrated():
    columns = {"device": [1], "time": [7], "channel": [0], "value": [1.5], "origin": [0]}
    value = encode_v1(
        columns={name: pack_array(values) for name, values in columns.items()},
        devices=["p", "q"],
        channels=["b"],
        records=[["in", 0, 9, 7, b"key", b"value"]],
        through={},
    )
    repartitioner = Repartitioner(CONFIG, TOPICS)
    batch, _ = repartitioner.decode_value(value)
    assert {name: array.tolist() for name, array in batch.readings.get_columns().items()} == {
        "device_index": [1], "time": [7], "channel": [1], "value": [1.5], "source_index": [0],
    }  # fmt: skip
    assert batch.readings.device_names == ["p", "q"]
    assert (batch.records[0].offset, batch.records[0].value) == (9, b"value")
    assert repartitioner.decode_value(encode_v1(through={0: 123})) == (None, {0: 123})


def test_training_rows_and_drift_notification_are_migrated():
    columns = {
        "device": ["|O", [1], ["p"]],
        "time": pack_array([7]),
        "values": pack_array([[1.5, 2.5]]),
        "learnable": pack_array([True]),
    }
    codec = TrainingRowsCodec(CONFIG, TOPICS)
    value = encode_v1(columns=columns, schema=hash_key(b'[["a","b"],1000]'), drift=False)
    rows, drift_detected = codec.decode_value(value)
    assert (rows.device.tolist(), rows.values.tolist()) == (["p"], [[1.5, 2.5]])
    assert not drift_detected
    assert codec.decode_value(encode_v1(columns={}, schema=0, drift=True)) == (None, True)


def test_newer_or_foreign_message_is_rejected():
    codec = TrainingRowsCodec(CONFIG, TOPICS)
    with pytest.raises(UnsupportedFormatError, match=r"version 99 in topic plant\.rows"):
        codec.decode_value(msgspec.msgpack.encode({"format": 99}))
    with pytest.raises(UserError, match="sensorcast did not write"):
        codec.decode_value(b"text")


@pytest.mark.parametrize(("version", "expected_patterns"), [(1, ["p"]), (99, [])])
def test_table_reads_version_1_and_skips_newer_entries(version, expected_patterns):
    value = bytes([version, 1, 0, 0, 0]) + b'{"action":"reset","pattern":"p","time":7}'
    table = CommandTable(CONFIG, TOPICS)
    table.apply_records([SimpleNamespace(topic="t", offset=0, key=b"0/reset/p", value=value)])
    assert [command.pattern for _, command in table.list_commands(0)] == expected_patterns
