import base64
import hashlib
import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stream.batches.alerts import Alert, Cause
from stream.batches.forecasts import Forecasts
from stream.batches.readings import Rejection, Rows
from stream.batches.results import ScoredBatch
from stream.batches.scores import Scores, ScoreStatus
from stream.config import Config
from stream.outputs import OutputEncoder
from stream.outputs.message_types import MESSAGE_TYPES, SCHEMA_DIRECTORY, build_json_schema
from stream.outputs.rounding import round_normal_ranges

UNESCAPED_NAME = 'a"b\\c\n</script>\u2028é💧]},'
RECORD_POSITION = {"topic": "in", "partition": 1, "offset": 2, "timestamp": 3}


def make_encoder(channels, max_message_bytes=1_000_000):
    return OutputEncoder(
        Config.from_settings({"step": "1m", "channels": list(channels)}), max_message_bytes
    )


def reject_constant(constant):
    raise AssertionError(f"{constant} is not valid JSON")


def parse_messages(topic, values):
    """Return the parsed `values`, after validating each against the schema of `topic`."""
    schema = json.loads((SCHEMA_DIRECTORY / f"{topic}.json").read_text())
    messages = [json.loads(value, parse_constant=reject_constant) for value in values]
    for message in messages:
        jsonschema.Draft202012Validator(schema).validate(message)
    return messages


def make_forecast_batch(value, half_width, devices=None):
    names = np.array(devices or [f"d{index}" for index in range(len(value))], object)
    network = np.array(["card", None] * len(value), object)[: len(value)]
    forecasts = Forecasts(
        names, np.arange(len(value)), network, value, value - half_width, value + half_width
    )
    return ScoredBatch(None, None, None, forecasts, "v1")


def get_series(message, name):
    return np.array([band[name] for band in message["channels"].values()], float)


@pytest.mark.parametrize("topic", MESSAGE_TYPES)
def test_published_schema_is_current(topic):
    published = (SCHEMA_DIRECTORY / f"{topic}.json").read_bytes()
    assert published == build_json_schema(topic), "run `make generate`"
    jsonschema.Draft202012Validator.check_schema(json.loads(published))


def test_scores_are_not_rounded_across_the_threshold_and_nan_is_null():
    score = np.array([np.nextafter(np.float32(1), 0), 1, 1e-12, np.nan], np.float32)
    channel = np.array([[1, 0, -1], [0, -1, -1], [0, 1, -1], [-1, -1, -1]])
    actual, flags = np.full((4, 3), 1e9 + 0.25), np.ones(4, bool)
    scores = Scores(
        score, score / 2, np.array([0, 0, 0, ScoreStatus.WARMING_UP]), np.arange(4),
        np.array([1, 1, 1, 0.5], np.float32), channel, np.full((4, 3), 0.3, np.float32),
        actual, actual * np.nan, actual - 1, actual + 1, flags, flags, actual, actual,
    )  # fmt: skip
    rows = Rows(np.arange(4), np.array([UNESCAPED_NAME] * 4, object), np.arange(4), actual, flags)
    keys, values = make_encoder(["temp", UNESCAPED_NAME]).encode_scores(
        ScoredBatch(rows, scores, None, None, None)
    )
    below, at_threshold, tiny, unknown = parse_messages("scores", values)
    assert keys == [UNESCAPED_NAME.encode()] * 4
    assert (below["score"], below["anomalous"]) == (0.9999999, False)
    assert (at_threshold["score"], at_threshold["anomalous"], at_threshold["reconstruction"]) == (
        1,
        True,
        0.5,
    )
    assert tiny["score"] == pytest.approx(1e-12, rel=1e-5, abs=0)
    assert below["channels"] == [
        {
            "channel": name,
            "share": 0.3,
            "actual": 1e9 + 0.25,
            "expected": None,
            "lower": 1e9 - 0.75,
            "upper": 1e9 + 1.25,
        }
        for name in (UNESCAPED_NAME, "temp")
    ]
    assert unknown == {
        "device": UNESCAPED_NAME, "time": 3, "score": None, "anomalous": False,
        "status": "warming_up", "model": None, "reconstruction": None, "progress": 0.5,
        "history": 3, "channels": [], "group": None, "labels": {},
    }  # fmt: skip


@pytest.mark.parametrize(
    ("level", "half_width"), [(0, 1), (1e9, 1), (1e-9, 1e-11), (-40, 0.01), (0, 1e7), (1e30, 1e25)]
)
def test_forecast_precision_follows_the_band_width(level, half_width):
    value = level + half_width * np.random.default_rng(0).normal(size=(2, 2, 50))
    value[0, 1] = np.nan
    keys, values = make_encoder(["a", UNESCAPED_NAME]).encode_forecasts(
        make_forecast_batch(value, half_width, [UNESCAPED_NAME, "b"])
    )
    assert keys == [UNESCAPED_NAME.encode(), b"b"]
    messages = parse_messages("forecasts", values)
    assert [(message["origin"], message["network"], message["step"]) for message in messages] == [
        (0, "card", 60_000),
        (1, None, 60_000),
    ]
    for message, expected in zip(messages, value, strict=True):
        assert list(message["channels"]) == ["a", UNESCAPED_NAME]
        for name, shift in (("value", 0), ("lower", -half_width), ("upper", half_width)):
            np.testing.assert_allclose(
                get_series(message, name), expected + shift, 0, half_width / 100
            )


@given(arrays(float, (2, 1, 5)), st.sampled_from([0.0, np.nan, 1e-300, 1.0]))
def test_any_floats_encode_as_valid_json(value, half_width):
    for message, expected in zip(
        parse_messages(
            "forecasts",
            make_encoder("a").encode_forecasts(make_forecast_batch(value, half_width))[1],
        ),
        value,
        strict=True,
    ):
        expected = np.where(np.isfinite(expected), expected, np.nan)
        tolerance = np.nan_to_num(half_width) / 99
        np.testing.assert_allclose(get_series(message, "value"), expected, 0, tolerance)


def test_rounded_forecast_stays_inside_its_band_and_range():
    minimum, maximum = 1 / 3, 2 / 3
    batch = make_forecast_batch(np.linspace(0.3, 0.7, 500).reshape(1, 1, -1), 0.1)
    for array in batch.forecasts.value, batch.forecasts.lower, batch.forecasts.upper:
        array.clip(minimum, maximum, out=array)
    (message,) = parse_messages("forecasts", make_encoder("a").encode_forecasts(batch)[1])
    value, lower, upper = (get_series(message, name) for name in ("value", "lower", "upper"))
    assert ((minimum <= lower) & (lower <= value) & (value <= upper) & (upper <= maximum)).all()
    assert (lower.min(), upper.max()) == (0.3334, 0.6666)


def test_zero_width_band_keeps_its_exact_value_in_the_fewest_digits():
    value = np.array([5, 0.1 + 0.2, -23.45, 1e-30, 0.123456]).reshape(1, -1, 1).repeat(2, axis=2)
    half_width = np.zeros_like(value)
    half_width[0, -1, 1] = 10
    (text,) = make_encoder("abcde").encode_forecasts(make_forecast_batch(value, half_width))[1]
    (message,) = parse_messages("forecasts", [text])
    np.testing.assert_array_equal(get_series(message, "value"), value[0])
    assert b'"a":{"value":[5.0,5.0],' in text and b'"upper":[-23.45,-23.45]' in text


def test_normal_range_is_rounded_unless_a_bound_would_reach_the_reading():
    band = 2.123456, 1.003456, 3.246789
    actual = np.array([7, np.nan, 1.004, 1.01, 3.245, band[2]])
    rounded = round_normal_ranges(actual, tuple(np.full(len(actual), each) for each in band))
    assert list(map(tuple, rounded.T)) == [(2.12, 1.01, 3.24)] * 2 + [band] * 4


def test_forecast_json_is_independent_of_its_batch():
    batch = make_forecast_batch(np.random.default_rng(0).normal(size=(40, 7, 96)), 1.0)
    encode_forecasts = make_encoder("abcdefg").encode_forecasts
    single_batches = [replace(batch, forecasts=batch.forecasts[[index]]) for index in range(40)]
    expected = [encode_forecasts(single_batch)[1][0] for single_batch in single_batches]
    assert encode_forecasts(batch)[1] == expected
    assert encode_forecasts(make_forecast_batch(np.zeros((0, 7, 96)), 1.0)) == ([], [])


@pytest.mark.parametrize(("channel_count", "horizon"), [(40, 24), (1, 2000), (3, 700)])
def test_oversized_forecast_is_split_losslessly(channel_count, horizon):
    names = [f"channel {index}" for index in range(channel_count)]
    value = np.random.default_rng(0).normal(size=(2, channel_count, horizon))
    batch = make_forecast_batch(value, np.linspace(1, 100, horizon))
    keys, values = make_encoder(names, 4000).encode_forecasts(batch)
    assert max(len(key) + len(text) for key, text in zip(keys, values, strict=True)) <= 4000
    parts = parse_messages("forecasts", values)
    assert [part["device"].encode() for part in parts] == keys
    for unsplit in parse_messages("forecasts", make_encoder(names).encode_forecasts(batch)[1]):
        device_parts = [part for part in parts if part["device"] == unsplit["device"]]
        assert [(part["part"], part["parts"]) for part in device_parts] == [
            (index + 1, len(device_parts)) for index in range(len(device_parts))
        ]
        joined = {name: {"value": [], "lower": [], "upper": []} for name in names}
        for part in device_parts:
            for name, band in part["channels"].items():
                assert part["first_lead"] == len(joined[name]["value"]) + 1
                for field, numbers in band.items():
                    joined[name][field] += numbers
        assert joined == unsplit["channels"]


def test_alerts_contain_every_field():
    contribution = Cause("temp", 1.0, float("nan"), 2.0)
    alert = Alert(
        id="1",
        event="opened",
        kind="anomaly",
        device=UNESCAPED_NAME,
        time=2,
        started=1,
        channels=(contribution,),
    )
    keys, values = make_encoder("a").encode_alerts([alert])
    (message,) = parse_messages("alerts", values)
    assert keys == [UNESCAPED_NAME.encode()]
    assert set(message) == set(Alert.__struct_fields__)
    assert message["channels"][0]["actual"] is None


def test_dead_letter_contains_the_original_bytes():
    value = b'{"temp": \xff}'
    key, text = make_encoder("a").encode_dead_letter(
        Rejection(0, "malformed"), value=value, key=b"\xfe", **RECORD_POSITION
    )
    (letter,) = parse_messages("dead-letter", [text])
    assert (key, base64.b64decode(letter["value"]), letter["cut"]) == (b"\xfe", value, False)
    assert letter["text"] == '{"temp": \\xff}'


def test_dead_letter_without_a_record_is_keyed_by_device():
    key, text = make_encoder("a").encode_dead_letter(Rejection(-1, "late", device="p"))
    assert (key, parse_messages("dead-letter", [text])[0]["value"]) == (b"p", None)


@pytest.mark.parametrize("max_message_bytes", [2000, 1_000_000])
def test_oversized_dead_letter_is_truncated_and_keeps_position_and_hash(max_message_bytes):
    value, long_text = b"\x00" * 999_999, "\x01" * 500_000
    rejection = Rejection(0, "malformed", long_text, long_text)
    key, text = make_encoder("a", max_message_bytes).encode_dead_letter(
        rejection, value=value, key=value, **RECORD_POSITION
    )
    (letter,) = parse_messages("dead-letter", [text])
    assert max_message_bytes - 10 < len(key) + len(text) <= max_message_bytes
    assert letter["cut"] and value.startswith(base64.b64decode(letter["value"]))
    assert (letter["topic"], letter["partition"], letter["offset"]) == ("in", 1, 2)
    assert (letter["size"], letter["sha256"]) == (len(value), hashlib.sha256(value).hexdigest())
