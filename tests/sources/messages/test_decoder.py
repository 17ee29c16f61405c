import json
import logging
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.autoconfig.input_detection import detect_input_config
from stream.config import Config
from stream.errors import UserError
from testkit.message_formats import MESSAGE_ENCODERS, REGISTRY_FORMATS, encode_json
from tests.sources.messages.strategies import corrupt_message
from tests.windowing.harness import (
    START_MS,
    GridHarness,
    decode_messages,
    list_readings,
    list_rejections,
    make_config,
    make_message,
)


def decode_with_settings(values, keys=None, channels=("x",), **settings):
    config = Config.from_settings({"channels": list(channels), "input": settings})
    readings, statistics = decode_messages(config, values, keys)
    return list_readings(config, readings), statistics


@pytest.mark.parametrize(
    "literal", ["null", '"NaN"', "NaN", "1e999", "-Infinity", '"n/a"', "[1]", '""']
)
def test_non_numeric_value_is_masked_and_counted(literal):
    messages = make_message(0, x=1, y="?", z="3.5").replace(b'"?"', literal.encode())
    harness = GridHarness(channels=["x", "y", "z"]).send_messages([messages]).flush_rows()
    assert [harness.get_channel_values(channel) for channel in range(3)] == [[1], [None], [3.5]]
    assert (harness.input_statistics.reading_counts, harness.input_statistics.rejections) == (
        {"used": 2, "not_a_number": 1},
        [],
    )


def test_invalid_messages_are_skipped_rejected_or_masked(caplog):
    messages = [
        None,
        b"\xff\xfe no json",
        make_message(0, x=1, y=2, new=3, note="text"),
        make_message(10, x=1),
        make_message(20, x=1, y=2, blob="z" * 900_000),
        make_message(30, x=1, y=2, blob="z" * 2**20),
        b"[" * 100_000,
        make_message(30, x=1, deep=json.loads('{"a":' * 30 + "1" + "}" * 30)),
        b"42",
        make_message(30, other=1),
        b'{"time": 5, "x": 1}',
        b'{"device": "a", "x": 1}',
        b"\xef\xbb\xbf" + make_message(30, x=1, y=2, new=3),
    ]
    with caplog.at_level(logging.WARNING):
        harness = GridHarness(channels=["x", "y"]).send_messages(messages).flush_rows()
    assert (harness.get_row_seconds(), harness.get_channel_values(1)) == (
        [0, 10, 20, 30],
        [2, None, 2, 2],
    )
    assert sorted(list_rejections(harness.input_statistics)) == [
        (1, "malformed"), (5, "too_large"), (6, "too_deep"), (7, "too_deep"), (8, "malformed"),
        (9, "no_channels"), (10, "no_device"), (11, "no_time"),
    ]  # fmt: skip
    counts = harness.input_statistics.reading_counts
    assert (counts["tombstone"], counts["unknown_channel"], counts["used"]) == (1, 3, 7)
    assert [record.args for record in caplog.records] == [("new",), ("other",)]


def test_device_ids_are_preserved_unless_too_long():
    ids = ['say "hi"', "two\nlines", "</script>", "=cmd()", "Pümpe 水", "z" * 256, "z" * 10_000]
    harness = (
        GridHarness().send_messages([make_message(0, device, x=1) for device in ids]).flush_rows()
    )
    assert harness.store.list_devices() == ids[:-1]
    (rejection,) = harness.input_statistics.rejections
    assert (rejection.reason, rejection.device) == ("bad_device", None)
    assert len(rejection.detail) < 100


def test_numeric_device_ids_are_normalized():
    readings, _ = decode_messages(
        make_config(), [make_message(0, device, x=1) for device in (7, "7", 7.0)]
    )
    assert readings.device_names == ["7"]


def test_defaults_to_kafka_key_and_timestamp_and_ignores_replay_fields():
    readings, statistics = decode_with_settings([make_message(50, "other", x=1)], [b"p1"])
    assert (readings, statistics.reading_counts) == ([("p1", START_MS, "x", 1)], {})


@pytest.mark.parametrize(
    ("key", "device"),
    [
        (b'{"schema": {}, "payload": {"id": 7}}', "7"),
        (b'{"site": "north", "pump": "p1"}', "north/p1"),
        (b'"p1"', "p1"),
        (b'\0\0\0\0\x07"p1"', "p1"),
        ((1001).to_bytes(4), "1001"),
        ((10).to_bytes(8), "10"),
        ((-2).to_bytes(4, signed=True), "-2"),
        (b"1001", "1001"),
        ("Öl1".encode(), "Öl1"),
        (bytes(range(16)), "00010203-0405-0607-0809-0a0b0c0d0e0f"),
        (b"{not json", "{not json"),
        (b"\xff\x01", "\\xff\x01"),
    ],
)
def test_device_id_is_parsed_from_key(key, device):
    assert decode_with_settings([b'{"x": 1}'], [key])[0] == [(device, START_MS, "x", 1)]


def test_device_fields_are_joined_and_all_required():
    messages = [b'{"site": "n", "unit": 1, "x": 1}', b'{"unit": 1, "x": 2}']
    readings, statistics = decode_with_settings(
        messages, [b"k"] * 2, device=["@key", "site", "unit"]
    )
    assert readings == [("k/n/1", START_MS, "x", 1)]
    assert statistics.reading_counts == {"no_device": 1}


@pytest.mark.parametrize("exponent", range(-1, 10))
def test_telegraf_time_unit_may_be_any_power_of_ten(exponent):
    metric = {
        "name": "m",
        "fields": {"x": 1},
        "timestamp": START_MS * 10 ** (exponent + 1) // 10**4,
    }
    readings, _ = decode_with_settings([encode_json(metric)], [b"a"], ["m.x"], format="telegraf")
    assert readings == [("a", START_MS, "m.x", 1)]


def test_nested_value_is_masked_by_its_own_quality():
    messages = [encode_json({"x": {"value": 1, "quality": code}}) for code in ("Good", "Bad", 0)]
    readings, _ = decode_with_settings(messages, [b"a"] * 3, ["x.value"])
    assert [math.isnan(value) for *_, value in readings] == [False, True, False]


def test_message_without_key_requires_default_device():
    assert list_rejections(decode_with_settings([b'{"x": 1}'])[1]) == [(0, "no_device")]
    assert decode_with_settings([b'{"x": 1}'], default_device="pump")[0] == [
        ("pump", START_MS, "x", 1)
    ]


def test_dotted_path_matches_flat_and_nested_keys():
    messages = [b'{"m.id": "a", "pm2.5": 1}', b'{"m": {"id": "b"}, "pm2": {"5": 2}}']
    readings, statistics = decode_with_settings(messages, channels=["pm2.5"], device="m.id")
    assert (readings, statistics.reading_counts) == (
        [("a", START_MS, "pm2.5", 1), ("b", START_MS, "pm2.5", 2)],
        {},
    )


def test_records_inherit_message_fields_and_are_rejected_individually():
    messages = encode_json(
        {"id": "p1", "data": [{"t": 1, "x": 1}, 5, {"t": 2, "id": "p2", "x": 2}]}
    )
    readings, statistics = decode_with_settings([messages], records="data", device="id", time="t")
    assert readings == [("p1", 1000, "x", 1), ("p2", 2000, "x", 2)]
    assert list_rejections(statistics) == [(0, "malformed")]


def test_kepware_masks_bad_quality_and_splits_ids():
    tags = [
        ("L.P1.Motor.x", True),
        ("L.P2.Motor.x", False),
        ("L.P3.Motor.x", 192),
        ("L.P1.y", True),
    ]
    messages = encode_json(
        {"values": [{"id": name, "v": 1, "q": q, "t": START_MS} for name, q in tags]}
    )
    readings, statistics = decode_with_settings([messages], channels=["Motor.x"], format="kepware")
    assert [(device, math.isnan(value)) for device, _, _, value in readings] == [
        ("L.P1", False), ("L.P2", True), ("L.P3", False),
    ]  # fmt: skip
    assert (statistics.reading_counts, statistics.rejections) == ({"unknown_channel": 1}, [])


def test_unconfigured_series_is_not_dead_lettered():
    messages = [encode_json({"tag": tag, "value": 1}) for tag in ("x", "other", "skipped", None)]
    _, statistics = decode_with_settings(
        messages, [b"a"] * 4, channel="tag", value="value", ignore=["skipped"]
    )
    assert list_rejections(statistics) == [(3, "no_channels")]


def test_line_protocol_supports_escapes_strings_comments_and_multiple_lines():
    messages = (
        b"# a comment\n"
        b'pump,id=p\\ 1\\,a x=1i,note="a \\"b\\",\nx=9",y=t 1767225600000000000\r\n'
        b"\n"
        b"not a point\n"
        b"pump,id=p2 x=NaN,y=5u"
    )
    settings = {"format": "influx", "device": "id", "main_measurement": "pump"}
    readings, statistics = decode_with_settings([messages], channels=["x", "y"], **settings)
    assert str(sorted(readings)) == str(
        [("p 1,a", START_MS, "x", 1.0), ("p 1,a", START_MS, "y", 1.0),
         ("p2", START_MS, "x", math.nan), ("p2", START_MS, "y", 5.0)]
    )  # fmt: skip
    assert list_rejections(statistics) == [(0, "malformed")]


def test_series_are_not_merged_without_configured_tags():
    messages = b"disk,host=a,path=/ used=1\ndisk,host=a,path=/var used=2\nmem,host=a used=3"
    channels = ["disk.used[path:/]", "disk.used[path:/var]", "mem.used"]
    readings, _ = decode_with_settings(
        [messages], channels=[*channels, "used"], format="influx", device="tags.host"
    )
    assert [(name, value) for _, _, name, value in readings] == list(
        zip(channels, [1, 2, 3], strict=True)
    )


TEXT_FORMATS = [name for name in MESSAGE_ENCODERS if name not in REGISTRY_FORMATS]


def encode_valid_messages(name):
    return MESSAGE_ENCODERS[name]("line.p1", START_MS, {"x": 1.5, "y": 2.5})


@pytest.mark.parametrize("name", TEXT_FORMATS)
@settings(max_examples=30)
@given(st.data())
def test_corrupt_messages_do_not_crash_or_affect_other_messages(name, data):
    values, keys = map(list, zip(*encode_valid_messages(name), strict=True))
    config = detect_input_config(
        values, keys, [START_MS] * len(values), Config.from_settings({"step": "1s"})
    )
    corrupt_values = data.draw(st.lists(corrupt_message(values[0]), min_size=1, max_size=4))
    corrupt_keys = [data.draw(corrupt_message(keys[0] or b"p1")) for _ in corrupt_values]
    batch_readings, _ = decode_messages(config, values + corrupt_values, keys + corrupt_keys)
    pairs = zip(values + corrupt_values, keys + corrupt_keys, strict=True)
    single_readings = [
        reading
        for v, k in pairs
        for reading in list_readings(config, decode_messages(config, [v], [k])[0])
    ]
    assert str(list_readings(config, batch_readings)) == str(single_readings)
    assert GridHarness(config).add_readings(
        batch_readings
    ).flush_rows().input_statistics.reading_counts.total() == len(batch_readings)
    try:
        assert detect_input_config(
            corrupt_values, corrupt_keys, [START_MS] * len(corrupt_values), Config()
        ).channels
    except UserError as error:
        assert len(str(error)) < 400
