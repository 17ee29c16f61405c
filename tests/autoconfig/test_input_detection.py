import numpy as np
import pytest

from stream.autoconfig.input_detection import detect_input_config
from stream.config import Config
from stream.errors import UserError
from testkit.message_formats import (
    MESSAGE_ENCODERS,
    encode_json,
    register_reading_schemas,
    serve_schema_registry,
)
from tests.windowing.harness import START_MS, GridHarness, to_epoch_ms

CHANNELS, DEVICES = ["temp", "rpm", "amps"], ["line.p1", "line.p2"]
VALUES = np.random.default_rng(0).normal(50, 10, (20, 2, 3))


def detect_config(documents, keys=None, **settings):
    values = [item if isinstance(item, bytes) else encode_json(item) for item in documents]
    keys = keys or [None] * len(values)
    return detect_input_config(
        values, keys, [START_MS] * len(values), Config.from_settings(settings)
    )


def get_input_settings(config):
    return {
        key: value
        for key, value in config.get_explicit_settings()["input"].items()
        if key != "format"
    }


@pytest.mark.parametrize("name", MESSAGE_ENCODERS)
def test_every_format_is_detected_and_decoded(name):
    messages = [
        message
        for row, line in enumerate(VALUES.tolist())
        for device, values in zip(DEVICES, line, strict=True)
        for message in MESSAGE_ENCODERS[name](
            device, to_epoch_ms(10 * row), dict(zip(CHANNELS, values, strict=True))
        )
    ]
    values, keys = map(list, zip((b"invalid", None), *messages, strict=True))
    with serve_schema_registry() as registry:
        register_reading_schemas(registry, CHANNELS)
        config = detect_config(values, keys, step="10s", input={"registry": {"url": registry.url}})
        harness = GridHarness(config).send_messages(values, keys).flush_rows()
    assert config.channel_names == CHANNELS
    assert harness.input_statistics.reading_counts == {"used": VALUES.size, "malformed": 1}
    for index, device in enumerate(DEVICES):
        assert harness.get_row_seconds(device) == list(range(0, 200, 10))
        np.testing.assert_array_equal(harness.get_rows(device).values, VALUES[:, index])


def generate_host_points(second):
    disks = {"a": {"/": "sda1", "/var": "sda2"}, "b": {"/": "nvme0n1"}}
    for host, mounts in disks.items():
        tags = {"host": host, "rack": f"r-{host}", "agent": f"1.{second // 30}"}
        yield "mem", tags, 1
        yield "swap", tags, 2
        for path, device in mounts.items():
            yield "disk", tags | {"path": path, "device": device, "fstype": "ext4"}, 2 + len(path)
        for queue in ("in", "out"):
            yield "queue", tags | {"way": queue}, 10 + len(queue)


@pytest.mark.parametrize("use_line_protocol", [False, True], ids=["telegraf", "influx"])
def test_channel_name_combines_measurement_field_and_series_tags(use_line_protocol):
    def encode_point(second, name, tags, used):
        if use_line_protocol:
            tag_set = ",".join(f"{key}={value}" for key, value in tags.items())
            return f"{name},{tag_set} used={used}i {to_epoch_ms(second)}000000".encode()
        return encode_json(
            {"name": name, "tags": tags, "fields": {"used": used}, "timestamp": to_epoch_ms(second)}
        )

    messages = [
        encode_point(second, *point)
        for second in range(0, 60, 10)
        for point in generate_host_points(second)
    ]
    config = detect_config(messages, step="10s", grid={"close_when_complete": True})
    assert config.channel_names == [
        "mem.used", "swap.used", "disk.used[path:/]", "disk.used[path:/var]",
        "queue.used[way:in]", "queue.used[way:out]",
    ]  # fmt: skip
    harness = GridHarness(config).send_messages(messages)
    np.testing.assert_array_equal(harness.get_rows("a").values, [[1, 2, 3, 6, 12, 13]] * 6)
    np.testing.assert_array_equal(harness.get_rows("b").values, [[1, 2, 3, np.nan, 12, 13]] * 6)
    assert not harness.get_rows("b").faulty.any()
    assert harness.input_statistics.reading_counts == {"used": 66}


def test_ids_sequence_numbers_times_and_text_are_not_channels():
    messages = [
        {
            "id": row,
            "seq": row,
            "deviceId": 7,
            "ts": to_epoch_ms(row),
            "receivedAt": to_epoch_ms(row + 1),
        }
        | {"state": "fine", "t": 21.5, "uptime": 1_800_000_000 + row, "v": 230, "name": "north"}
        for row in range(10)
    ]
    config = detect_config(messages)
    assert config.channel_names == ["t", "uptime", "v"]
    assert get_input_settings(config) == {
        "time": "ts",
        "device": "deviceId",
        "ignore": ("id", "seq", "receivedAt"),
    }


@pytest.mark.parametrize(
    ("fields", "keyed", "expected"),
    [
        (
            lambda pump: {"site": "north", "pump": f"p{pump}"},
            False,
            {"device": "pump", "labels": ("site",)},
        ),
        (lambda pump: {"unit": pump}, True, {"device": "unit"}),
        (lambda pump: {"name": "telemetry"}, True, {}),
        (lambda pump: {}, False, {"default_device": "device"}),
    ],
)
def test_device_field_is_detected_under_any_name(fields, keyed, expected):
    pumps = [(row, pump) for row in range(5) for pump in (1, 2)]
    messages = [{"time": to_epoch_ms(row), "x": 0.5, **fields(pump)} for row, pump in pumps]
    config = detect_config(messages, [b"%d" % pump if keyed else None for _, pump in pumps])
    assert (get_input_settings(config), config.channel_names) == (
        {"time": "time", **expected},
        ["x"],
    )


def test_array_is_records_path_only_if_it_contains_the_numbers():
    inside = [{"device": "a", "data": [{"ts": to_epoch_ms(row), "x": 1.5}]} for row in range(5)]
    outside = [{"device": "a", "x": 1.5, "y": 2.5, "alarms": [{"code": 3}]}] * 5
    assert get_input_settings(detect_config(inside)) == {
        "records": "data",
        "time": "ts",
        "device": "device",
    }
    assert get_input_settings(detect_config(outside)) == {"device": "device"}


def test_explicit_settings_are_preserved():
    messages = [{"device": "a", "site": "n", "ts": START_MS, "sent": "01/02/2026", "x": 1, "y": 2}]
    settings = {"device": "site", "time": "sent", "time_format": "%d/%m/%Y"}
    config = detect_config(messages, input=settings, channels=["y"])
    assert (get_input_settings(config), config.channel_names) == (settings, ["y"])


@pytest.mark.parametrize(
    ("messages", "error_pattern"),
    [
        ([], "no messages"),
        ([b"<xml/>"], "Unrecognized message format"),
        ([b"\0\0\0\0\x07abc"], r"input\.registry\.url"),
        ([{"device": "a", "time": "01/02/2026 10:00", "x": 1}], r"input\.time_format"),
        ([{"device": "a", "note": "text"}], "no numbers"),
        ([{"device": "a"} | {f"c{n}": 1 for n in range(1001)}], "1001 channels"),
    ],
)
def test_unusable_sample_error_names_cause(messages, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        detect_config(messages)


def test_duration_and_uptime_are_not_detected_as_time():
    with_duration = [{"time": 1.5 + n, "timestamp": to_epoch_ms(n), "x": 1} for n in range(9)]
    assert detect_config(with_duration).input.time == "timestamp"
    uptimes = [{"ts": 1000 * n, "x": 1} for n in range(9)]
    with pytest.raises(UserError, match=r"input\.ignore"):
        detect_config(uptimes)
    assert detect_config(uptimes, input={"ignore": ["ts"]}).input.time is None


def test_time_format_applies_to_numeric_time():
    documents = [{"ts": 20260101000000 + n, "x": 1} for n in range(9)]
    assert detect_config(documents, input={"time_format": "%Y%m%d%H%M%S"}).input.time == "ts"


@pytest.mark.parametrize("field", ["tag", "name", "n", "sensor_id"])
def test_long_layout_is_detected_despite_extra_numeric_field(field):
    documents = [
        {"device": "p1", "ts": to_epoch_ms(n), field: name, "value": n, "rssi": -50}
        for n in range(9)
        for name in CHANNELS
    ]
    assert detect_config(documents).channel_names == CHANNELS


def test_device_name_field_is_not_detected_as_channel():
    documents = [
        {"ts": to_epoch_ms(n), "name": name, "value": n, "x": 1} for n in range(9) for name in "ab"
    ]
    config = detect_config(documents)
    assert (config.input.device, config.channel_names) == ("name", ["value", "x"])


def test_status_field_is_not_detected_as_device():
    documents = [
        {"ts": to_epoch_ms(n), "run_state": "idle" if n < 5 else "busy", "x": n} for n in range(9)
    ]
    assert detect_config(documents).input.device is None


def test_omitted_fields_are_logged(caplog):
    with caplog.at_level("INFO", "stream"):
        detect_config([{"ts": to_epoch_ms(n), "temp": f"{n},5", "x": n} for n in range(9)])
    assert "'temp'" in caplog.text
