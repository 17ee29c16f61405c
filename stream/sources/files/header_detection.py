"""Detects the separator and the header of delimited text from its first lines."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from stream.config.file import FileConfig
from stream.errors import UserError
from stream.sources.field_names import TIME, matches_name
from stream.sources.files.raw_table import MAX_LINE_BYTES, PADDING_CHARACTERS
from stream.sources.value_codes import MISSING_WORDS

#: The start of a number, a time or a date.
NUMERIC_PREFIX = re.compile(r"^(?:[-+\u2212(.,]*\d|[A-Za-z]{3,9},? \d.*\d{4})")
#: A date, possibly after a weekday, or an epoch time.
DATE_PREFIX = re.compile(
    r"^(?:[A-Za-z]{3,9},? )?(?:\d{1,4}[-/.]\d\d?[-/.]\d{2,4}"
    r"|\d\d?[-/. ]+[A-Za-z]{3,9}[-/., ]+\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d\d?,? \d{4})(?:$|[ T,])|^\d{10,}$"
)
#: The comma also occurs in the numbers of files with another separator, and the space anywhere.
_SEPARATORS = "\t;|, "
_SAMPLE_LINE_COUNT = 400
#: Export metadata may contain a few dates. More than this means that the data has begun.
_MAX_DATES_ABOVE_HEADER = 4


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    #: The line on which the header ends.
    line_number: int
    #: The first non-empty rows below the header.
    sample_rows: list[list[str]]

    @property
    def excess_field_count(self) -> int:
        """The number of fields that most data lines have beyond the header's."""
        lengths = Counter(map(len, self.sample_rows)).most_common(1)
        return lengths[0][0] - len(self.names) if lengths else 0


def decode_sample(data: bytes) -> str:
    return data[: 2 * MAX_LINE_BYTES].decode(errors="ignore")


def find_header(sample: str, file_config: FileConfig) -> Header:
    """Return the header of the text that starts with `sample`, or raise `UserError`."""
    if not sample.strip():
        raise UserError("the file is empty, or starts with 2 MiB of blank lines.")
    if "\0" in sample[:4]:
        raise UserError(
            "the file is binary, or UTF-16 without a byte-order mark. Set file.encoding."
        )
    for separator in file_config.separator or _SEPARATORS:
        rows = _split_sample(sample, separator)
        line_number = file_config.header_line or _find_header_line(rows)
        if line_number and len(rows.get(line_number, ())) > 1:
            body = [row for number, row in rows.items() if number > line_number]
            header = Header(separator, rows[line_number], line_number, body)
            if separator != " " or file_config.separator or _is_space_separated(header):
                return header
    if sample.strip().count("\n") == 0:
        raise UserError("the file has only one line. Expected a header followed by data lines.")
    if re.fullmatch(r"[-+\d.]+", sample.strip().split("\n", 2)[1]):
        raise UserError("the file has only one column. Expected a time column beside the readings.")
    raise UserError(
        "no header was found above data lines separated by tabs, semicolons, pipes, commas or "
        "spaces. Add a header, or set file.separator and file.header_line."
    )


def has_dated_lines(sample: str, separator: str) -> bool:
    """Return whether `sample` has more lines with a date than export metadata would."""
    return sum(map(_has_date, _split_sample(sample, separator).values())) > _MAX_DATES_ABOVE_HEADER


def has_unnamed_first_column(header: Header, has_quoted_first_field: bool) -> bool:
    """Return whether data lines start with a row name that the header omits, as R writes them."""
    if header.excess_field_count != 1:
        return False
    row = next(row for row in header.sample_rows if len(row) > len(header.names))
    time_index = next((i for i, name in enumerate(header.names) if matches_name(name, TIME)), None)
    if time_index is None:
        # A trailing separator also adds a field, but an empty one.
        return bool(row[-1]) and (has_quoted_first_field or row[0] == "1")
    return _has_date([row[time_index + 1]]) and not _has_date([row[time_index]])


def _is_space_separated(header: Header) -> bool:
    """Without a setting, every line must have the same field count and no other separator."""
    return (
        len(set(map(len, header.sample_rows))) == 1
        and header.excess_field_count >= 0
        and not re.search(r"[\t;|]|,\D|,.*,", " ".join(header.names) + header.sample_rows[0][0])
    )


def _split_sample(sample: str, separator: str) -> dict[int, list[str]]:
    """Return the first non-empty rows, keyed by the number of the line on which each ends."""
    if separator == " ":
        sample = re.sub(r"(?m)(?<! ) +$", "", sample)
    reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    rows = {}
    # With the wrong separator or an unclosed quote, a field can exceed the csv module's limit.
    with suppress(csv.Error):
        for row in islice(reader, _SAMPLE_LINE_COUNT):
            rows[reader.line_num] = [cell.strip(PADDING_CHARACTERS) for cell in row]
    return {line_number: row for line_number, row in rows.items() if any(row)}


def _find_header_line(rows: dict[int, list[str]]) -> int | None:
    """Return the line number of the row with the most words above numeric columns, or None.

    Titles, export metadata and group names have fewer. In a tie, the first row that names a time
    column wins, since units follow it; otherwise the last row wins, since titles precede it.
    """
    body = list(rows.values())[len(rows) // 2 :]
    numeric_counts = Counter(
        index for row in body for index, cell in enumerate(row) if NUMERIC_PREFIX.match(cell)
    )
    if not numeric_counts or 2 * sum(len(row) > 1 for row in body) <= len(body):
        return None

    def find_words(line: int) -> set[str]:
        return {cell for i, cell in enumerate(rows[line]) if i in numeric_counts and _is_word(cell)}

    def rank_line(line: int) -> tuple[int, bool, int, int]:
        words = find_words(line)
        names_time = any(matches_name(word, TIME) for word in words)
        return len(words), names_time, len(set(rows[line]) - {""}), -line if names_time else line

    date_lines = [line for line, row in rows.items() if _has_date(row)]
    # Without dates, data lines are those with a number in every column that always has one.
    always_numeric = [index for index, count in numeric_counts.items() if count >= 0.8 * len(body)]
    data_lines = date_lines or [
        line
        for line, row in rows.items()
        if len(always_numeric) > 2
        and all(index < len(row) and NUMERIC_PREFIX.match(row[index]) for index in always_numeric)
    ]
    end_line = next(iter(data_lines[_MAX_DATES_ABOVE_HEADER:]), max(rows))
    # Keyed by content, so that only the first occurrence of a repeated header is a candidate.
    candidates = {
        tuple(rows[line]): line
        for line in reversed(rows)
        if line < end_line and line not in date_lines and len(rows[line]) > 1
    }
    best = max(candidates.values(), key=rank_line, default=None)
    if not best or not (find_words(best) or date_lines[:1] == [best + 1]):
        return None
    # With several headers, the first has data below it, whatever its rank.
    for line in sorted(candidates.values()) if date_lines and date_lines[0] < best else ():
        is_above_data = line < date_lines[0] and len(rows[line]) == len(rows[date_lines[0]])
        if is_above_data and _are_related_headers(rows[line], rows[best]):
            return line
    return best


def _are_related_headers(first: list[str], second: list[str]) -> bool:
    """Return whether two headers share two names or the time column, which may be unnamed."""
    shared_names = (set(first) & set(second)) - {""}
    has_unnamed_time = first[0] == second[0] == "" and all(first[1:])
    return (
        has_unnamed_time
        or len(shared_names) > 1
        or any(matches_name(name, TIME) for name in shared_names)
    )


def _is_word(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and cell.lower() not in MISSING_WORDS


def _has_date(row: list[str]) -> bool:
    return any(map(DATE_PREFIX.match, row))
