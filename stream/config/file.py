"""The `file` section: overrides for the detection of a file's format and layout."""

import codecs
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stream.config.base import ConfigSection


class FileConfig(ConfigSection):
    """Settings for `backtest`, `fit`, `replay`, `init` and `--history`."""

    encoding: str | None = None
    """The encoding of a text file, such as `cp1251`. If absent: UTF-8, UTF-16 or Windows-1252."""
    separator: str | None = Field(None, pattern=r"^[\t !#-~]$")
    """The field separator of a CSV file. If absent: a tab, `;`, `|`, `,` or spaces."""
    header_line: int | None = Field(None, ge=1)
    """The line number of a CSV file's header, or its row in a sheet. Detected if absent."""
    sheet: str | None = None
    """The sheet of an xlsx workbook. Required only if several contain readings."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Required only if numbers such as 1,250 leave it ambiguous."""
    time: tuple[str, ...] = ()
    """The columns that together contain the time, in place of `input.time`: a date and a time of
    day, or year, month, day and optionally hour, minute and second."""
    channel: str | None = None
    """With one reading per line, the column with the channel name. Detected if absent."""
    value: str | None = None
    """With one reading per line, the column with the value. Detected if absent."""

    @field_validator("time", mode="before")
    @classmethod
    def _wrap_single_column(cls, columns: Any) -> Any:
        return [columns] if isinstance(columns, str) else columns

    @field_validator("sheet", mode="before")
    @classmethod
    def _convert_numeric_sheet_name(cls, sheet: Any) -> Any:
        return str(sheet) if type(sheet) is int else sheet

    @model_validator(mode="after")
    def _check_channel_and_value(self) -> Self:
        if (self.channel is None) != (self.value is None):
            raise ValueError("`channel` and `value` must both be set, or neither")
        return self

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(
                f"unknown encoding {encoding!r}: expected a name such as cp1251 or shift_jis"
            ) from None
