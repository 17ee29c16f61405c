"""Drift detection on the inputs and on the forecast error.

Each fleet-level block mean is compared with a reference range of earlier means, so a cycle that has
occurred before is not drift. River's Page-Hinkley test accumulates the excess over that range.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from stream.batches.base import BoolArray, FloatArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.results import ScoredBatch
from stream.config import Config
from stream.config.base import DAY
from stream.monitor.drift.block_means import (
    BLOCK_ROW_COUNT,
    ERROR_SIGNAL,
    INPUT_SIGNAL,
    BlockMeanAggregator,
)

if TYPE_CHECKING:
    from river.drift import PageHinkley

DriftSignal = Literal["input", "error"]
#: By index on the signal axis.
DRIFT_SIGNALS: tuple[DriftSignal, ...] = ("input", "error")
#: Capacity of the history of block means, which is subsampled until it spans `_HISTORY_DAYS`.
_HISTORY_LENGTH, _HISTORY_DAYS = 1024, 28
#: Minimum number of block means from which a reference range is computed.
_MIN_REFERENCE_BLOCK_COUNT = 12
#: The latest blocks are excluded from the error's range, so that a change is detected before it
#: widens the range.
_ERROR_REFERENCE_DELAY_BLOCKS = 12
#: A drift ends after this many consecutive blocks within the range.
_DRIFT_END_BLOCK_COUNT = 10
#: The error's range extends to at least 1.3 times its median, however small its variance is.
_MIN_LOG_ERROR_MARGIN = math.log(1.3)
#: A block adds its excess (0 to 1) minus the delta to the test statistic, so an alarm requires at
#: least five blocks.
_PAGE_HINKLEY_DELTA, _PAGE_HINKLEY_THRESHOLD = 0.25, 3.2
#: The state of a `_SignalDriftDetector`. Renaming one changes the `ONLINE_STATE` format.
_STORED_ATTRIBUTES = (
    "_history", "_history_count", "_stride", "_block_count", "_next_range_update", "_lower",
    "_upper", "_excess_scale", "_excesses", "_last_outside_block", "is_drifting",
)  # fmt: skip


class DriftEvent(msgspec.Struct, frozen=True, kw_only=True):
    """The start of a drift."""

    signal: DriftSignal
    channel: str
    #: Event time of the row at which the drift was detected.
    time: int


def _create_page_hinkley_test(excesses: Sequence[float] = ()) -> PageHinkley:
    """Return a test that has been updated with `excesses`."""
    # River takes a second to import, and is not needed until a block is outside its range.
    from river.drift import PageHinkley

    test = PageHinkley(
        delta=_PAGE_HINKLEY_DELTA, threshold=_PAGE_HINKLEY_THRESHOLD, alpha=1, mode="up"
    )
    # The test detects an increase over its running mean, which must start at an excess of 0.
    for excess in [*[0] * 200, *excesses]:
        test.update(excess)
    return test


def _compute_percentiles(means: FloatArray) -> FloatArray:
    """Return the 5th, 50th and 95th percentiles [3, channel], or NaN with too few means."""
    counts = np.isfinite(means).sum(0)
    ranks = np.rint(np.outer([0.05, 0.5, 0.95], np.maximum(counts - 1, 0))).astype(int)
    percentiles = np.take_along_axis(np.sort(means, 0), ranks, 0)
    return np.where(counts >= _MIN_REFERENCE_BLOCK_COUNT, percentiles, np.nan)


class _SignalDriftDetector:
    """The reference ranges and Page-Hinkley tests of one signal, for every channel."""

    def __init__(self, signal: DriftSignal, config: Config) -> None:
        self.signal, channel_count = signal, len(config.channel_names)
        self._blocks_per_day = math.ceil(DAY / (BLOCK_ROW_COUNT * config.step_ms))
        #: The first `_history_count` rows hold the means of every `_stride`-th block.
        self._history = np.zeros((_HISTORY_LENGTH, channel_count))
        self._history_count, self._stride = 0, 1
        self._block_count, self._next_range_update = 0, _MIN_REFERENCE_BLOCK_COUNT
        #: A block's excess rises from 0 at a bound of the range to 1 at `_excess_scale` beyond it.
        self._lower, self._upper, self._excess_scale = np.full((3, channel_count), np.nan)
        #: By channel, for the channels that were recently outside their range.
        self._tests: dict[int, PageHinkley] = {}
        #: The updates of each test, from which `restore_state` rebuilds it.
        self._excesses: dict[int, list[float]] = {}
        self._last_outside_block: dict[int, int] = {}
        self.is_drifting: BoolArray = np.zeros(channel_count, bool)

    def observe_block(self, means: FloatArray) -> list[int]:
        """Update with one block's `means`. Return the indices of channels that start to drift."""
        self._append_to_history(means)
        is_outside = (means > self._upper) | (means < self._lower)
        started_channels = []
        for channel in sorted({*self._tests, *np.flatnonzero(is_outside).tolist()}):
            distance = max(
                means[channel] - self._upper[channel], self._lower[channel] - means[channel]
            )
            excess = min(distance / self._excess_scale[channel], 1) if is_outside[channel] else 0
            if self._update_test(channel, float(excess)):
                started_channels.append(channel)
        return started_channels

    def export_state(self) -> dict[str, Any]:
        return {name.lstrip("_"): getattr(self, name) for name in _STORED_ATTRIBUTES}

    def restore_state(self, state: dict[str, Any]) -> None:
        for name in _STORED_ATTRIBUTES:
            setattr(self, name, state[name.lstrip("_")])
        self._tests = {
            channel: _create_page_hinkley_test(excesses)
            for channel, excesses in self._excesses.items()
        }

    def _update_test(self, channel: int, excess: float) -> bool:
        """Start, update or end the test of `channel`. Return True if a drift starts."""
        if excess > _PAGE_HINKLEY_DELTA:
            self._last_outside_block[channel] = self._block_count
            if channel not in self._tests:
                self._tests[channel], self._excesses[channel] = _create_page_hinkley_test(), []
        if channel not in self._tests:
            return False
        if self._block_count - self._last_outside_block[channel] >= _DRIFT_END_BLOCK_COUNT:
            del self._tests[channel], self._excesses[channel]
            self.is_drifting[channel] = False
        elif not self.is_drifting[channel]:
            self._tests[channel].update(excess)
            self._excesses[channel].append(excess)
            self.is_drifting[channel] = self._tests[channel].drift_detected
            return bool(self.is_drifting[channel])
        return False

    def _append_to_history(self, means: FloatArray) -> None:
        """Store `means`, and recompute the reference range if that is due."""
        if self._history_count == _HISTORY_LENGTH:
            # Keep every second mean until the history is long enough, then the newer half.
            is_short = _HISTORY_LENGTH * self._stride < _HISTORY_DAYS * self._blocks_per_day
            half = self._history_count = _HISTORY_LENGTH // 2
            self._stride *= 2 if is_short else 1
            self._history[:half] = self._history[::2] if is_short else self._history[half:]
        if self._block_count % self._stride == 0:
            self._history[self._history_count] = means
            self._history_count += 1
        self._block_count += 1
        if self._block_count == self._next_range_update:
            self._next_range_update += max(2, self._history_count // 16) * self._stride
            if self.signal == "input":
                self._update_input_range()
            else:
                self._update_error_range()

    def _update_input_range(self) -> None:
        """Use at least a day of history. Exclude the newer half, which would track a slow drift."""
        reference_count = max(
            self._history_count // 2,
            2 * _MIN_REFERENCE_BLOCK_COUNT,
            math.ceil(self._blocks_per_day / self._stride),
        )
        if reference_count <= self._history_count:
            lower, _, upper = _compute_percentiles(self._history[:reference_count])
            # The minimum scale keeps rounding errors of a constant channel within the range.
            scale = self._excess_scale = np.maximum(
                (upper - lower) / 2, 1e-9 * np.abs(upper) + 1e-30
            )
            self._lower, self._upper = lower - scale / 2, upper + scale / 2

    def _update_error_range(self) -> None:
        reference_count = max(
            self._history_count - math.ceil(_ERROR_REFERENCE_DELAY_BLOCKS / self._stride),
            _MIN_REFERENCE_BLOCK_COUNT,
        )
        _, median, upper = _compute_percentiles(self._history[:reference_count])
        self._upper = np.maximum(upper, median + _MIN_LOG_ERROR_MARGIN)
        self._lower[:], self._excess_scale[:] = -np.inf, _MIN_LOG_ERROR_MARGIN


class DriftDetector:
    """Detects fleet-level drift in the input and in the forecast error of each channel."""

    def __init__(self, config: Config) -> None:
        self._config, self._schema = config, ChannelSchema.from_config(config)
        self._aggregator = BlockMeanAggregator(len(config.channel_names))
        self._detectors = [_SignalDriftDetector(signal, config) for signal in DRIFT_SIGNALS]
        self._has_model = False

    def observe_batch(self, batch: ScoredBatch) -> list[DriftEvent]:
        """Return the drifts that start in `batch`."""
        if batch.model_id and not self._has_model:
            # Errors of the fallback forecast are no reference for those of the first model.
            self._has_model = True
            self._detectors[ERROR_SIGNAL] = _SignalDriftDetector("error", self._config)
        times, means = self._aggregator.observe_batch(batch)
        # An unwrapped angle gains a period with each revolution, so it has no bounded range.
        means[:, INPUT_SIGNAL, self._schema.is_circular] = np.nan
        return [
            DriftEvent(signal=detector.signal, channel=self._schema.names[channel], time=time)
            for time, round_means in zip(times.tolist(), means, strict=True)
            for detector, signal_means in zip(self._detectors, round_means, strict=True)
            for channel in detector.observe_block(signal_means)
        ]

    def export_state(self) -> dict[str, Any]:
        """Return all that later events depend on, as plain values and arrays."""
        return {
            "has_model": self._has_model,
            "aggregator": self._aggregator.export_state(),
            "signals": {detector.signal: detector.export_state() for detector in self._detectors},
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._has_model = state["has_model"]
        self._aggregator.restore_state(state["aggregator"])
        for detector in self._detectors:
            detector.restore_state(state["signals"][detector.signal])

    def get_drifting_channels(self) -> dict[DriftSignal, list[str]]:
        """Return, by signal, the names of the channels whose drift has not ended."""
        names = self._schema.names
        return {
            detector.signal: [names[channel] for channel in np.flatnonzero(detector.is_drifting)]
            for detector in self._detectors
        }
