"""Aligns the tables of one file by column name: concatenated exports, or a header that changes."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, IntArray
from stream.errors import UserError
from stream.sources.field_names import TIME, matches_name
from stream.sources.files.header_detection import DATE_PREFIX, NUMERIC_PREFIX, Header
from stream.sources.files.raw_table import (
    PADDING_CHARACTERS,
    check_table_shape,
    make_unique_names,
)
from stream.sources.text_formatting import quote_value

_MAX_DISTINCT_HEADERS = 200
#: A header is searched for in this many lines above its data, which include units and annotations.
_MAX_HEADER_HEIGHT = 8


@dataclass(frozen=True)
class LaterHeader:
    names: list[str]
    #: The row indices of the lines without data that include the header: titles, units and so on.
    rows: range


def find_later_headers(
    cells: pl.DataFrame, first_header: Header, line_numbers: IntArray
) -> list[LaterHeader]:
    """Return the headers among `cells`, the lines below `first_header`."""
    time_index, pattern = _find_time_field(first_header)
    is_data = _match_cells(cells.to_series(time_index), NUMERIC_PREFIX.pattern)
    other_rows = np.flatnonzero(~is_data)
    is_empty = np.ones(len(other_rows), bool)
    for column in cells[other_rows]:
        is_data[other_rows] |= _match_cells(column, pattern)
        is_empty &= column.is_null().to_numpy()
    rows = np.setdiff1d(np.arange(cells.height), other_rows[is_empty], assume_unique=True)
    # Runs of lines without data, between two data lines.
    edges = np.diff(is_data[rows].astype(np.int8))
    starts, stops = np.flatnonzero(edges < 0) + 1, np.flatnonzero(edges > 0) + 1
    stops = stops[stops > starts[0]] if len(starts) else stops[:0]
    time_name, known_names = first_header.names[time_index], set(first_header.names) - {""}
    headers = []
    for start, stop in zip(starts, stops, strict=False):
        *lines, data_line = (
            [(cell or "").strip(PADDING_CHARACTERS) for cell in cells.row(int(row))]
            for row in rows[max(start, stop - _MAX_HEADER_HEIGHT) : stop + 1]
        )
        line_number = int(line_numbers[rows[start]])
        if names := _select_header(lines, data_line, known_names, time_name, line_number):
            headers.append(LaterHeader(names, range(rows[start], rows[stop])))
    return headers


def _match_cells(column: pl.Series, pattern: str) -> BoolArray:
    is_match = column.str.strip_chars_start(PADDING_CHARACTERS).str.contains(pattern)
    return is_match.fill_null(False).to_numpy(writable=True)


def _find_time_field(header: Header) -> tuple[int, str]:
    """Return the first field that mostly has dates, or else numbers, and the pattern of those."""
    for pattern in (DATE_PREFIX, NUMERIC_PREFIX):
        for index in range(len(header.names)):
            cells = [row[index] for row in header.sample_rows if index < len(row)]
            if 3 * sum(bool(pattern.match(cell)) for cell in cells) > len(header.sample_rows):
                return index, pattern.pattern
    return 0, NUMERIC_PREFIX.pattern


def _select_header(
    lines: list[list[str]],
    data_line: list[str],
    known_names: set[str],
    time_name: str,
    line_number: int,
) -> list[str] | None:
    """Return the one of `lines` that names the fields of `data_line`, or None."""
    for line in sorted(lines, key=lambda line: -len(known_names.intersection(line))):
        names = line[: max((index + 1 for index, name in enumerate(line) if name), default=0)]
        has_numbers = any(map(NUMERIC_PREFIX.match, set(names) - known_names))
        is_complete = len(names) > 1 and not any(data_line[len(names) :])
        if time_name and time_name in names and (is_complete or not has_numbers) and len(names) > 1:
            return names
        if has_numbers or not is_complete:
            continue
        if renamed_time := next((name for name in names if matches_name(name, TIME)), None):
            return [time_name if name == renamed_time else name for name in names]
        if known_names.intersection(names) or names[0] == time_name:
            return names
    if any(
        all(
            line[i] and not NUMERIC_PREFIX.match(line[i])
            for i, cell in enumerate(data_line)
            if cell
        )
        and len(set(line)) > 2
        for line in lines
    ):
        raise UserError(
            f"line {line_number} starts a second table, without the column "
            f"{quote_value(time_name)}. Save each table in its own file, or remove the line."
        )
    return None


def align_tables(
    cells: pl.DataFrame, first_names: list[str], headers: list[LaterHeader], byte_count: int
) -> tuple[pl.DataFrame, BoolArray]:
    """Return `cells` under the names of all headers, and which rows exceed their header."""
    spans = defaultdict(list)
    starts = [0, *(header.rows.start for header in headers), cells.height]
    for index, names in enumerate([first_names, *(header.names for header in headers)]):
        spans[tuple(names)].append(np.arange(starts[index], starts[index + 1]))
    if len(spans) > _MAX_DISTINCT_HEADERS:
        raise UserError(f"the number of different headers exceeds {_MAX_DISTINCT_HEADERS}.")
    # Names that differ only in case are one column, unless one header has both.
    spellings: dict[str, str] = {}
    tables, all_names = [], set[str]()
    is_overlong = np.zeros(cells.height, bool)
    for raw_names, row_spans in spans.items():
        rows, names = np.concatenate(row_spans), make_unique_names(raw_names)
        respelled = [spellings.setdefault(name.casefold(), name) for name in names]
        names = respelled if len(set(respelled)) == len(names) else names
        all_names.update(names)
        check_table_shape(cells.height, len(all_names), byte_count)
        columns = (cells if len(spans) == 1 else cells[rows]).get_columns()
        for column in columns[len(names) :]:
            is_overlong[rows] |= _match_cells(column, ".")
        tables.append((rows, pl.DataFrame(dict(zip(names, columns, strict=False)))))
    if len(tables) == 1:
        return tables[0][1], is_overlong
    frame = pl.concat([table for _, table in tables], how="diagonal")
    return frame[np.argsort(np.concatenate([rows for rows, _ in tables]))], is_overlong
