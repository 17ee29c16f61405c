"""Series that share a file are separated, or the error names the column that separates them."""

from datetime import timedelta

import numpy as np
import pytest

from stream.errors import UserError
from stream.sources.files import series_analysis
from tests.sources.files.sample_table import START, format_csv, format_series_csv


def generate_rows(keys, delay_seconds=0, minutes=range(40), keep_fraction=1.0):
    """Return a line per minute for each of `keys`, whose levels differ."""
    rng = np.random.default_rng(0)
    rows = [
        [
            START + timedelta(minutes=minute, seconds=delay_seconds * index),
            *key,
            round(20 * (index + 1) + rng.normal(), 2),
        ]
        for minute in minutes
        for index, key in enumerate(keys)
    ]
    return [row for row in rows if rng.random() < keep_fraction]


@pytest.mark.parametrize("keep_fraction", [1, 0.6])
@pytest.mark.parametrize("delay_seconds", [0, 0.1, 30])
@pytest.mark.parametrize("name", ["site", "Werk"])
def test_second_column_separates_devices(name, delay_seconds, keep_fraction, read_content):
    keys = [("A", "m0"), ("B", "m0"), *(("A", f"m{index}") for index in range(1, 20))]
    rows = generate_rows(keys, delay_seconds, keep_fraction=keep_fraction)
    table = read_content(format_csv(rows, ["time", name, "machine", "temp"]))
    assert table.devices == sorted(map("/".join, keys))


def test_series_with_equal_levels_and_jitter_are_separated(read_content):
    rows = generate_rows([("a",), ("b",), ("c",)], 0.4, range(100), 0.6)
    rows = [[time, key, value % 1] for time, key, value in rows]
    assert read_content(format_csv(rows, ["time", "Messstelle", "x"])).devices == ["a", "b", "c"]


def test_three_columns_separate_devices(read_content):
    keys = [(a, b, c, "rev 2") for a in "AB" for b in "xy" for c in "12"]
    table = read_content(format_csv(generate_rows(keys), ["time", "a", "b", "unit", "fw", "x"]))
    assert table.devices == ["/".join(key[:3]) for key in keys]


def test_duplicates_beyond_the_first_sample_are_found(read_content, monkeypatch):
    monkeypatch.setattr(series_analysis, "_SAMPLE_LINE_COUNT", 100)
    rows = generate_rows([("A", "m")], minutes=range(300))
    rows += generate_rows([("B", "m")], minutes=range(250, 300))
    table = read_content(format_csv(rows, ["time", "site", "machine", "x"]))
    assert table.devices == ["A/m", "B/m"]


def test_entities_that_report_on_change_are_channels(read_content):
    rows = generate_rows([("sensor.a",), ("sensor.b",), ("sensor.c",)], 0.1, range(200), 0.6)
    rows[5][2] = "unavailable"
    table = read_content(format_csv(rows, ["last_changed", "entity_id", "state"]))
    assert table.config.channel_names == ["sensor.a", "sensor.b", "sensor.c"]
    assert table.config.step == 60_000


def test_annotated_blocks_keep_measurements_and_tags_apart(read_content):
    def format_block(tag_names, keys):
        header = ["", "table", "_time", "_field", "_measurement", "host", *tag_names, "_value"]
        rows = [["", 0, *row] for row in generate_rows(keys)]
        return "#datatype,long" + ",string" * (len(header) - 2) + "\n" + format_csv(rows, header)

    blocks = [
        format_block([], [("used", name, host) for name in ("mem", "swap") for host in "ab"]),
        format_block(["path"], [("used", "disk", "a", path) for path in ("var", "home")]),
    ]
    table = read_content("\n".join(blocks))
    assert table.devices == ["a", "b"]
    assert table.config.channel_names == [
        "disk.used/home",
        "disk.used/var",
        "mem.used",
        "swap.used",
    ]
    assert np.isfinite(table.values).sum() == 240


def test_numeric_column_that_separates_series_is_named(read_content):
    text = format_csv(generate_rows([(10,), (30,)]), ["time", "depth", "temp"])
    with pytest.raises(UserError, match=r"differ in 'depth'.*input\.device"):
        read_content(text, "step=1m")
    assert read_content(text, "input.device=depth").devices == ["10", "30"]


def test_numeric_column_that_separates_one_device_is_named(read_content):
    keys = [(2, "m0"), *((1, f"m{index}") for index in range(15))]
    with pytest.raises(UserError, match="differ in 'Werk'"):
        read_content(format_csv(generate_rows(keys), ["time", "Werk", "machine", "x"]))


def test_conflicting_values_without_a_separating_column_require_a_step(read_content):
    text = format_csv(generate_rows([(), ()]), ["time", "temp"])
    with pytest.raises(UserError, match="first line 3, and no column separates them"):
        read_content(text)
    assert len(read_content(text, "step=1m")) == 80


def test_categories_of_one_series_do_not_split_it(read_content):
    wind = np.random.default_rng(0).choice(["NE", "SW"], 200)
    text = format_series_csv(wind=wind, speed=[5.5 + 10 * (name == "NE") for name in wind])
    assert read_content(text).devices == ["device"]


def test_clock_that_is_set_back_does_not_split_a_series(read_content):
    rows = generate_rows([("CEST",)], minutes=range(200))
    rows += generate_rows([("CET",)], minutes=range(190, 400))
    assert read_content(format_csv(rows, ["time", "zone", "x"])).devices == ["device"]
