import re
import shlex
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from stream.errors import UserError
from tests.sources.files.sample_table import CLEAN_CSV, HEADER, ROWS, START, START_MS, format_csv

TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%dT%H:%M:%S.%f000+00:00",
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y/%m/%d %H:%M",
    "%Y-%m-%d %H:%M:%S,000",
    "%Y%m%dT%H%M%S",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M",
    "%Y%m%d%H",
    "%d/%m/%Y %H:%M",
    "%d.%m.%Y %H.%M.%S",
    "%d.%m.%y %H:%M",
    "%-m/%-d/%Y %-I:%M:%S %p",
    "%-m/%-d/%y %-H:%M",
    "%d %b %Y %H:%M",
    "%d-%b-%y %H:%M:%S",
    "%B %-d, %Y %I:%M %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S %Y",
    "%a %b %d %Y %T GMT+0000 (Greenwich Mean Time)",
    "%FT%T+00:00[Europe/London]",
    "%F %T +0000 WET",
    "%d/%b/%Y:%T +0000",
    "%b %d, %Y @ %T.000",
]
TIME_FORMATTERS = {
    time_format: lambda time, s=time_format: time.strftime(s) for time_format in TIME_FORMATS
} | {
    "seconds": lambda time: time.replace(tzinfo=UTC).timestamp(),
    "milliseconds": lambda time: int(time.replace(tzinfo=UTC).timestamp() * 10**3),
    "nanoseconds": lambda time: int(time.replace(tzinfo=UTC).timestamp()) * 10**9,
    "serial days": lambda time: f"{(time - datetime(1899, 12, 30)) / timedelta(1):.10f}",
    "midnight as date only": lambda time: str(time).removesuffix(" 00:00:00"),
    "changing offsets": lambda time: (
        time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=time.hour - 9.5))).isoformat()
    ),
}


@pytest.mark.parametrize("time_format", TIME_FORMATTERS)
def test_time_format_is_detected(time_format, read_content, assert_tables_equal):
    assert_tables_equal(
        read_content(format_csv(format_time=TIME_FORMATTERS[time_format])), read_content(CLEAN_CSV)
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"Date": "%d/%m/%Y", "Time": "%H.%M.%S"},
        {"Time": "%I:%M %p", "Day": "%Y-%m-%d 00:00:00"},
        {"Date": "%F", "Time": "%I:%M", "AM/PM": "%p"},
        {"Date": "%F", "Time": "1899-12-30 %T"},
        {"local time": "%F %T", "time_utc": "%F %T"},
        {"date": "%Y%m%d", "hour": "%-H"},
        {"date": "%Y%m%d", "time": "%-H%M%S"},
        {"Year": "%Y", "Month": "%b", "Day": "%d", "Time": "%H:%M"},
        {"day": "%-d", "month": "%-m", "year": "%Y", "hour": "%-H", "minute": "%-M"},
        {"serviced": "2023-01-05", "measured": "%F %T", "hour": "%H"},
    ],
    ids=str,
)
def test_time_may_span_several_columns(columns, read_content, assert_tables_equal):
    rows = [[*map(time.strftime, columns.values()), *rest] for time, *rest in ROWS]
    table = read_content(format_csv(rows, [*columns, *HEADER[1:]]))
    assert_tables_equal(table, read_content(CLEAN_CSV))


def test_day_fraction_is_added_to_date(read_content, assert_tables_equal):
    rows = [[f"{time:%F}", f"{time.hour / 24:.6f}", *rest] for time, *rest in ROWS]
    assert_tables_equal(read_content(format_csv(rows, ["Date", *HEADER])), read_content(CLEAN_CSV))


@pytest.mark.parametrize(("name", "hours"), [("Time (UTC)", 0), ("Date Time, GMT-05:00", -5)])
def test_offset_in_column_name_overrides_timezone(name, hours, read_content, assert_tables_equal):
    text = format_csv(
        header=[name, *HEADER[1:]], format_time=lambda time: time + timedelta(hours=hours)
    )
    assert_tables_equal(read_content(text, "timezone=Asia/Tokyo"), read_content(CLEAN_CSV))


@pytest.mark.parametrize("time_format", ["%F %H:00-%H:10", "%F_%H-00"])
def test_other_dash_is_not_parsed_as_utc_offset(time_format, read_content):
    with pytest.raises(UserError, match="no valid time"):
        read_content(format_csv(format_time=lambda time: time.strftime(time_format)))


@pytest.mark.parametrize("time_format", ["%y%m%d%H%M", "%y%m%d%H%M%S"])
def test_short_year_compact_date_error_suggests_valid_format(
    time_format, read_content, assert_tables_equal
):
    text = format_csv(format_time=lambda time: time.strftime(time_format))
    with pytest.raises(UserError, match="dates or epoch") as error:
        read_content(text)
    (assignment,) = re.findall(r"--set ('[^']*')", str(error.value))
    assert_tables_equal(read_content(text, *shlex.split(assignment)), read_content(CLEAN_CSV))


def test_seconds_since_midnight_are_not_serial_days(read_content):
    with pytest.raises(UserError, match=r"input\.time_unit"):
        read_content("time,x\n28800,1.5\n28810,2.5\n28820,1.5\n")


def test_outlier_times_are_dropped_per_device(read_content):
    text = CLEAN_CSV.replace("2024-03-11 05", "1970-01-01 00").replace(
        "2024-03-11 07", "2099-01-01 00"
    )
    table = read_content(text + "1970-01-01 00:00:00,unset,1,2,3\n")
    assert (len(table), table.summary["dropped"]) == (117, {"a time far from all others": 4})


def test_serial_days_combine_with_time_of_day(read_content, assert_tables_equal):
    rows = [[(time - datetime(1899, 12, 30)).days, f"{time:%R}", *rest] for time, *rest in ROWS]
    assert_tables_equal(read_content(format_csv(rows, ["Date", *HEADER])), read_content(CLEAN_CSV))


@pytest.mark.parametrize(
    "time_format", ["%d/%m/%Y %H:%M", "%d.%m.%y %I:%M:%S %p", "%d-%m-%Y %T+0000"]
)
def test_ambiguous_date_error_suggests_valid_format(time_format, read_content, assert_tables_equal):
    text = format_csv(ROWS[:96], format_time=lambda time: time.strftime(time_format))
    with pytest.raises(UserError, match="ambiguous") as error:
        read_content(text)
    (assignment,) = re.findall(r"--set ('[^']*') if the day is first", str(error.value))
    assert_tables_equal(
        read_content(text, *shlex.split(assignment)), read_content(format_csv(ROWS[:96]))
    )


def test_first_of_each_month_is_ambiguous(read_content):
    lines = [f"01/{month:02}/{year},{month}.5" for year in (2022, 2023) for month in range(1, 13)]
    with pytest.raises(UserError, match="ambiguous"):
        read_content("\n".join(["date,load", *lines]))


def test_mixed_date_orders_are_rejected(read_content):
    days = [[START + timedelta(day), "p", 1, 2, day / 3] for day in range(90)]
    text = format_csv(
        days, format_time=lambda time: time.strftime("%d/%m/%Y" if time.month == 4 else "%m/%d/%Y")
    )
    with pytest.raises(UserError, match="'13/04/2024' on line 35"):
        read_content(text)


def test_few_lines_without_time_are_dropped_and_counted(read_content):
    table = read_content(CLEAN_CSV.replace("2024-03-11 05:00:00", "2024-02-30 05:00:00"))
    assert (len(table), table.summary["dropped"]) == (118, {"no time": 2})
    assert "line 12" in table.summary["notes"][0]


def test_elapsed_time_requires_unit(read_content):
    text = "time,x\n0,1.5\n0.5,2.5\n1,1.5\n"
    with pytest.raises(UserError, match=r"input\.time_unit"):
        read_content(text)
    assert read_content(text, "input.time_unit=s").time.tolist() == [0, 500, 1000]


@pytest.mark.parametrize("order", [list, lambda rows: rows[::-1]], ids=["ascending", "descending"])
@pytest.mark.parametrize(
    "start_time", [datetime(2024, 3, 30, 22), datetime(2024, 10, 26, 22)], ids=str
)
def test_converts_local_times_across_daylight_saving_transition(start_time, order, read_content):
    utc_times = [
        start_time.replace(tzinfo=UTC) + timedelta(minutes=20 * index) for index in range(18)
    ]
    rows = [
        [utc_time.astimezone(ZoneInfo("Europe/Berlin")).replace(tzinfo=None), device, index / 2]
        for index, utc_time in enumerate(utc_times)
        for device in "ab"
    ]
    table = read_content(format_csv(order(rows), ["time", "device", "x"]), "timezone=Europe/Berlin")
    np.testing.assert_array_equal(
        table.time, np.repeat([1000 * i.timestamp() for i in utc_times], 2)
    )
    np.testing.assert_array_equal(table.values[:, 0], np.arange(36) // 2 / 2)


def test_timezone_does_not_affect_times_with_offset(read_content):
    assert (
        read_content(format_csv(format_time=lambda time: f"{time}Z"), "timezone=Asia/Tokyo").time[0]
        == START_MS
    )


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (np.arange(300) * 10_000 + RNG.integers(-1500, 1500, 300), 10_000),
        (np.flatnonzero(RNG.random(900) < 0.35) * 60_000, 60_000),
        (np.arange(300) * 7_000, 7_000),
        (np.arange(300) * 1_003, 1_003),
        (np.repeat(np.arange(100), 3) * 1000, 1000),
        (np.r_[0:100, 5000:5100] * 100, 100),
    ],
    ids=["jitter", "most lost", "odd", "slow clock", "duplicates", "gap"],
)
def test_step_is_inferred(times, step, read_content):
    rows = zip((START_MS + times).tolist(), np.sin(times).tolist(), strict=True)
    assert read_content(format_csv(rows, ["ts", "x"])).config.step == step
