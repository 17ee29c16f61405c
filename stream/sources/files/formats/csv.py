"""Delimited text. The separator and header are detected from a sample; polars reads the data."""

import io
import re
from dataclasses import replace

import numpy as np
import polars as pl

from stream.batches.base import IntArray
from stream.config.file import FileConfig
from stream.errors import UserError
from stream.sources.files.formats.base import FileFormat
from stream.sources.files.header_detection import (
    Header,
    decode_sample,
    find_header,
    has_unnamed_first_column,
)
from stream.sources.files.raw_table import RawTable, can_drop_lines, check_table_shape
from stream.sources.files.stacked_tables import align_tables, find_later_headers

#: A line that is one quoted field. A spreadsheet saves this after it missed the separator.
_QUOTED_LINE = re.compile(rb'(?m)^"((?:[^"\n]|"")*+)"[,;\t]*$')
_NUMERIC_FIELD = r"[-+]?\d[-+\d:./TZ ]*"
#: Columns beyond the header's, which reveal lines with more fields.
_OVERFLOW_COLUMN_COUNT = 2


def read_csv(data: bytes, file_config: FileConfig) -> RawTable:
    data = _unquote_lines(data)
    header = find_header(decode_sample(data), file_config)
    if header.separator == " ":
        # Aligned columns are separated by any number of spaces.
        data = re.sub(rb"(?m)^ +|(?<! ) +$|(?<= ) +", b"", data)
        if header.excess_field_count > 0:
            data = re.sub(rb"(?<=\d{4}-\d\d-\d\d) (?=\d\d:\d\d)", b"T", data)
            header = find_header(decode_sample(data), file_config)
    body, line_numbers = _extract_body(data, header.line_number)
    if has_unnamed_first_column(header, body.startswith(b'"')):
        header = replace(header, names=["", *header.names])

    column_count = len(header.names) + _OVERFLOW_COLUMN_COUNT
    while True:
        cells, row_line_numbers = _split_fields(body, line_numbers, header, column_count)
        later_headers = find_later_headers(cells, header, row_line_numbers)
        if all(len(later.names) < column_count for later in later_headers):
            break
        column_count *= 2
    frame, is_overlong = align_tables(cells, header.names, later_headers, len(data))
    is_header = np.zeros(frame.height, bool)
    for later in later_headers:
        is_header[later.rows.start : later.rows.stop] = True
    if not can_drop_lines(is_overlong := is_overlong & ~is_header) and is_overlong.any():
        raise UserError(
            f"line {row_line_numbers[is_overlong.argmax()]} has more fields than the header on "
            f"line {header.line_number}. Name every column, and quote values that contain the "
            "separator."
        )
    raw_table = RawTable(frame, row_line_numbers, {"format": "csv", "separator": header.separator})
    if header.line_number > 1:
        raw_table.notes.append(
            f"The column names are on line {header.line_number}; all above is skipped."
        )
    raw_table.drop_lines(raw_table.select_kept(is_overlong), "more fields than the header")
    raw_table.drop_lines(raw_table.select_kept(is_header), "repeated header")
    return raw_table


def _unquote_lines(data: bytes) -> bytes:
    """Return `data` without the outer quotes, if most lines are one quoted field."""
    lines = list(filter(None, data[: 2**16].split(b"\n")))
    if 2 * sum(bool(_QUOTED_LINE.match(line)) for line in lines) <= len(lines):
        return data
    return _QUOTED_LINE.sub(lambda match: match[1].replace(b'""', b'"'), data)


def _extract_body(data: bytes, header_line_number: int) -> tuple[bytes, IntArray]:
    """Return the lines below the header and their numbers. Blank lines would each take a row."""
    *above, body = data.split(b"\n", header_line_number)
    if len(above) < header_line_number or not body.strip():
        raise UserError("there are no data lines.")
    body += b"" if body.endswith(b"\n") else b"\n"
    if b"\n\n" not in body and not body.startswith(b"\n"):
        return body, np.arange(body.count(b"\n")) + header_line_number + 1
    characters = np.frombuffer(body, np.uint8)
    is_newline = characters == ord("\n")
    is_kept = ~(is_newline & np.roll(is_newline, 1))
    line_numbers = np.flatnonzero(is_kept[is_newline]) + header_line_number + 1
    return characters[is_kept].tobytes(), line_numbers


def _split_fields(
    body: bytes, line_numbers: IntArray, header: Header, column_count: int
) -> tuple[pl.DataFrame, IntArray]:
    """Return the first `column_count` fields of each row, and the line on which it starts."""
    check_table_shape(len(line_numbers), column_count - _OVERFLOW_COLUMN_COUNT, len(body))
    # If no field starts with a quote, a quote within a field is literal, such as an inch mark.
    has_quoted_fields = body.startswith(b'"') or any(
        f'{start}"'.encode() in body for start in ("\n", header.separator, f"{header.separator} ")
    )
    try:
        cells = pl.read_csv(
            # The first line fixes the field count, and prevents the detection of compression.
            header.separator.encode() * (column_count - 1) + b"\n" + body,
            has_header=False,
            separator=header.separator,
            quote_char='"' if has_quoted_fields else None,
            schema=dict.fromkeys(map(str, range(column_count)), pl.String),
            truncate_ragged_lines=True,
        )[1:]
    except pl.exceptions.PolarsError:
        raise _build_quoting_error(body, line_numbers) from None
    if f'{header.separator} "'.encode() in body:
        # Polars treats a quote after a space as part of the value.
        cells = pl.DataFrame([column.str.replace(r'^ +"(.*)" *$', "$1") for column in cells])
    if cells.height == len(line_numbers):
        return cells, line_numbers
    line_counts = 1 + sum(
        column.str.count_matches("\n", literal=True).fill_null(0).to_numpy().astype(np.int64)
        for column in cells
    )
    if np.sum(line_counts) != len(line_numbers):
        raise _build_quoting_error(body, line_numbers)
    row_line_numbers = line_numbers[np.cumsum(line_counts) - line_counts]
    _check_multiline_fields(cells, header, row_line_numbers)
    return cells, row_line_numbers


def _check_multiline_fields(cells: pl.DataFrame, header: Header, line_numbers: IntArray) -> None:
    """Reject a quoted field that contains data lines, which two stray quotes produce."""
    separator = rf"\x{ord(header.separator):02x}"
    data_line = (
        rf"(?m)\n(?:.*{separator})?{_NUMERIC_FIELD}{separator}|\n.*{separator}{_NUMERIC_FIELD}$"
        r"|\n\d{1,4}[-/.]\d\d?[-/.]\d{2,4}"
    )
    for column in cells:
        is_data = column.str.contains(data_line) & (
            column.str.count_matches(header.separator, literal=True) >= len(header.names) - 1
        )
        if is_data.any():
            row = is_data.arg_true()[0]
            raise UserError(
                f"a quote on line {line_numbers[row]} is closed {column[row].count('\n')} lines "
                "later, so the data lines between would be one field. Remove the quotes, or quote "
                'each field that contains one, as in "2"" pipe".'
            )


def _build_quoting_error(body: bytes, line_numbers: IntArray) -> UserError:
    lines = zip(line_numbers, io.BytesIO(body), strict=True)
    location = next((f"line {number}" for number, line in lines if line.count(b'"') % 2), "a line")
    return UserError(
        f'{location} has an unmatched quote. Quote a field that contains one, as in "2"" pipe".'
    )


FORMAT = FileFormat("CSV", is_text=True, matches_content=lambda _: True, read_table=read_csv)
