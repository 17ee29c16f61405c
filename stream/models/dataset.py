"""Segments of device history, and the training windows that are extracted from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from stream.batches.base import Float32Array, FloatArray, IntArray
from stream.batches.windows import MAX_WINDOW_MAGNITUDE
from stream.jit import kernel


class Segment(NamedTuple):
    """One device's rows in time order. Values that are excluded from training are NaN."""

    time: IntArray
    values: FloatArray

    def count_usable_rows(self) -> int:
        return int((~np.isnan(self.values)).any(axis=1).sum())

    @classmethod
    def concatenate(cls, segments: Sequence[Segment]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*segments, strict=True)))

    def copy_rows(self, start: int | None, stop: int | None = None) -> Segment:
        return Segment(self.time[start:stop].copy(), self.values[start:stop].copy())


@kernel
def _fill_windows(
    rows: Segment,
    origins: IntArray,
    starts: IntArray,
    ends: IntArray,
    step_ms: int,
    context: int,
    windows: Float32Array,
) -> None:
    for index, origin in enumerate(origins):
        start_time = rows.time[origin] - (context - 1) * step_ms
        oldest = max(starts[index], origin - context + 1)
        newest = min(ends[index], origin + windows.shape[2] - context + 1)
        while rows.time[oldest] < start_time:
            oldest += 1
        while rows.time[newest - 1] >= start_time + windows.shape[2] * step_ms:
            newest -= 1
        is_contiguous = rows.time[newest - 1] - rows.time[oldest] == (newest - 1 - oldest) * step_ms
        offset = (rows.time[oldest] - start_time) // step_ms - oldest
        for channel in range(windows.shape[1]):
            last_observed = origin
            while last_observed > oldest and np.isnan(rows.values[last_observed, channel]):
                last_observed -= 1
            level = rows.values[last_observed, channel]
            for row in range(oldest, newest):
                index_in_window = (
                    row + offset if is_contiguous else (rows.time[row] - start_time) // step_ms
                )
                difference = rows.values[row, channel] - level
                if abs(difference) < MAX_WINDOW_MAGNITUDE:
                    windows[index, channel, index_in_window] = difference


@dataclass(frozen=True)
class WindowDataset:
    """Concatenated segments. An origin is the index in `rows` of a window's newest context row."""

    rows: Segment
    step_ms: int
    #: For each row, the index of its segment.
    segment_index: IntArray
    #: For each segment, its first row and the row after its last.
    starts: IntArray
    ends: IntArray

    @classmethod
    def from_segments(cls, segments: Sequence[Segment], step_ms: int) -> Self:
        lengths = np.array([len(segment.time) for segment in segments])
        ends = np.cumsum(lengths)
        return cls(
            Segment.concatenate(segments),
            step_ms,
            np.repeat(np.arange(len(segments)), lengths),
            ends - lengths,
            ends,
        )

    @property
    def lengths(self) -> IntArray:
        return self.ends - self.starts

    def drop_newest_rows(self, row_counts: IntArray) -> Self:
        """Return a view with the same indices that excludes each segment's newest rows."""
        return replace(self, ends=np.maximum(self.ends - row_counts, self.starts))

    def find_origins(
        self, context: int, horizon: int, newest_row_counts: IntArray | None = None
    ) -> IntArray:
        """Return the origins whose segment has `context` rows up to them and `horizon` after.

        With `newest_row_counts`, all targets must lie among that many newest rows of the segment.
        """
        min_origin = self.starts + context - 1
        if newest_row_counts is not None:
            min_origin = np.maximum(min_origin, self.ends - newest_row_counts - 1)
        indices = np.arange(len(self.segment_index))
        is_usable = ~np.isnan(self.rows.values).all(axis=1)
        return indices[
            (indices >= min_origin[self.segment_index])
            & (indices < self.ends[self.segment_index] - horizon)
            & is_usable
        ]

    def select_origins(
        self, context: int, horizon: int, newest_row_counts: IntArray | None = None
    ) -> IntArray:
        """Return origins of complete windows, plus truncated ones if they are the majority."""
        complete = self.find_origins(context, horizon, newest_row_counts)
        partial = self.find_origins(max(context // 4, 2), 1, newest_row_counts)
        return complete if 2 * len(complete) >= len(partial) else partial

    def extract_windows(self, origins: IntArray, context: int, horizon: int) -> Float32Array:
        """Return [window, channel, row], relative to the newest context value, like `Windows`."""
        windows = np.full(
            (len(origins), self.rows.values.shape[1], context + horizon), np.nan, np.float32
        )
        segment_index = self.segment_index[origins]
        _fill_windows(
            self.rows,
            origins,
            self.starts[segment_index],
            self.ends[segment_index],
            self.step_ms,
            context,
            windows,
        )
        return windows

    def to_dense_array(self, segment_index: int, max_row_count: int) -> FloatArray:
        """Return a segment's last `max_row_count` steps as [row, channel], with NaN in gaps."""
        time, values = (
            column[self.starts[segment_index] : self.ends[segment_index]] for column in self.rows
        )
        indices = (
            time - max(time[0], time[-1] - (max_row_count - 1) * self.step_ms)
        ) // self.step_ms
        dense = np.full((indices[-1] + 1, values.shape[1]), np.nan)
        dense[indices[indices >= 0]] = values[indices >= 0]
        return dense

    def compute_scale(self) -> Float32Array:
        """Return each channel's within-segment standard deviation, outliers clipped. Never 0."""
        scale = np.ones(self.rows.values.shape[1])
        for channel, values in enumerate(self.rows.values.T):
            is_observed = np.isfinite(values)
            if is_observed.any():
                values, segment_index = values[is_observed], self.segment_index[is_observed]
                clipped = np.clip(values, *np.quantile(values, [0.001, 0.999]))
                values = (clipped if np.ptp(clipped) else values) - clipped[0]
                means = np.bincount(segment_index, values) / np.maximum(
                    np.bincount(segment_index), 1
                )
                scale[channel] = np.std(values - means[segment_index]) or abs(clipped[0]) or 1
        return np.clip(scale, 1 / MAX_WINDOW_MAGNITUDE, MAX_WINDOW_MAGNITUDE).astype(np.float32)


def subsample_origins(origins: IntArray, max_count: int) -> IntArray:
    """Return a seeded random sample of `origins`; a regular stride could alias with a period."""
    if len(origins) <= max_count:
        return origins
    return origins[np.sort(np.random.default_rng(0).choice(len(origins), max_count, replace=False))]
