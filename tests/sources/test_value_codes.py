"""Files and messages interpret boolean words and quality codes identically."""

import numpy as np
import polars as pl
import pytest

from stream.config import Config
from stream.sources.files.reader import read_table
from testkit.message_formats import encode_json
from tests.windowing.harness import START_MS, decode_messages


def make_records(**columns):
    rows = enumerate(zip(*columns.values(), strict=True))
    return [
        {"time": START_MS + 1000 * index, "device": "a", **dict(zip(columns, row, strict=True))}
        for index, row in rows
    ]


def read_as_file(records, **input_settings):
    config = Config.from_settings({"channels": ["x"], "input": input_settings})
    return read_table(pl.DataFrame(records), config).values[:, 0].tolist()


def read_as_messages(records, **input_settings):
    input_settings |= {"time": "time", "device": "device"}
    config = Config.from_settings({"channels": ["x"], "input": input_settings})
    readings, _ = decode_messages(config, list(map(encode_json, records)))
    return readings.value[~np.isnan(readings.value)].tolist()


def test_boolean_words_are_equal_in_files_and_messages():
    records = make_records(x=["TRUE", "false", "Yes", "no", "on", "OFF", "t", "F"])
    assert read_as_file(records) == read_as_messages(records) == [1, 0] * 4


def test_single_letter_without_its_opposite_is_missing_in_a_file():
    assert read_as_file(make_records(x=["0.5", "T", "0.25", "2.5"])) == [0.5, 0.25, 2.5]


@pytest.mark.parametrize(
    "quality",
    [
        ["Good", "Uncertain", "Bad", "Bad", "good (local)"],
        [1, 0, None, 0, 1],
        [192, 0, 64, 24, 216],
        [True, False, None, False, True],
    ],
    ids=str,
)
def test_quality_codes_are_equal_in_files_and_messages(quality):
    records = make_records(tag="xxxxx", value=[1.5, 2.5, 3.5, 4.5, 5.5], quality=quality)
    expected = [1.5, 3.5, 5.5] if None in quality else [1.5, 5.5]
    settings = {"channel": "tag", "value": "value", "quality": "quality"}
    assert read_as_file(records, **settings) == read_as_messages(records, **settings) == expected


@pytest.mark.parametrize(
    ("quality", "expected"),
    [
        (["Good", "Uncertain", "Uncertain", "Good"], [1.5, 4.5]),
        ([1, 0, 1, 1], [1.5, 3.5, 4.5]),
        ([0, 0, 1, 0], [1.5, 2.5, 3.5, 4.5]),
        (["valid", "bad", "valid", "valid"], [1.5, 3.5, 4.5]),
    ],
    ids=str,
)
def test_detected_quality_column_uses_shared_codes_only_for_known_convention(quality, expected):
    records = make_records(tag="xxxx", value=[1.5, 2.5, 3.5, 4.5], quality=quality)
    assert read_as_file(records) == expected


@pytest.mark.parametrize("bad_code", [0, "0", "Uncertain"])
def test_configured_quality_masks_wide_records_in_files_and_messages(bad_code):
    good_code = type(bad_code)(192)
    records = make_records(x=[1.5, 2.5, 3.5], state=[good_code, bad_code, good_code])
    expected = read_as_messages(records, quality="state")
    assert read_as_file(records, quality="state") == expected == [1.5, 3.5]


def test_wide_file_distinguishes_quality_codes_from_measurements():
    records = make_records(
        x=[1.5, 2.5, 3.5], x_quality=["Good", "Bad", "Good"], quality=[0.9, 1.0, 0.7]
    )
    table = read_table(pl.DataFrame(records), Config())
    np.testing.assert_array_equal(table.values, [[1.5, 0.9], [np.nan, 1], [3.5, 0.7]])
