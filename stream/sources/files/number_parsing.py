"""Parses columns of cells to floats, with locale-dependent decimal marks and digit grouping."""

import numpy as np
import polars as pl

from stream.batches.base import FloatArray
from stream.errors import UserError
from stream.sources.files.raw_table import RawTable
from stream.sources.files.units import split_units
from stream.sources.text_formatting import format_count, quote_value
from stream.sources.value_codes import BOOLEAN_WORDS, MISSING_WORDS

#: A number such as 1,250, whose mark may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
#: Codes for a missing reading, which loggers write without decimals.
_INTEGER_SENTINELS = [0.0, 85.0, 99.0, 127.0, 200.0, 255.0, 999.0]


def _build_number_pattern(decimal_mark: str) -> str:
    """Return a pattern for numbers with `decimal_mark` and optional thousands separators."""
    separators = ("[,]" if decimal_mark == "." else "[.]", "'", " ")
    groups = "|".join(rf"(?:{separator}\d{{3}})+" for separator in separators)
    integer_part = rf"(?:\d*|[1-9]\d{{0,2}}(?:{groups}))"
    return rf"^[-+]?{integer_part}(?:[{decimal_mark}]\d*)?(?:[eE][-+]?\d+)?$"


def parse_numeric_columns(
    raw_table: RawTable, names: list[str], decimal_mark: str | None
) -> dict[str, FloatArray]:
    """Return those of the columns `names` that are numeric, with NaN for cells without a number.

    The other columns, and unparsable cells, are recorded in `raw_table`. If `decimal_mark` is None,
    it is inferred.
    """
    columns = {name: raw_table[name] for name in names}
    texts, factors = {}, {}
    for name, column in columns.items():
        if column.dtype == pl.String:
            texts[name], factor, unit = split_units(normalize_numeric_text(column))
            if factor is not None:
                factors[name] = factor
                raw_table.notes.append(f"{quote_value(name)}: values are converted to {unit}.")
    decimal_marks = _infer_decimal_marks(raw_table, texts, decimal_mark, scaled_names=set(factors))
    numbers = {}
    for name, column in columns.items():
        if name in texts:
            column = _parse_text(
                texts[name], decimal_marks[name], is_strict=decimal_mark is not None
            )
            if name in factors:
                column = (column * factors[name]).round_sig_figs(14)
            if not _accept_numeric_column(raw_table, columns[name], texts[name], column):
                continue
        elif not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
            raw_table.excluded_columns[name] = f"of type {column.dtype.base_type()}"
            continue
        values = column.cast(pl.Float64).to_numpy()
        if infinite_count := int(np.isinf(values).sum()):
            raw_table.notes.append(
                f"{quote_value(name)}: {format_count(infinite_count, 'infinite value')} masked."
            )
            values = np.where(np.isinf(values), np.nan, values)
        numbers[name] = values
    return numbers


def cast_to_floats(text: pl.Series) -> pl.Series:
    return text.cast(pl.Float64, strict=False)


def normalize_numeric_text(text: pl.Series) -> pl.Series:
    """Return `text` with ASCII signs and digits, booleans as 1 and 0, and missing cells as null."""
    is_unparsed = cast_to_floats(text).is_null() & text.is_not_null()
    if not is_unparsed.any():
        return text
    cells = text.filter(is_unparsed).str.normalize("NFKC")
    cells = cells.str.replace_many(["\u2212", "\u2019"], ["-", "'"]).str.replace(
        r"^\(([\d.,' ]+)\)$|^(\d[\d.,' ]*)-$", "-$1$2"
    )
    words = cells.str.to_lowercase()
    # Without the other letter, T may be trace precipitation, and F a unit or a category.
    has_both_letters = "t" in words and "f" in words
    replacements = dict.fromkeys(MISSING_WORDS) | {
        word: str(value)
        for word, value in BOOLEAN_WORDS.items()
        if has_both_letters or len(word) > 1
    }
    cells = words.replace_strict(replacements, default=cells, return_dtype=pl.String)
    return text.clone().scatter(is_unparsed.arg_true(), cells)


def _find_unambiguous_marks(text: pl.Series) -> set[str]:
    """Return each decimal mark that over 1% of the cells require."""
    fits_point, fits_comma = (text.str.contains(_build_number_pattern(mark)) for mark in ".,")
    masks = {".": fits_point & ~fits_comma, ",": fits_comma & ~fits_point}
    # An isolated cell is not evidence, nor is a version number or a list in a text column.
    is_numeric = 2 * (fits_point | fits_comma).sum() >= text.count()
    return {mark for mark, mask in masks.items() if is_numeric and mask.sum() > len(text) / 100}


def _has_thousands_pattern(text: pl.Series) -> bool:
    """Return whether a column looks like integers around 1,000, such as 992 and 1.009."""
    pattern = rf"{_AMBIGUOUS_NUMBER}|^[-+]?\d{{1,3}}$"
    for cells in (text.head(200), text):
        is_number = cells.str.contains(r"^[-+]?[\d.,]+$")
        if not cells.filter(is_number).str.contains(pattern).all():
            return False
    is_ambiguous = text.str.contains(_AMBIGUOUS_NUMBER)
    magnitudes = cast_to_floats(text.str.replace(",", ".", literal=True)).abs()
    integers = magnitudes.filter(~is_ambiguous & ~magnitudes.is_in(_INTEGER_SENTINELS)).drop_nans()
    # As decimals, the largest integer and the smallest other number would be far apart.
    smallest = magnitudes.filter(is_ambiguous).to_numpy().min(initial=np.inf)
    return bool((integers > 30 * smallest).any())


def _infer_decimal_marks(
    raw_table: RawTable,
    texts: dict[str, pl.Series],
    configured_mark: str | None,
    scaled_names: set[str],
) -> dict[str, str]:
    """Return, by column, the decimal mark for ambiguous numbers, or raise `UserError`."""
    if configured_mark:
        return dict.fromkeys(texts, configured_mark)
    separator = raw_table.format_details.get("separator")
    grouped_names = {
        name
        for name, text in texts.items()
        if separator and name not in scaled_names and _has_thousands_pattern(text)
    }
    comma_or_two_points = r"^[-+\d.' ]*,\d|^[-+]?\d{1,3}(?:\.\d{3}){2,}$"
    if not grouped_names and not any(
        t.str.contains(comma_or_two_points).any() for t in texts.values()
    ):
        return dict.fromkeys(texts, ".")
    column_marks = {name: _find_unambiguous_marks(text) for name, text in texts.items()}
    file_marks, decimal_marks = set().union(*column_marks.values()), {}
    for name, text in texts.items():
        is_ambiguous = text.str.contains(_AMBIGUOUS_NUMBER).fill_null(False)
        cells = text.filter(is_ambiguous)
        mark = _choose_decimal_mark(
            {mark for mark in ".," if cells.str.contains(mark, literal=True).any()},
            column_marks[name],
            file_marks,
            separator,
        )
        if name in grouped_names and len(file_marks) != 1:
            mark = None
        if not mark:
            raise UserError(
                f"{quote_value(cells[0])} in column {quote_value(name)} on line "
                f"{raw_table.get_line_number(is_ambiguous.to_numpy())} may contain a decimal mark "
                "or a thousands separator. Specify the decimal mark with "
                """--set 'file.decimal=","' or --set 'file.decimal="."'."""
            )
        decimal_marks[name] = mark
    return decimal_marks


def _choose_decimal_mark(
    ambiguous_marks: set[str], column_marks: set[str], file_marks: set[str], separator: str | None
) -> str | None:
    """Return a column's decimal mark, or None if it cannot be determined.

    `ambiguous_marks` occur in the column's ambiguous cells. `column_marks` and `file_marks` are
    the unambiguous decimal marks of the column and of the whole file.
    """
    if not separator and ambiguous_marks == {"."}:
        # Outside CSV, these cells may be typed numbers, whatever the text cells contain.
        return None if "," in column_marks else "."
    if len(file_marks) == 1:
        return min(file_marks)
    if not ambiguous_marks or (ambiguous_marks == {"."} and not file_marks):
        return "."
    # Spreadsheets separate fields by semicolons exactly in the locales with a decimal comma.
    is_implied = ambiguous_marks == {","} and not file_marks and separator == ";"
    is_consistent = len(ambiguous_marks) == 1 and ambiguous_marks == column_marks
    return min(ambiguous_marks) if is_implied or is_consistent else None


def _parse_text(text: pl.Series, decimal_mark: str, is_strict: bool) -> pl.Series:
    """Return floats or nulls. Unless `is_strict`, the other decimal mark is a fallback."""
    if decimal_mark == "." and (numbers := cast_to_floats(text)).null_count() == text.null_count():
        return numbers

    def normalize_separators(mark: str) -> pl.Expr:
        separators = [character for character in ".,' " if character != mark]
        digits = pl.first().str.replace_many([*separators, mark], ["", "", "", "."])
        return pl.when(pl.first().str.contains(_build_number_pattern(mark))).then(digits)

    decimal_marks = (
        [decimal_mark] if is_strict else [decimal_mark, "," if decimal_mark == "." else "."]
    )
    return cast_to_floats(
        text.to_frame().select(pl.coalesce(map(normalize_separators, decimal_marks))).to_series()
    )


def _accept_numeric_column(
    raw_table: RawTable, cells: pl.Series, text: pl.Series, numbers: pl.Series
) -> bool:
    """Return whether a column is numeric, and record its invalid cells or its exclusion."""
    is_invalid = numbers.is_null() & text.is_not_null()
    if not (count := int(is_invalid.sum())):
        return True
    example = quote_value(cells.filter(is_invalid)[0])
    # A sensor that is offline for most of a file has few distinct words but many distinct numbers.
    if count > numbers.count() and text.filter(is_invalid).n_unique() >= numbers.n_unique() - 2:
        raw_table.excluded_columns[cells.name] = f"text, such as {example}"
        return False
    raw_table.notes.append(
        f"{quote_value(cells.name)}: {format_count(count, 'cell')} with no number masked, "
        f"first {example} on line {raw_table.get_line_number(is_invalid.to_numpy())}."
    )
    return True
