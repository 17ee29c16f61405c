"""Masks the readings that a file's quality columns mark as bad, by the rules for messages."""

import re

import numpy as np
import polars as pl

from stream.batches.base import FloatArray
from stream.config import Config
from stream.sources import field_names
from stream.sources.field_names import matches_name
from stream.sources.files.raw_table import RawTable
from stream.sources.text_formatting import format_count
from stream.sources.value_codes import (
    OPC_DA_GOOD,
    is_bad_in_any_convention,
    is_good_quality,
    is_known_quality_convention,
    parse_number,
)

_CHANNEL_QUALITY_NAME = re.compile(r"(?i)(.*[^\W_].*?)[ _.:-]\(?(?:quality|status)\)?")
_MAX_CODE_COUNT = 64


def find_quality_columns(
    raw_table: RawTable, candidates: list[str], config: Config, is_long: bool
) -> dict[str, str | None]:
    """Return each quality column with the column that it describes, or None for the whole line."""
    configured = raw_table.find_column(config.input.quality or "")
    channels = set(map(raw_table.find_column, config.channels))
    columns: dict[str, str | None] = {}
    for name in candidates:
        if name in channels or raw_table[name].dtype.is_nested():
            continue
        if name == configured:
            columns[name] = None
        elif matches_name(name, field_names.QUALITY):
            # Beside other measurements, `quality` or `Q` may be one too.
            if is_long or _has_quality_codes(raw_table[name]):
                columns[name] = None
        elif matches_name(name, ("status", "statuscode")):
            if is_long and _has_quality_codes(raw_table[name]):
                columns[name] = None
        elif (match := _CHANNEL_QUALITY_NAME.fullmatch(name[:256])) and not is_long:
            target = raw_table.find_column(match[1]) or raw_table.find_column(f"{match[1]}.value")
            if target and _has_quality_codes(raw_table[name]):
                columns[name] = target
    raw_table.excluded_columns |= dict.fromkeys(columns, "a quality code")
    return columns


def mask_bad_quality(
    raw_table: RawTable,
    numbers: dict[str, FloatArray],
    quality_columns: dict[str, str | None],
    config: Config,
) -> dict[str, FloatArray]:
    """Return `numbers`, which are keyed by column, with NaN for readings of bad quality."""
    numbers = dict(numbers)
    for name, target in quality_columns.items():
        codes = raw_table[name].cast(pl.String).alias("code")
        counts = dict(codes.drop_nulls().value_counts().rows())
        is_configured = name == raw_table.find_column(config.input.quality or "")
        if is_configured or is_known_quality_convention(counts):
            bad_codes = [code for code in counts if not is_good_quality(code)]
        else:
            bad_codes = list(filter(is_bad_in_any_convention, counts))
        is_bad = codes.is_in(bad_codes).fill_null(False).to_numpy()
        masked = [column for column in numbers if target in (None, column)]
        if count := int(is_bad.sum()) * len(masked):
            raw_table.notes.append(f"{format_count(count, 'reading')} of bad quality masked.")
            numbers |= {column: np.where(is_bad, np.nan, numbers[column]) for column in masked}
    return numbers


def _has_quality_codes(column: pl.Series) -> bool:
    """Return whether `column` has `Good`, or mostly OPC DA's 192."""
    if column.n_unique() > _MAX_CODE_COUNT:
        return False
    counts = dict(column.cast(pl.String).drop_nulls().alias("code").value_counts().rows())
    opc_count = sum(count for code, count in counts.items() if parse_number(code) == OPC_DA_GOOD)
    has_only_quality_words = all(
        is_good_quality(code) or is_bad_in_any_convention(code) for code in counts
    )
    has_good = any(code.lower().startswith("good") for code in counts)
    return 2 * opc_count > column.count() or (has_good and has_only_quality_words)
