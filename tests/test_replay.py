import json
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream import replay
from stream.batches.group_channels import GroupChannels
from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.config.base import DAY, HOUR
from stream.errors import UserError
from stream.kafka import clients
from stream.sources.files.reader import read_group_tables, read_table
from stream.sources.messages import MessageDecoder
from stream.sources.table import ReadingTable
from testkit.plant import PLANT_SETTINGS, make_plant_frame
from tests.sources.files.sample_table import CLEAN_CSV, START_MS

NAMES = ["pm2.5", 'a "b"\n{c}', "温度"]


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(CLEAN_CSV, "utf-8")
    return read_table(path, Config.from_settings({}))


@given(
    st.lists(st.floats(allow_infinity=False), min_size=2, max_size=2),
    st.sampled_from([0, -DAY, START_MS + 1]),
    st.sampled_from([{}, {"time_unit": "s"}, {"time_format": "%Y%m%d%H%M%S"}, {"device": "a.b"}]),
)
def test_messages_round_trip_through_decoder(values, time, settings):
    config = Config.from_settings({"channels": NAMES, "input": {"time": "ts", **settings}})
    table = ReadingTable(
        np.array([1]), np.array([time]), np.array([[0.1, *values]]), None, NAMES, config, {}
    )
    decoded, statistics = MessageDecoder(config).decode(
        replay._encode_rows(table, config), [NAMES[1].encode()], [0]
    )
    assert (decoded.device_names, statistics.rejections) == ([NAMES[1]], [])
    for column in ("time", "channel", "value"):
        np.testing.assert_array_equal(
            getattr(decoded, column), getattr(table.to_readings(), column)
        )


def test_groups_and_labels_round_trip_through_decoder():
    config = Config.from_settings(PLANT_SETTINGS)
    tables = read_group_tables(make_plant_frame(3), config)
    messages = replay._encode_rows(tables.combine_tables(), config)
    decoded, _ = MessageDecoder(config).decode(messages, [None] * 42, [0] * 42)
    readings_by_group = GroupChannels(config).split_readings(decoded)
    for name, table in tables.items():
        actual = ReadingTable.from_readings(readings_by_group[name], table.config)
        assert (actual.devices, actual.device_labels) == (table.devices, table.device_labels)
        np.testing.assert_array_equal(actual.values, table.values)


def test_composite_device_id_is_split_into_its_fields():
    settings = {"time": "ts", "device": ["site", "unit"]}
    config = Config.from_settings({"channels": ["x"], "input": settings})
    table = ReadingTable(
        np.array([0]), np.array([START_MS]), np.ones((1, 1)), None, ["n/p/1"], config, {}
    )
    decoded, _ = MessageDecoder(config).decode(replay._encode_rows(table, config), [None], [0])
    assert decoded.device_names == ["n/p/1"]


def test_rows_are_scheduled_by_event_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(replay.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(
        replay.time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds)
    )
    times = np.array([0, 0, 0, 60_000, 180_000])
    schedule = [
        (rows.start, rows.stop, clock[0])
        for rows in replay._schedule_rows(times, 60, max_row_count=2)
    ]
    assert schedule == [(0, 2, 0), (2, 3, 0), (3, 4, 1), (4, 5, 3)]
    assert list(replay._schedule_rows(times, None, max_row_count=9)) == [slice(0, 5)]


@pytest.mark.parametrize(
    ("settings", "age_ms", "expected"),
    [
        ({"retention.ms": -1}, 900 * DAY, True),
        ({"retention.ms": 7 * DAY}, DAY, True),
        ({"retention.ms": 7 * DAY}, 6 * DAY, False),
        ({"message.timestamp.before.max.ms": HOUR}, DAY, False),
        ({"message.timestamp.after.max.ms": HOUR}, -DAY, False),
        ({"message.timestamp.type": "LogAppendTime"}, 0, False),
    ],
)
def test_event_time_is_used_only_if_topic_accepts_it(settings, age_ms, expected):
    settings = {"message.timestamp.type": "CreateTime"} | settings
    assert replay._accepts_timestamps(settings, np.array([START_MS - age_ms]), START_MS) is expected


@pytest.mark.service
def test_new_topic_receives_every_row_with_key_and_timestamp(broker, table):
    config = broker.make_config()
    replay.replay_table(table, config)
    records = sorted(
        broker.read_records(config.input.topics[0]),
        key=lambda record: (record.timestamp, record.key),
    )
    assert [record.timestamp for record in records] == table.time.tolist()
    assert records[1].key == b"p2"
    assert json.loads(records[1].value) == {
        "time": START_MS, "device": "p2", "flow": 1075.2, "rpm": 1480, "temp °C": 9.09,
    }  # fmt: skip


@pytest.mark.service
def test_rows_older_than_retention_get_send_time(broker, table):
    config = broker.make_config()
    broker.create_topic(config.input.topics[0], retention_ms=DAY, max_message_bytes=1000)
    with pytest.raises(UserError, match="time: time"):
        replay.replay_table(table, config.with_overrides({"channels": ["rpm"]}))
    replay.replay_table(table, config.with_overrides({"input": {"time": "ts"}}))
    records = broker.read_records(config.input.topics[0])
    assert [json.loads(record.value)["ts"] for record in records] == table.time.tolist()
    assert min(record.timestamp for record in records) > get_wall_clock_ms() - HOUR


@pytest.mark.service
@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"cleanup_policy": "compact"}, "compacted"), ({"max_message_bytes": 90}, "rejected a row")],
)
def test_topic_that_would_lose_rows_is_rejected(settings, cause, broker, table):
    config = broker.make_config()
    broker.create_topic(config.input.topics[0], **settings)
    with pytest.raises(UserError, match=cause):
        replay.replay_table(table, config)


def test_unreachable_broker_is_reported(table, monkeypatch):
    monkeypatch.setattr(clients, "_CONNECT_TIMEOUT_MS", 300)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        kafka = {"brokers": f"127.0.0.1:{bound_socket.getsockname()[1]}"}
        with pytest.raises(UserError, match="Cannot reach Kafka"):
            replay.replay_table(
                table, Config.from_settings({"kafka": kafka, "input": {"topics": ["t"]}})
            )
