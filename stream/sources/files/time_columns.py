"""Detects and parses the columns that hold the time."""

import re
import zoneinfo
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, IntArray
from stream.config import Config
from stream.config.base import DAY, HOUR, MINUTE, SECOND
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import matches_name
from stream.sources.files.date_parsing import (
    are_dates,
    are_times_of_day,
    has_time_after_midnight,
    parse_dates,
    parse_formatted_dates,
)
from stream.sources.files.raw_table import RawTable, can_drop_lines
from stream.sources.text_formatting import format_names, quote_value
from stream.sources.timestamps import (
    MAX_TIME_MS,
    MIN_EPOCH_SECONDS,
    MIN_TIME_MS,
    convert_epoch_times,
)

#: A `meridiem` column holds AM and PM.
_ColumnKind = Literal["date", "time_of_day", "meridiem", "number", "text", "other"]

#: Spreadsheets count serial days from the end of 1899. These are the years 1970 and 2100.
_UNIX_EPOCH_SERIAL_DAY, _MAX_SERIAL_DAY = 25_569, 73_050
#: The date that spreadsheets and databases prepend to a time of day.
_PLACEHOLDER_DATE = r"^(?:1899-12-3[01]|1900-01-01)[T ]"
#: Such as 20240131 or 202401311530. Few epoch times match it.
_COMPACT_DATE = r"^(?:19|20)\d\d[01]\d[0-3]\d(?:(?:[01]\d|2[0-4])(?:[0-5]\d){0,2})?$"
#: Such as 2506141530. As epoch times, these would be before 1983 or after 2032.
_SHORT_YEAR_COMPACT_DATE = r"^[23]\d(?:0[1-9]|1[0-2])[0-3]\d(?:[01]\d|2[0-3])(?:[0-5]\d){1,2}$"
#: At the end of a column name, as in `Time (UTC)` or `Date Time, GMT+02:00`, or at its start.
_UTC_OFFSET_IN_NAME = r"(?i)(?:utc|gmt) ?(?:([-+])(\d\d?):?(\d\d)?)?\W*$|^utc[ _]?[a-z]+$"
#: Pairs of standard and daylight saving time, as in `Date-time CET-CEST`.
_TIMEZONES_IN_NAME = {
    "CET.CEST|MEZ.MESZ": "Europe/Berlin", "EET.EEST": "Europe/Athens", "GMT.BST": "Europe/London",
    "EST.EDT": "America/New_York", "CST.CDT": "America/Chicago", "MST.MDT": "America/Denver",
    "PST.PDT": "America/Los_Angeles",
}  # fmt: skip


@dataclass(frozen=True)
class LineTimes:
    """The time of each line of a `RawTable` that is not dropped."""

    column_names: list[str]
    time: IntArray
    #: The time has no UTC offset, so it is local to the configured time zone.
    is_local: BoolArray
    #: The zone of the local times, if the column's name specifies one.
    timezone: str | None = None


def read_line_times(raw_table: RawTable, config: Config) -> LineTimes:
    """Return the times, after dropping the few lines without one, such as units or totals."""
    names = _find_time_columns(raw_table, config)
    time, is_local = _parse_time_columns(raw_table, names, config)
    is_invalid = (~time.is_between(MIN_TIME_MS, MAX_TIME_MS)).fill_null(True).to_numpy()
    if not can_drop_lines(is_invalid):
        cells = (raw_table[name].cast(pl.String).filter(is_invalid)[0] or "" for name in names)
        example = " ".join(cells)
        suffix = re.search(r":\d\d ?([^\W\d][^\d]{1,9})$", example)
        advice = (
            f"The suffix {quote_value(suffix[1])} is not recognized. Replace it with AM or PM, or "
            "with a UTC offset. If it is constant, include it in input.time_format."
            if suffix and not re.fullmatch(r"(?i)[ap]\.?m\.?|utc|gmt", suffix[1])
            else "Use one time format on every line, or set input.time_format or file.time."
        )
        raise UserError(
            f"{is_invalid.sum():,} of {len(is_invalid):,} lines have no valid time in "
            f"{format_names(names)}, first {quote_value(example)} on line "
            f"{raw_table.get_line_number(is_invalid)}. {advice}"
        )
    raw_table.drop_lines(is_invalid, "no time")
    local_mask = np.broadcast_to(np.asarray(is_local), is_invalid.shape)[~is_invalid]
    times = time.filter(~is_invalid).cast(pl.Int64).to_numpy()
    offset = next((ms for ms in map(_parse_offset_in_name, names) if ms is not None), None)
    if offset is None:
        return LineTimes(names, times, local_mask, _parse_timezone_in_name(" ".join(names)))
    return LineTimes(names, times - offset * local_mask, np.zeros_like(local_mask))


def _parse_offset_in_name(column_name: str) -> int | None:
    """Return the UTC offset in milliseconds that `column_name` specifies, or None."""
    if not (match := re.search(_UTC_OFFSET_IN_NAME, column_name)):
        return None
    sign, hours, minutes = match.groups("0")
    return (int(hours) * HOUR + int(minutes) * MINUTE) * (-1 if sign == "-" else 1)


def _parse_timezone_in_name(column_name: str) -> str | None:
    if match := re.search(r"\b[A-Z][a-z]+(?:/[A-Z][A-Za-z_]+)+", column_name):
        return match[0] if match[0] in zoneinfo.available_timezones() else None
    zones = _TIMEZONES_IN_NAME.items()
    return next((zone for pattern, zone in zones if re.search(pattern, column_name)), None)


def _sample_cells(column: pl.Series) -> pl.Series:
    return column.drop_nulls().gather_every(column.count() // 100 + 1)


def _classify_column(column: pl.Series) -> _ColumnKind:
    cells = _sample_cells(column)
    if cells.is_empty():
        return "other"
    if (
        cells.dtype in (pl.Datetime, pl.String)
        and cells.cast(str).str.contains(_PLACEHOLDER_DATE).all()
    ):
        return "time_of_day"
    if cells.dtype in (pl.Datetime, pl.Date):
        return "date"
    if cells.dtype != pl.String:
        return "number" if cells.dtype.is_numeric() or cells.dtype == pl.Duration else "other"
    if 2 * _to_numbers(cells).count() >= len(cells):
        return "number"
    if cells.str.contains(r"(?i)^[ap]\.?m\.?$").all():
        return "meridiem"
    return "date" if are_dates(cells) else "time_of_day" if are_times_of_day(cells) else "text"


def _to_numbers(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        column = column.str.replace(",", ".", literal=True)
    return column.cast(pl.Float64, strict=False).fill_nan(None)


def _find_time_columns(raw_table: RawTable, config: Config) -> list[str]:
    """Return the names of the columns that together give the time, largest unit first."""
    if config.file.time:
        return [raw_table.require_column(name, "file.time") for name in config.file.time]
    ignored = {raw_table.find_column(name) for name in (*config.input.ignore, *config.channels)}
    kinds = {n: _classify_column(raw_table[n]) for n in raw_table.column_names if n not in ignored}
    date = _select_column(raw_table, [n for n in kinds if _is_date_column(raw_table[n], kinds[n])])
    time_of_day = _select_column(raw_table, [n for n in kinds if kinds[n] == "time_of_day"])
    meridiem = [name for name in kinds if kinds[name] == "meridiem"][:1]
    primary = raw_table.find_optional_column(config.input.time, "input.time") or date
    parts = _find_part_columns(kinds, field_names.DATE_PARTS + field_names.TIME_OF_DAY_PARTS)
    if not primary and len(parts) >= 3:
        return [*parts, time_of_day, *meridiem] if time_of_day and len(parts) == 3 else parts
    # A column that only has a time-like name is parsed too, for the most specific error message.
    name_matches = [name for name in kinds if matches_name(name, field_names.TIME)]
    if not (primary := primary or _select_column(raw_table, name_matches) or time_of_day):
        raise UserError(
            f"no time column was found among {format_names(raw_table.column_names)}. "
            "Set input.time, or file.time if the time spans several columns."
        )
    if kinds.get(primary) == "time_of_day":
        return [date, primary, *meridiem] if date else [primary]
    _check_duplicate_time_columns(raw_table, primary)
    if _includes_time_of_day(raw_table[primary]):
        return [primary]
    if time_of_day:
        return [primary, time_of_day, *meridiem]
    # If the dates are unique, `hr` is a heart rate and `time` is a duration.
    numeric = [name for name in kinds if kinds[name] == "number" and name != primary]
    parts = _find_part_columns(numeric, field_names.TIME_OF_DAY_PARTS) or _find_part_columns(
        numeric, ("time",)
    )
    return [primary, *parts] if raw_table[primary].drop_nulls().is_duplicated().any() else [primary]


def _check_duplicate_time_columns(raw_table: RawTable, time_column: str) -> None:
    """Reject a file with different time columns for its channels, as some historians export."""
    for name in raw_table.column_names:
        if name.startswith(f"{time_column} (column") and not raw_table[name].equals(
            raw_table[time_column]
        ):
            raise UserError(
                f"there are several columns {quote_value(time_column)} with different values. "
                "Save the file with one time column, or with one reading per line."
            )


def _is_date_column(column: pl.Series, kind: _ColumnKind) -> bool:
    """A numeric column also needs a time-like name, since a measurement may have any magnitude."""
    if kind != "number" or not matches_name(column.name, field_names.POSSIBLE_TIME):
        return kind == "date"
    cells = _sample_cells(column)
    return (
        cells.dtype == pl.Duration
        or 2 * (_to_numbers(cells) >= MIN_EPOCH_SECONDS).sum() > len(cells)
        or ("dat" in column.name.lower() and _are_serial_days(_to_numbers(cells)))
        or _are_compact_dates(cells.cast(pl.String))
    )


def _are_serial_days(numbers: pl.Series) -> bool:
    """Return whether `numbers` are spreadsheet days. Elapsed seconds would start near zero."""
    in_range_count = numbers.is_between(_UNIX_EPOCH_SERIAL_DAY, _MAX_SERIAL_DAY).sum()
    return 100 * in_range_count > 98 * numbers.count()


def _select_column(raw_table: RawTable, names: list[str]) -> str | None:
    """Return the column that varies most, such as a reading's date rather than a service date."""

    def rank_column(name: str) -> tuple[int, bool, bool]:
        return (
            round(np.log2(1 + _sample_cells(raw_table[name]).n_unique()) / 2),
            matches_name(name, field_names.TIME),
            _parse_offset_in_name(name) is not None,
        )

    return max(names, key=rank_column, default=None)


def _find_part_columns(names: Collection[str], patterns: tuple[str, ...]) -> list[str]:
    """Return a column for each of `patterns`, stopping at the first pattern without a match."""
    matches = (next((n for n in names if matches_name(n, [pattern])), "") for pattern in patterns)
    return list(takewhile(bool, matches))


def _includes_time_of_day(column: pl.Series) -> bool:
    cells = column.drop_nulls().head(10_000)
    if cells.dtype == pl.Duration or (kind := _classify_column(cells)) in ("text", "other"):
        return True
    if kind == "number" and _are_serial_days(days := _to_numbers(cells)):
        return bool((days % 1 > 0).any())
    text = cells.cast(pl.String)
    return has_time_after_midnight(text) or (kind == "number" and not _are_compact_dates(text))


def _are_compact_dates(text: pl.Series) -> bool:
    cells = _sample_cells(text)
    return 10 * cells.str.contains(_COMPACT_DATE).sum() > 9 * len(cells)


def _parse_time_columns(
    raw_table: RawTable, names: list[str], config: Config
) -> tuple[pl.Series, pl.Series | bool]:
    """Return epoch milliseconds, null where unparsable, and whether the times are local."""
    first, *others = columns = [raw_table[name] for name in names]
    if any(_classify_column(column) == "other" for column in columns):
        raise UserError(
            f"{format_names(names)} contains no times. Set input.time to the time column."
        )
    if not others and first.dtype in (pl.Datetime, pl.Date):
        return first.dt.epoch("ms"), getattr(first.dtype, "time_zone", None) is None
    if not others and first.dtype == pl.Duration:
        return first.dt.total_milliseconds(), False
    texts = [first.cast(pl.String)]
    texts += [column.cast(pl.String).str.replace(_PLACEHOLDER_DATE, "") for column in others]
    if config.input.time_format:
        joined = pl.select(pl.concat_str(texts, separator=" ")).to_series()
        time, is_local = parse_formatted_dates(joined, config.input.time_format)
        # A format that matches few lines is meant for messages, or is wrong.
        if 10 * time.count() > len(time):
            return time, is_local
        raw_table.notes.append("input.time_format doesn't fit this file's times, and is not used.")
    if not others and _classify_column(first) == "number" and not _are_compact_dates(texts[0]):
        return _parse_numeric_times(raw_table, texts[0], config)
    return _parse_time_parts(texts) if others else parse_dates(texts[0])


def _parse_time_parts(texts: list[pl.Series]) -> tuple[pl.Series, pl.Series]:
    """Parse a date in one or three columns, then a time of day in one column or one per unit."""
    texts = [column.str.strip_suffix(".0") for column in texts]
    if _are_serial_days(days := _to_numbers(texts[0])):
        epoch_days = (days - _UNIX_EPOCH_SERIAL_DAY).cast(pl.Int32, strict=False)
        texts[0] = epoch_days.cast(pl.Date).cast(pl.String)
    date_column_count = 1 if len(texts) < 3 or are_dates(_sample_cells(texts[0])) else 3
    date = pl.select(pl.concat_str(texts[:date_column_count], separator="-")).to_series()
    date = date.str.replace(r"[T ]0?0:00(?::00(?:\.0+)?)?$", "")
    parts = texts[date_column_count:]
    if len(parts) == 2 and _classify_column(parts[1]) == "meridiem":
        parts = [parts[0] + " " + parts[1]]
    if len(parts) == 1 and _classify_column(parts[0]) == "time_of_day":
        return parse_dates(date + " " + parts[0])
    if len(parts) == 1 and (_to_numbers(parts[0]) >= 100).any():
        # Such as 930 or 093000.
        width = 6 if (parts[0].str.len_chars() > 4).any() else 4
        parts = [parts[0].str.zfill(width).str.slice(start, 2) for start in range(0, width, 2)]
    time, is_local = parse_dates(date)
    if len(parts) == 1 and ((days := _to_numbers(parts[0])) <= 1).all() and (days % 1 > 0).any():
        # A spreadsheet's time of day is a fraction of a day, often truncated to a few digits.
        return time + (days * (DAY / SECOND)).round() * SECOND, is_local
    for column, unit in zip(parts, (HOUR, MINUTE, SECOND), strict=False):
        count = column.cast(pl.Float64, strict=False)
        time += (count * unit).round().set(~count.is_between(0, 24 if unit == HOUR else 60), None)
    return time, is_local


def _parse_numeric_times(
    raw_table: RawTable, text: pl.Series, config: Config
) -> tuple[pl.Series, bool]:
    """Parse epoch times or serial days. Ambiguous numbers require `input.time_unit`."""
    numbers, unit, name = _to_numbers(text), config.input.time_unit, quote_value(text.name)
    median = np.median(numbers.drop_nulls().to_numpy())
    if not unit and text.str.contains(_SHORT_YEAR_COMPACT_DATE).all():
        time_format = "%y%m%d%H%M%S" if median > 1e10 else "%y%m%d%H%M"
        raise UserError(
            f"column {name} has numbers such as {median:.0f}, which may be dates or epoch times. "
            f"Use --set 'input.time_format=\"{time_format}\"' or set input.time_unit."
        )
    # Integers in the range of serial days are as likely to be seconds since midnight.
    is_serial = _are_serial_days(numbers)
    if not unit and is_serial and ("dat" in text.name.lower() or (numbers % 1 > 0).any()):
        raw_table.notes.append(f"{name} is read as a spreadsheet's serial days.")
        return ((numbers - _UNIX_EPOCH_SERIAL_DAY) * DAY).round(), True
    if not unit and median < MIN_EPOCH_SECONDS:
        raise UserError(
            f"column {name} has numbers such as {median:g}, which are too small for epoch times. "
            "If they are elapsed times, set their unit, as with --set input.time_unit=s."
            + (
                " If they are spreadsheet serial days, rename the column to date."
                if is_serial
                else ""
            )
        )
    return pl.Series(convert_epoch_times(numbers.to_numpy(), unit)), False
