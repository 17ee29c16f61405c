"""A file's unparsed cells, their size limits, and a record of dropped lines and columns."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, IntArray
from stream.config.base import DAY
from stream.errors import UserError
from stream.sources.text_formatting import format_count, format_names, quote_value

#: Size limits, since a file is held in memory in full.
MAX_FILE_BYTES = 2 * 2**30
MAX_LINE_BYTES = 2**20
MAX_COLUMNS = 5_000
MAX_CELLS = 250_000_000
#: Limits relative to the input, beyond a constant allowance, so that a small file stays small.
#: Sensor data compresses by a factor of 5 to 100.
_MAX_COMPRESSION_RATIO, _FREE_BYTES = 500, 2**20
_MAX_CELLS_PER_BYTE, _FREE_CELLS = 16, 5_000_000
#: Spreadsheets, web pages and fixed-width exports leave these around a value.
PADDING_CHARACTERS = " \t\n\r\0\u00a0\u202f\u200b\ufeff"
#: A few invalid lines are a footer or a glitch. More indicate that the file is being misread.
_MAX_INVALID_LINES, _MAX_INVALID_FRACTION = 5, 0.02
_UNITS_PER_DAY = {"ms": DAY, "us": DAY * 10**3, "ns": DAY * 10**6}
_MAX_EPOCH_DAYS = 10_000_000
#: Values of `RawTable.excluded_columns` for exclusions that the config requests.
IGNORED_REASON, NOT_CONFIGURED_REASON = "in input.ignore", "not in channels"


@dataclass
class RawTable:
    """Unparsed cells. Dropped lines are only masked, so that messages can give line numbers.

    Columns, and the masks that methods take, have one entry for each line that is not dropped.
    """

    frame: pl.DataFrame
    #: The line number in the file of each row. If None, rows are numbered from 1.
    line_numbers: IntArray | None = None
    #: The format, separator and encoding, for the summary.
    format_details: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: By reason.
    dropped_line_counts: Counter[str] = field(default_factory=Counter)
    #: The reason, by column name.
    excluded_columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = make_unique_names(self.frame.columns)
        self.frame = pl.DataFrame(dict(zip(names, map(_clean_cells, self.frame), strict=True)))
        self._is_kept = np.zeros(self.frame.height, bool)
        for column in self.frame:
            self._is_kept |= column.is_not_null().to_numpy()
        if not self.kept_line_count:
            raise UserError("there are no data lines.")

    @property
    def column_names(self) -> list[str]:
        return self.frame.columns

    @property
    def kept_line_count(self) -> int:
        return int(self._is_kept.sum())

    def __getitem__(self, name: str) -> pl.Series:
        column = self.frame.get_column(name)
        return column if self._is_kept.all() else column.filter(self._is_kept)

    def join_columns(self, names: list[str]) -> pl.Series:
        """Return the non-null cells of the columns `names` joined by "/", or null if none."""
        parts = []
        for column in map(self.__getitem__, names):
            if column.dtype.is_nested() or column.dtype == pl.Duration:
                raise UserError(
                    f"column {quote_value(column.name)} has values of type "
                    f"{column.dtype.base_type()}, not names. Set input.device."
                )
            text = column.cast(pl.String)
            parts.append(text.str.strip_suffix(".0") if column.dtype.is_float() else text)
        if len(parts) == 1:
            return parts[0]
        joined = pl.select(pl.concat_str(parts, separator="/", ignore_nulls=True)).to_series()
        return joined.replace("", None)

    def get_line_number(self, mask: BoolArray) -> int:
        """Return the line number in the file of the first line that `mask` selects."""
        row = int(np.flatnonzero(self._is_kept)[mask.argmax()])
        return row + 1 if self.line_numbers is None else int(self.line_numbers[row])

    def select_kept(self, row_mask: BoolArray) -> BoolArray:
        """Return `row_mask`, which has an entry for each row of `frame`, without dropped lines."""
        return row_mask[self._is_kept]

    def copy(self) -> RawTable:
        """Return a table with the same cells, and its own record of dropped lines and columns."""
        return deepcopy(
            self, {id(self.frame): self.frame, id(self.line_numbers): self.line_numbers}
        )

    def select_lines(self, mask: BoolArray) -> RawTable:
        """Return a new table of the lines in `mask`, with their line numbers and no notes."""
        rows = np.flatnonzero(self._is_kept)[mask]
        line_numbers = rows + 1 if self.line_numbers is None else self.line_numbers[rows]
        return RawTable(self.frame[rows], line_numbers, self.format_details)

    def drop_lines(self, mask: BoolArray, reason: str) -> None:
        if count := int(mask.sum()):
            self.notes.append(
                f"Dropped {format_count(count, 'line')} ({reason}), "
                f"first line {self.get_line_number(mask)}."
            )
            self.dropped_line_counts[reason] += count
            self._is_kept[np.flatnonzero(self._is_kept)[mask]] = False

    def find_column(self, name: str) -> str | None:
        return find_matching_name(name, self.column_names)

    def require_column(self, name: str, setting: str) -> str:
        """Return the column that matches `name`, or raise a `UserError` that cites `setting`."""
        if (column := self.find_column(name)) is None:
            raise UserError(
                f"{setting} specifies column {quote_value(name)}, "
                f"but the columns are {format_names(self.column_names)}."
            )
        return column

    def find_optional_column(self, name: str | None, setting: str) -> str | None:
        """Return the column that matches `name`, or add a note: `setting` may be for messages."""
        column = self.find_column(name) if name else None
        if name and column is None:
            self.notes.append(f"There is no column {quote_value(name)}, which {setting} names.")
        return column


def _clean_cells(column: pl.Series) -> pl.Series:
    """Return a column with null for empty cells and impossible dates, and text without padding."""
    if column.dtype in (pl.Datetime, pl.Date):
        # Polars panics when it formats a date beyond its calendar.
        epoch_days = column.to_physical()
        if column.dtype == pl.Datetime:
            epoch_days = epoch_days // _UNITS_PER_DAY[getattr(column.dtype, "time_unit", "ms")]
        return column.set(
            ~epoch_days.is_between(-_MAX_EPOCH_DAYS, _MAX_EPOCH_DAYS).fill_null(True), None
        )
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum, pl.Time, pl.Null):
        return column
    cell = pl.first().cast(pl.String).str.strip_chars(PADDING_CHARACTERS)
    return column.to_frame("cell").select(pl.when(cell != "").then(cell)).to_series()


def normalize_name(name: str) -> str:
    """Return `name` in NFC without padding, so that visually identical names are equal."""
    return unicodedata.normalize("NFC", name).strip(PADDING_CHARACTERS).replace("\u00a0", " ")


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Return normalized column names, with the column number added to empty and duplicate ones."""
    unique_names: dict[str, None] = {}
    for number, raw_name in enumerate(names, 1):
        name = normalize_name(raw_name) or f"column {number}"
        # Polars would interpret such a name as a regular expression.
        if name.startswith("^") and name.endswith("$"):
            name = f"({name})"
        while name in unique_names:
            name = f"{name} (column {number})"
        unique_names[name] = None
    return list(unique_names)


def find_matching_name(name: str, candidates: list[str]) -> str | None:
    """Return the candidate equal to `name`, or else the only one equal up to spacing and case."""
    name = normalize_name(name)
    if name in candidates:
        return name
    matches = [other for other in candidates if other.casefold().split() == name.casefold().split()]
    return matches[0] if len(matches) == 1 else None


def can_drop_lines(mask: BoolArray) -> bool:
    """Return whether `mask` selects few enough lines to drop them rather than reject the file."""
    count = int(mask.sum())
    max_count = max(_MAX_INVALID_LINES, _MAX_INVALID_FRACTION * len(mask))
    return count <= max_count and 2 * count < len(mask)


def check_file_size(
    byte_count: int, stored_byte_count: int, max_ratio: int = _MAX_COMPRESSION_RATIO
) -> None:
    """Check the uncompressed size `byte_count` of content that is stored in `stored_byte_count`."""
    if byte_count > _FREE_BYTES + max_ratio * stored_byte_count:
        raise UserError(
            f"the uncompressed size exceeds the limit of {max_ratio:,} times the compressed size. "
            "If the content is valid, save it as uncompressed CSV."
        )
    if byte_count > MAX_FILE_BYTES:
        raise UserError(
            f"the uncompressed size exceeds the limit of {MAX_FILE_BYTES / 2**30:g} GiB. "
            "Split the file by device or by time."
        )


def check_table_shape(line_count: int, column_count: int, byte_count: int = MAX_CELLS) -> None:
    """Call this before allocating cells, since a small file can describe a huge table."""
    if column_count > MAX_COLUMNS:
        raise UserError(
            f"{column_count:,} columns exceed the limit of {MAX_COLUMNS:,}. "
            "Save only the required columns."
        )
    if line_count * column_count > MAX_CELLS:
        raise UserError(
            f"{line_count:,} lines of {column_count:,} columns exceed the limit of {MAX_CELLS:,} "
            "cells. Split the file by device or by time."
        )
    if line_count * column_count > _FREE_CELLS + _MAX_CELLS_PER_BYTE * byte_count:
        raise UserError(
            f"{line_count:,} lines of {column_count:,} columns exceed the limit of "
            f"{_MAX_CELLS_PER_BYTE} cells per byte: most lines lack most columns. "
            "Save the file with one reading per line."
        )
