"""Peculiarities of the exports of loggers, dashboards and statistics packages."""

import gzip
import io
from compression import zstd
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stream.errors import UserError
from tests.sources.files.sample_table import (
    CLEAN_CSV,
    HEADER,
    ROWS,
    START_MS,
    format_csv,
    format_series_csv,
)


def encode_arrow_table(columns, **options):
    pq.write_table(pa.table(columns), data := io.BytesIO(), **options)
    return data.getvalue()


def format_meridiem_csv(template, am, pm):
    def format_time(time):
        return time.strftime(template).replace("AM", am).replace("PM", pm)

    return format_csv(format_time=format_time)


def format_r_table(separator):
    lines = [separator.join(f'"{name}"' for name in HEADER)]
    for number, (time, device, *values) in enumerate(ROWS, 1):
        lines.append(separator.join([f'"{number}"', str(time), f'"{device}"', *map(str, values)]))
    return "\n".join(lines)


UNITS_LINE = "TS,,l/h,1/min,°C\n"
EXPORTS = {
    "quoted lines": "".join(
        '"' + line.replace('"', '""') + '"\n'
        for line in ('"TOA5","Station"\n' + format_csv(quoting=2)).splitlines()
    ),
    "Swedish clock": format_meridiem_csv("%m/%d/%y %I:%M:%S %p", "fm", "em"),
    "Spanish clock": format_meridiem_csv("%d/%m/%Y %I:%M %p", "a. m.", "p. m."),
    "Korean clock": format_meridiem_csv("%F %p %I:%M:%S", "오전", "오후"),
    "row names, spaces": format_r_table(" "),
    "row names, tabs": format_r_table("\t"),
    "row names, commas": format_r_table(","),
    "reordered header": format_csv(ROWS[:50])
    + format_csv([row[::-1] for row in ROWS[50:]], HEADER[::-1]),
    "respelled header": format_csv(ROWS[:50])
    + format_csv(ROWS[50:], ["Timestamp", *map(str.upper, HEADER[1:])]),
    "many headers": format_csv(ROWS[:10])
    + "".join(
        "Logger 7\n" + format_csv(ROWS[start : start + 10]).replace("\n", "\n" + UNITS_LINE, 1)
        for start in range(10, 120, 10)
    ),
    "multi-line notes": format_csv(
        [[*row, "checked, oiled, 2 bolts, ok,\nall fine"] for row in ROWS], [*HEADER, "note"]
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_matches_clean_csv(name, read_content, assert_tables_equal):
    assert_tables_equal(read_content(EXPORTS[name]), read_content(CLEAN_CSV))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_mostly_numeric_unicode_text_is_decoded(encoding, read_content):
    text = format_series_csv(device=["泵1"] * 1000, **{"Temp ℃": np.arange(1000) / 8})
    table = read_content(text.encode(encoding))
    assert (table.devices, table.config.channel_names) == (["泵1"], ["Temp ℃"])


@pytest.mark.parametrize("names", [["a", "b", "c"], ["a"], list("abcdefghijkl")])
def test_changed_header_starts_new_channels(names, read_content):
    rows = [[*row[:2], *[7.5] * len(names)] for row in ROWS[50:]]
    table = read_content(format_csv(ROWS[:50]) + format_csv(rows, [*HEADER[:2], *names]))
    assert table.config.channel_names == HEADER[2:] + names
    assert table.values[:50, :3].tolist() == [row[2:] for row in ROWS[:50]]
    assert np.isnan(table.values[50:, :3]).all()
    assert (table.values[50:, 3:] == 7.5).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (format_series_csv(x=["1.009", "992", "1.017"]), r"'1\.009'.*file\.decimal"),
        (format_series_csv(x=["1@009", "992"]).replace(",", ";").replace("@", ","), "file.decimal"),
        (
            format_series_csv(x=[0.5] * 9, note=["ok", "@a", *"bcdef", "g@", "h"]).replace(
                "@", '"'
            ),
            "quote on line 3 is closed 6 lines later",
        ),
        (format_csv(ROWS[:50]) + format_csv(ROWS[50:], "vwxyz"), "line 52 starts a second table"),
        (format_meridiem_csv("%F %I:%M %p", "SA", "CH"), "suffix 'SA'"),
        (
            format_series_csv(x=[f"{index}.5 °{'CF'[index % 2]}" for index in range(20)]),
            "mixes the units",
        ),
    ],
    ids=["points", "commas", "stray quotes", "other table", "unknown clock", "units"],
)
def test_ambiguous_export_raises_error_with_cause(content, cause, read_content):
    with pytest.raises(UserError, match=cause):
        read_content(content)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["910 W", "1.03 kW", "2.009 MW"], [910, 1030, 2_009_000]),
        (["1.5 kWh", "250 mWh", "3 kWh"], [1500, 0.25, 3000]),
        (["900 µs", "12 ms", "1.5 min"], [0.0009, 0.012, 90]),
        (["512 B", "1.5 KiB", "2 MiB"], [512, 1536, 2**21]),
        (["910", "920", "930", "1.02 K", "1.5 Mil"], [910, 920, 930, 1020, 1.5e6]),
        (["1,5e3", "2,5e3", "3,5e3"], [1500, 2500, 3500]),
        (["1.5 m³/h", "2 m³/h"], [1.5, 2]),
        (["293.1 K", "294 K", "0"], [293.1, 294, 0]),
        (["1.009", "992", "1.000.017"], [1009, 992, 1_000_017]),
        (["1.009", "-999", "2", "1.017"], [1.009, -999, 2, 1.017]),
    ],
    ids=str,
)
def test_column_is_converted_to_one_scale(cells, expected, read_content):
    assert read_content(format_series_csv(x=cells)).values[:, 0].tolist() == expected


def test_unit_column_converts_each_tag_to_one_unit(read_content):
    text = format_series_csv(tag="pppp", value=[910, 1.5, 920, 2], unit=["W", "kW"] * 2)
    assert read_content(text).values[:, 0].tolist() == [910, 1500, 920, 2000]
    with pytest.raises(UserError, match="'p' has the units 'W', 'hp'"):
        read_content(text.replace("kW", "hp"))


@pytest.mark.parametrize("time_name", ["time", ""])
def test_short_first_table_is_not_skipped(time_name, read_content):
    first = format_csv([[row[0], 1.5] for row in ROWS[:6:2]], [time_name, "a"])
    second = format_csv([[row[0], 2.5, 3.5] for row in ROWS[6::2]], [time_name, "b", "c"])
    assert read_content(first + second).config.channel_names == ["a", "b", "c"]


def test_zone_in_column_name_converts_local_times(read_content):
    lines = [f"2024-10-27 0{hour}:00,{index}.5" for index, hour in enumerate([1, 2, 2, 3])]
    table = read_content("\n".join(["Date-time CET-CEST (DD/MM/YYYY),x", *lines]))
    assert table.time[0] == np.datetime64("2024-10-26T23:00", "ms").astype(int)
    assert (np.diff(table.time).tolist(), table.config.timezone) == (
        [3_600_000] * 3,
        "Europe/Berlin",
    )


def test_parquet_with_utc_offset_and_wide_decimals(read_content):
    times = [START_MS, START_MS + 1000]
    columns = {
        "time": pa.array(times, pa.timestamp("ms", "+05:30")),
        "x": pa.array([Decimal("1.009"), Decimal(992)], pa.decimal256(50, 3)),
        "nested": [{"y": 0.5, "list": [1]}] * 2,
        "elapsed": [timedelta(1)] * 2,
    }
    table = read_content(encode_arrow_table(columns))
    assert (table.time.tolist(), table.values.tolist()) == (times, [[1.009, 0.5], [992, 0.5]])


def test_parquet_time_beyond_the_calendar_is_dropped(read_content):
    times = pa.array([START_MS, 2**62, START_MS + 1000], pa.timestamp("ms"))
    table = read_content(encode_arrow_table({"time": times, "x": [1.5, 2.5, 3.5]}))
    assert (table.values[:, 0].tolist(), table.summary["dropped"]) == ([1.5, 3.5], {"no time": 1})


BOMBS = {
    "blank lines": lambda: zstd.compress(CLEAN_CSV.encode() + b"\n" * 20_000_000),
    "gzip": lambda: gzip.compress(b"\n" * 20_000_000),
    "short lines": lambda: (
        "time" + ",a" * 999 + "\n" + ("2024-01-01" + ",1" * 999 + "\n") * 400 + "1\n" * 100_000
    ),
    "constant Parquet": lambda: encode_arrow_table(
        {"time": pa.nulls(20_000_000, pa.int8())}, row_group_size=2**25, max_rows_per_page=2**25
    ),
    "repeated Parquet text": lambda: encode_arrow_table(
        {"time": pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int32), ["x" * 100_000])}
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_small_file_that_describes_a_huge_table_is_rejected(name, read_content):
    with pytest.raises(UserError, match=r"exceeds? the limit"):
        read_content(BOMBS[name]())


def test_blank_lines_take_no_cells_and_keep_line_numbers(read_content):
    table = read_content(CLEAN_CSV + "\n" * 2_000_000 + "Total,,1,2,3\n")
    assert (len(table), table.summary["notes"][0]) == (
        120,
        "Dropped 1 line (no time), first line 2000122.",
    )
