"""SenML, OPC UA PubSub, The Things Stack and Debezium, in the variants that they specify."""

import json

import pytest

from testkit.message_formats import encode_base64_decimal, encode_json, encode_things_stack
from tests.sources.messages.harness import detect_and_decode
from tests.windowing.harness import START_MS, decode_messages, list_rejections

SECONDS, ISO_TIME, LATER_ISO_TIME = START_MS // 1000, "2026-01-01T00:00:00Z", "2026-01-01T00:00:05Z"


@pytest.mark.parametrize(
    ("pack", "expected"),
    [
        (
            [{"bn": "a:", "bt": SECONDS, "bv": 10, "n": "x", "v": 1}, {"n": "x", "t": -1.5, "v": 2},
             {"bn": "b/", "n": "on", "vb": True}, {"bs": 100, "n": "kwh", "s": 5}],
            [("a", 0, "x", 11), ("a", -1500, "x", 12), ("b", 0, "on", 1), ("b", 0, "kwh", 105)],
        ),
        ([{"bn": "a:", "bt": SECONDS + 1}, {"n": "x", "v": 0}], [("a", 1000, "x", 0)]),
        ([{"n": "urn:dev:a:x", "t": SECONDS + 1, "v": 1}], [("urn:dev:a", 1000, "x", 1)]),
        ([{"bn": "a/x", "v": 1}, {"t": -5, "v": 2}], [("a", 0, "x", 1), ("a", -5000, "x", 2)]),
        (
            [{"bn": "urn:dev:ow:10e2", "bu": "%RH", "v": 1}, {"u": "lat", "v": 2}],
            [("urn:dev:ow:10e2", 0, "%RH", 1), ("urn:dev:ow:10e2", 0, "lat", 2)],
        ),
        ([{"n": "x", "v": 1}], [("key", 0, "x", 1)]),
        ([{"bn": "/3303/0/", "n": "5700", "v": 1}], [("key", 0, "/3303/0/5700", 1)]),
    ],
)  # fmt: skip
def test_senml_resolves_base_fields(pack, expected):
    config, readings, _ = detect_and_decode([pack], [b"key"])
    assert config.input.format == "senml"
    assert [(d, time - START_MS, name, v) for d, time, name, v in readings] == expected


@pytest.mark.parametrize("fields", [{"bver": 11}, {"encrypted_": True}, {"bt": "now"}, {"bn": 5}])
def test_senml_pack_that_cannot_be_understood_is_rejected(fields):
    record = {"bn": "a:", "n": "x", "v": 1}
    _, readings, statistics = detect_and_decode([[record], [record | fields]], format="senml")
    assert (len(readings), list_rejections(statistics)) == (1, [(1, "malformed")])


def make_data_set(payload, **header):
    return {"DataSetWriterId": "press", "Timestamp": ISO_TIME, "Payload": payload} | header


@pytest.mark.parametrize(
    ("field", "header", "expected"),
    [
        (1.5, {}, 1.5),
        ({"Type": 8, "Body": "15"}, {}, 15),
        ({"UaType": 11, "Value": 1.5}, {}, 1.5),
        ({"Value": {"Type": 11, "Body": 1.5}, "Status": 0x00960000}, {}, 1.5),
        ({"Value": 1.5, "StatusCode": {"Symbol": "Good"}}, {}, 1.5),
        ({"Value": 1.5, "SourceTimestamp": "0001-01-01T00:00:00Z"}, {"Status": 2**30}, 1.5),
        ({"Value": 0, "Status": 0x80050000}, {}, None),
        ({"Value": 0, "StatusCode": {"Code": 0x40900000}}, {}, None),
        ({"Value": 0, "Status": "BadNoCommunication"}, {}, None),
        ({"Type": 19, "Body": 0x80050000}, {}, None),
        ({"UaType": 19, "Value": {"Code": 0x80050000}}, {}, None),
        ({"Code": 0x80050000, "Symbol": "BadCommunicationError"}, {}, None),
        (0, {"Status": {"Code": 2**31}}, None),
    ],
)
def test_opcua_value_is_masked_unless_its_status_is_good(field, header, expected):
    messages = [make_data_set({"x": 1}), make_data_set({"x": field}, **header)]
    config, readings, _ = detect_and_decode(messages)
    assert (config.channel_names, readings[1]) == (["x"], ("press", START_MS, "x", expected))


@pytest.mark.parametrize(
    ("message", "device"),
    [
        ([make_data_set({"x": 1})], "press"),
        ({"MessageType": "ua-data", "Messages": make_data_set({"x": 1})}, "press"),
        (make_data_set({"x": 1}, DataSetWriterId=4, DataSetWriterName="oven"), "oven"),
        (make_data_set({"x": 1}, DataSetWriterId=4, PublisherId="edge"), "edge/4"),
        ({"x": {"Value": 1, "SourceTimestamp": ISO_TIME}}, "key"),
    ],
)
def test_opcua_headers_are_optional(message, device):
    assert detect_and_decode([message], [b"key"])[1] == [(device, START_MS, "x", 1)]


@pytest.mark.parametrize(("frame", "delay_ms"), [("ua-deltaframe", 0), ("ua-keyframe", 5000)])
def test_opcua_key_frame_holds_unchanged_values(frame, delay_ms):
    payload = {
        "x": {"Value": 1, "SourceTimestamp": ISO_TIME},
        "y": {"Value": 2, "SourceTimestamp": LATER_ISO_TIME},
    }
    control_messages = [{"MessageType": kind} for kind in ("ua-keepalive", "ua-metadata")]
    messages = [make_data_set(payload, MessageType=frame), *control_messages]
    _, readings, statistics = detect_and_decode(messages)
    assert [time - START_MS for _, time, _, _ in readings] == [delay_ms, 5000]
    assert (statistics.reading_counts, statistics.rejections) == ({"tombstone": 2}, [])


def test_things_stack_reads_only_decoded_uplinks():
    uplink = json.loads(encode_things_stack("node", START_MS, {"x": 1.5})[0][0])
    header = {"end_device_ids": uplink["end_device_ids"], "received_at": ISO_TIME}
    messages = [
        uplink,
        {"result": uplink},
        header | {"join_accept": {}},
        header | {"uplink_message": {"f_cnt": 1}},
        header | {"uplink_message": {"f_port": 1, "frm_payload": "AA=="}},
    ]
    _, readings, statistics = detect_and_decode(messages)
    assert readings == [("node", START_MS, "x", 1.5)] * 2
    assert statistics.reading_counts == {"tombstone": 2, "no_channels": 1}


def make_change_event(index, operation="c", **row):
    source = {"ts_ms": START_MS + 1000 * index + 7, "lsn": 500 + index}
    return {"before": None, "after": row or None, "source": source, "op": operation}


DECIMAL_FIELD = {
    "field": "x",
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2"},
}


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_debezium_decodes_decimals_and_skips_deletes(separators):
    schema = {"fields": [{"field": "after", "fields": [DECIMAL_FIELD]}]}
    y = {"scale": 1, "value": encode_base64_decimal(15)}
    events = [
        make_change_event(0, id=1, pump="a", read_at=ISO_TIME, x=encode_base64_decimal(-6125), y=y),
        make_change_event(1, id=2, pump="a", read_at=LATER_ISO_TIME, x=2.5, y=None),
        make_change_event(2, "d"),
    ]
    messages = [
        json.dumps({"schema": schema, "payload": event}, separators=separators).encode()
        for event in events
    ]
    _, readings, statistics = detect_and_decode(messages, [b'{"id":1}', b'{"id":2}', b'{"id":1}'])
    assert readings == [
        ("a", START_MS, "x", -61.25), ("a", START_MS, "y", 1.5),
        ("a", START_MS + 5000, "x", 2.5), ("a", START_MS + 5000, "y", None),
    ]  # fmt: skip
    assert statistics.reading_counts == {"tombstone": 1}


def test_flattened_connect_payload_decodes_decimals_and_dates():
    schema = {"fields": [DECIMAL_FIELD, {"field": "day", "name": "io.debezium.time.Date"}]}
    payload = {"day": SECONDS // 86_400, "x": encode_base64_decimal(150), "__lsn": 5}
    _, readings, _ = detect_and_decode([{"schema": schema, "payload": payload}], [b"a"])
    assert readings == [("a", START_MS, "x", 1.5)]


def test_debezium_update_without_its_own_time_uses_commit_time():
    events = [make_change_event(n, "u", id=7, installed_at=ISO_TIME, x=n) for n in range(4)]
    _, readings, _ = detect_and_decode(events, [b'{"id":7}'] * 4)
    assert readings == [("7", START_MS + 1000 * n + 7, "x", n) for n in range(4)]


def test_debezium_row_id_is_not_the_device():
    events = [make_change_event(n, id=n, x=n) for n in range(4)]
    config, readings, _ = detect_and_decode(events, [b'{"id":%d}' % n for n in range(4)])
    assert ({device for device, *_ in readings}, config.channel_names) == ({"device"}, ["x"])
    assert not decode_messages(config, [encode_json(events[0])])[1].rejections


def test_decimals_without_schema_are_reported():
    notes = []
    events = [make_change_event(n, x=encode_base64_decimal(6000 + n), y=1) for n in range(4)]
    assert detect_and_decode(events, notes=notes)[0].channel_names == ["y"]
    assert "'x' look like Kafka Connect decimals" in notes[0]


def test_radio_metadata_of_other_lorawan_servers_is_omitted():
    uplink = {
        "deviceName": "a",
        "fPort": 1,
        "dr": 5,
        "object": {"x": 1},
        "txInfo": {"frequency": 8},
    }
    assert detect_and_decode([uplink])[1] == [("a", START_MS, "x", 1)]


def test_data_values_in_generic_json_are_masked_by_status():
    fields = {"x": {"Value": 0, "StatusCode": 2**31}, "y": {"Value": 2, "StatusCode": 0}}
    messages = [{"device": "a"} | fields, {"device": "a", "x": fields["y"]}]
    assert [reading[2:] for reading in detect_and_decode(messages)[1]] == [
        ("x.Value", None), ("y.Value", 2), ("x.Value", 2),
    ]  # fmt: skip
