"""Finds the further columns that keep distinct series of a file apart, or reports conflicts."""

import polars as pl

from stream.config import Config
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import matches_name
from stream.sources.files.raw_table import RawTable
from stream.sources.files.series_analysis import (
    IRREGULAR_THRESHOLD,
    MAX_DUPLICATE_TIME_FRACTION,
    REGULAR_THRESHOLD,
    KeyColumns,
    SeriesAnalyzer,
)
from stream.sources.text_formatting import format_count, format_names

_NUMERIC_CELL = (
    r"(?i)^(?:[-+\u2212(]?[\d.,' \u00a0\u202f]+(?:e[-+]?\d+)?(?:[-)%]|°.?| \S{1,5})?"
    r"|n/?a|nan|null|true|false)$"
)
_KEY_NAMES = field_names.POSSIBLE_DEVICE + field_names.POSSIBLE_CHANNEL
#: Any duplicate time that a column with such a name resolves is evidence of two series.
_NAMED_PARTS = (
    *field_names.LIKELY_DEVICE,
    "site",
    "plant",
    "line",
    "room",
    "location",
    "pump",
    "engine",
)
#: Above this fraction of lines with a repeated time and another value, the file is rejected.
_MAX_CONFLICT_FRACTION = 0.25
#: The fraction of consecutive lines from which the values of a column are interleaved.
_MIN_SWITCH_FRACTION = 0.25
_MAX_KEY_CANDIDATES = 32


def is_text_column(column: pl.Series) -> bool:
    if column.dtype != pl.String:
        return False
    sample = column.drop_nulls().gather_every(column.count() // 1000 + 1 | 1)
    is_numeric = sample.str.contains(_NUMERIC_CELL)
    # A sensor that is mostly offline has few distinct words but many distinct numbers.
    distinct_excess = sample.filter(is_numeric).n_unique() - sample.filter(~is_numeric).n_unique()
    return 2 * is_numeric.sum() < len(sample) and distinct_excess < 10


def is_mostly_filled(column: pl.Series) -> bool:
    return 10 * column.null_count() <= len(column)


def find_separating_columns(
    raw_table: RawTable,
    analyzer: SeriesAnalyzer,
    keys: list[str],
    candidates: list[str],
    values: list[str],
    *,
    is_long_format: bool,
) -> list[str]:
    """Return those of `candidates` that separate series which the columns `keys` would merge."""
    # In long format, a tag may apply to only some channels.
    candidates = [n for n in candidates if is_long_format or is_mostly_filled(raw_table[n])]
    candidates.sort(key=lambda name: not matches_name(name, _KEY_NAMES))
    candidates.sort(key=field_names.rank_id_part)
    candidates = list(filter(analyzer.has_recurring_values, candidates[:_MAX_KEY_CANDIDATES]))
    non_status = [name for name in candidates if not matches_name(name, field_names.STATUS)]
    has_many_duplicates = analyzer.compute_duplicate_fraction(keys) >= MAX_DUPLICATE_TIME_FRACTION
    added = _resolve_duplicates(analyzer, keys, non_status, values)
    if has_many_duplicates and not added:
        added = _resolve_duplicates(analyzer, keys, candidates, values)
    for name in non_status:
        if name in added or (is_long_format and matches_name(name, field_names.UNIT)):
            continue
        if _is_interleaved(analyzer, keys + added, name, values, is_text_column(raw_table[name])):
            added.append(name)
    return added


def _resolve_duplicates(
    analyzer: SeriesAnalyzer, keys: list[str], candidates: list[str], values: list[str]
) -> list[str]:
    """Return the fewest `candidates` that remove the duplicate times of concurrent series."""

    def count_duplicates(names: list[str]) -> float:
        return analyzer.compute_duplicate_fraction(keys + names)

    # A column that separates by chance, as with truncated times, leaves many conflicts.
    initial = count_duplicates([])
    if not initial or 20 * analyzer.find_conflicts(keys + candidates, values)[0] > initial:
        return []
    added = list(candidates)
    for name in reversed(candidates):
        others = [other for other in added if other != name]
        is_needed = count_duplicates(others) > count_duplicates(added) and (
            matches_name(name, _NAMED_PARTS)
            # Beside several measurements, a unit is a piece of equipment.
            or (matches_name(name, ("unit",)) and len(values) > 1)
            or analyzer.has_concurrent_series(keys + others, [name])
        )
        added = added if is_needed else others
    return added


def _is_interleaved(
    analyzer: SeriesAnalyzer, keys: KeyColumns, name: str, values: list[str], is_text: bool
) -> bool:
    """Return whether column `name` separates series that are sampled at different instants."""
    if not (switch_fraction := analyzer.compute_switch_fraction(keys, name)):
        return False
    if keys and matches_name(name, field_names.MEASUREMENT):
        return True
    merged, split = analyzer.compute_regularity(keys), analyzer.compute_regularity([*keys, name])
    if merged < IRREGULAR_THRESHOLD and split >= REGULAR_THRESHOLD:
        return True
    # A category of one regular series, such as a wind direction, splits it into irregular ones.
    if switch_fraction < _MIN_SWITCH_FRACTION or split < REGULAR_THRESHOLD <= merged:
        return False
    # Series that are sampled together, but with jitter, merge into bursts.
    min_interval = 4 * analyzer.count_values(name) * analyzer.compute_short_interval(keys)
    if 0 < min_interval < analyzer.compute_short_interval([*keys, name]):
        return True
    if split >= REGULAR_THRESHOLD and matches_name(name, _KEY_NAMES):
        return True
    return is_text and (
        matches_name(name, _NAMED_PARTS)
        or analyzer.compute_roughness_ratio(keys, name, values) < 0.5
    )


def check_conflicts(
    raw_table: RawTable,
    analyzer: SeriesAnalyzer,
    keys: list[str],
    others: list[str],
    values: list[str],
    config: Config,
) -> None:
    """Raise if many values differ for one series and time, unless the config aggregates them."""
    fraction, mask = analyzer.find_conflicts(keys, values)
    if not fraction:
        return
    problem = (
        f"a time repeats with different values on {format_count(int(mask.sum()), 'line')}, "
        f"first line {raw_table.get_line_number(mask)}"
    )
    ignored = list(filter(None, map(raw_table.find_column, config.input.ignore)))
    ignored = list(filter(analyzer.has_recurring_values, ignored))
    unexplained_fraction = analyzer.find_conflicts(keys + ignored, values)[0]
    separating = [
        name
        for name in filter(analyzer.has_recurring_values, others[:_MAX_KEY_CANDIDATES])
        if 50 * analyzer.compute_duplicate_fraction([*keys, name]) < unexplained_fraction
        and analyzer.compute_regularity([*keys, name]) >= REGULAR_THRESHOLD
        and analyzer.compute_switch_fraction(keys, name) >= _MIN_SWITCH_FRACTION
        and analyzer.has_concurrent_series(keys, [name])
    ]
    if separating:
        raise UserError(
            f"{problem}. They differ in {format_names(separating)}. List the columns that "
            "identify a device in input.device, or add them to input.ignore to average the lines."
        )
    if unexplained_fraction > _MAX_CONFLICT_FRACTION and config.step is None:
        raise UserError(
            f"{problem}, and no column separates them. If they are several series, add a device "
            "column. If the times were truncated, export them again, or set `step` to aggregate "
            "the lines of each step."
        )
    raw_table.notes.append(
        f"{problem}. They are aggregated. If a change of local time repeats them, set `timezone`."
    )
