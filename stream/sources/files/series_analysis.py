"""Measures how well candidate key columns split a file's lines into series."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.sources.files.raw_table import RawTable

#: The columns by which lines are grouped into series. None entries are skipped.
KeyColumns = Sequence[str | None]

#: Above the first regularity, lines form one series. Below the second, they may form several.
REGULAR_THRESHOLD, IRREGULAR_THRESHOLD = 0.8, 0.6
#: Up to this fraction of lines, duplicate times are redeliveries or a clock that was set back.
MAX_DUPLICATE_TIME_FRACTION = 0.1
_SAMPLE_LINE_COUNT = 200_000
_MAX_VALUE_COLUMNS = 16


class SeriesAnalyzer:
    """Statistics of the series that key columns produce, on a sample that is contiguous in time."""

    def __init__(self, raw_table: RawTable, time: IntArray, lines: IntArray) -> None:
        """`lines` are the indices of the sample, in time order."""
        self._raw_table, self._lines = raw_table, lines[:_SAMPLE_LINE_COUNT]
        self._time = time[self._lines]
        self._codes: dict[str, IntArray] = {}
        self._pairs: dict[tuple[str, ...], tuple[IntArray, IntArray]] = {}

    @classmethod
    def sample_around_duplicates(
        cls,
        raw_table: RawTable,
        time: IntArray,
        is_eligible: BoolArray,
        keys: list[str],
        value_columns: list[str],
    ) -> SeriesAnalyzer:
        """Sample the eligible lines that have a value, around the median of any duplicate times."""
        has_value = np.full(len(time), not value_columns)
        for name in value_columns:
            has_value |= raw_table[name].is_not_null().to_numpy()
        lines = np.argsort(time, kind="stable")
        if (is_sampled := has_value & is_eligible).any():
            lines = lines[is_sampled[lines]]
        if len(lines) > _SAMPLE_LINE_COUNT:
            columns = [pl.Series(time), *(raw_table[name] for name in keys)]
            frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
            duplicates = np.flatnonzero(frame.hash_rows().is_duplicated().to_numpy()[lines])
            center = int(np.median(duplicates)) if len(duplicates) else 0
            lines = lines[max(0, center - _SAMPLE_LINE_COUNT // 2) :]
        return cls(raw_table, time, lines)

    def has_recurring_values(self, name: str) -> bool:
        """Return whether a column's values occur three times on average."""
        is_nested = self._raw_table[name].dtype.is_nested()
        return not is_nested and 3 * self.count_values(name) <= len(self._time)

    def compute_regularity(self, keys: KeyColumns) -> float:
        """Return the fraction of intervals within 25% of the median interval."""
        previous, current = self._find_consecutive_lines(keys)
        intervals = self._time[current] - self._time[previous]
        if 2 * len(intervals) < len(self._time) or not (median := np.median(intervals)):
            return 0.0
        return float(np.mean(np.abs(intervals - median) <= median / 4))

    def compute_short_interval(self, keys: KeyColumns) -> float:
        """Return the 20th percentile of the intervals."""
        previous, current = self._find_consecutive_lines(keys)
        intervals = self._time[current] - self._time[previous]
        return float(np.quantile(intervals, 0.2)) if len(intervals) else 0.0

    def count_values(self, name: str) -> int:
        return int(self._encode_column(name).max())

    def compute_duplicate_fraction(self, keys: KeyColumns) -> float:
        """Return the fraction of lines whose time already occurred in their series."""
        return len(self._find_duplicates(keys)[0]) / len(self._time)

    def is_regular(self, keys: KeyColumns) -> bool:
        return (
            self.compute_regularity(keys) >= REGULAR_THRESHOLD
            and self.compute_duplicate_fraction(keys) < MAX_DUPLICATE_TIME_FRACTION
        )

    def find_conflicts(self, keys: KeyColumns, value_columns: list[str]) -> tuple[float, BoolArray]:
        """Return the lines that repeat a time with another value: a fraction, and a table mask."""
        previous, current = self._find_duplicates(keys)
        is_conflict = np.zeros(len(current), bool)
        for name in value_columns if len(current) else ():
            column = self._raw_table[name]
            if not column.dtype.is_nested():
                differs = column.gather(self._lines[previous]) != column.gather(
                    self._lines[current]
                )
                is_conflict |= differs.fill_null(False).to_numpy()
        mask = np.zeros(self._raw_table.kept_line_count, bool)
        mask[self._lines[current[is_conflict]]] = True
        return is_conflict.sum() / len(self._time), mask

    def has_concurrent_series(self, keys: KeyColumns, added_keys: KeyColumns) -> bool:
        """Return whether a series of `added_keys` shares a fifth of its times with another one.

        A clock that is set back also repeats times, but only a small part of a series.
        """
        is_duplicate = np.zeros(len(self._time), bool)
        is_duplicate[np.concatenate(self._find_duplicates(keys))] = True
        series = self._encode_keys([*keys, *added_keys])
        counts = np.bincount(series, is_duplicate)
        return bool(np.any((counts >= 3) & (5 * counts >= np.bincount(series))))

    def compute_switch_fraction(self, keys: KeyColumns, name: str) -> float:
        """Return how often column `name` changes between lines, in the series where it varies."""
        previous, current = self._find_consecutive_lines(keys)
        codes, series = self._encode_column(name), self._encode_keys(keys)[current]
        switch_counts = np.bincount(series, codes[previous] != codes[current])
        return switch_counts.sum() / max(1, np.bincount(series)[switch_counts > 0].sum())

    def compute_roughness_ratio(
        self, keys: KeyColumns, name: str, value_columns: list[str]
    ) -> float:
        """Return the mean change between values with `name` as a further key, relative to without.

        It is the median over the columns, and far below 1 if `name` separates different levels.
        """
        ratios = []
        for values in map(self._estimate_values, value_columns[:_MAX_VALUE_COLUMNS]):
            merged, split = (
                np.nansum(np.abs(np.subtract(*values[np.array(pairs)]))) / max(1, len(pairs[0]))
                for pairs in map(self._find_consecutive_lines, (keys, [*keys, name]))
            )
            ratios += [split / merged] if merged else []
        return float(np.median(ratios)) if ratios else 1.0

    def _estimate_values(self, name: str) -> FloatArray:
        """Return the sampled values approximately, before their decimal mark is known."""
        column = self._raw_table[name].gather(self._lines)
        if column.dtype == pl.String:
            column = column.str.extract(r"(-?\d+(?:[.,]\d+)?)").str.replace(",", ".", literal=True)
        if column.dtype != pl.String and not column.dtype.is_numeric():
            return np.zeros(len(column))
        values = column.cast(pl.Float64, strict=False).to_numpy()
        return np.where(np.abs(values) < 1e100, values, np.nan)

    def _encode_column(self, name: str) -> IntArray:
        """Return the dense rank of each sampled cell, or 0 for null."""
        if name not in self._codes:
            column = self._raw_table[name].gather(self._lines)
            self._codes[name] = column.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        return self._codes[name]

    def _encode_keys(self, keys: KeyColumns) -> IntArray:
        """Return the series index of each sampled line."""
        series = np.zeros(len(self._time), np.int64)
        for index, codes in enumerate(map(self._encode_column, filter(None, keys))):
            series = series * (codes.max() + 1) + codes
            series = np.unique(series, return_inverse=True)[1] if index else series
        return series

    def _find_consecutive_lines(self, keys: KeyColumns) -> tuple[IntArray, IntArray]:
        """Return the sample indices of each pair of consecutive lines of one series."""
        if (names := tuple(filter(None, keys))) not in self._pairs:
            series = self._encode_keys(names)
            order = np.argsort(series, kind="stable")
            is_same_series = np.diff(series[order]) == 0
            self._pairs[names] = order[:-1][is_same_series], order[1:][is_same_series]
        return self._pairs[names]

    def _find_duplicates(self, keys: KeyColumns) -> tuple[IntArray, IntArray]:
        previous, current = self._find_consecutive_lines(keys)
        is_duplicate = self._time[previous] == self._time[current]
        return previous[is_duplicate], current[is_duplicate]
