"""The lowest and highest value that each channel's forecast may take."""

from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.readings import Rows
from stream.batches.windows import Windows
from stream.config import Config
from stream.jit import inner_kernel, kernel
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

#: A channel rests at zero once this many values were within this fraction of its maximum from 0.
_MIN_RESTING_ROWS, _RESTING_FRACTION = 3, 0.02


class _SignState(NamedTuple):
    """[slot, channel] each, except `is_initialised`."""

    #: [slot]: whether the device's window has been read.
    is_initialised: BoolArray
    has_been_negative: BoolArray
    maximum: FloatArray
    resting_row_count: IntArray


class ValueBounds(NamedTuple):
    """[forecast, channel] each, infinite where there is no bound."""

    minimum: FloatArray
    maximum: FloatArray


@inner_kernel
def _add_value(state: _SignState, slot: int, channel: int, value: float, tolerance: float) -> None:
    if value > state.maximum[slot, channel]:
        state.maximum[slot, channel] = value
    if value < -tolerance:
        state.has_been_negative[slot, channel] = True
    elif value <= _RESTING_FRACTION * state.maximum[slot, channel]:
        count = state.resting_row_count[slot, channel]
        state.resting_row_count[slot, channel] = min(count + 1, _MIN_RESTING_ROWS)


@kernel
def _find_resting_channels(
    state: _SignState, slots: IntArray, values: FloatArray, windows: Windows, is_resting: BoolArray
) -> None:
    forecast_index = 0
    for row, slot in enumerate(slots):
        for channel in range(values.shape[1]):
            _add_value(state, slot, channel, values[row, channel], 0.0)
        if not windows.forecast_due[row]:
            continue
        for channel in range(values.shape[1]):
            # The window may hold rows from before this state existed, rounded to float32.
            series, level = windows.long[forecast_index, channel], windows.level[row, channel]
            for index in range(0 if state.is_initialised[slot] else len(series) - 1):
                tolerance = 1e-4 * max(state.maximum[slot, channel], abs(level))
                _add_value(state, slot, channel, level + series[index], tolerance)
            is_resting[forecast_index, channel] = (
                state.resting_row_count[slot, channel] >= _MIN_RESTING_ROWS
                and not state.has_been_negative[slot, channel]
            )
        state.is_initialised[slot] = True
        forecast_index += 1


class BoundTracker:
    """Combines each channel's `range` with a floor at zero for those that rest there."""

    def __init__(self, config: Config, store: StateStore) -> None:
        # A counter's `range` applies to its total and not to its rate; angles are unwrapped.
        ranges = np.array(
            [
                {"gauge": channel.range, "counter": (0, None), "circular": (None, None)}[
                    channel.kind
                ]
                for channel in config.channels.values()
            ],
            np.float64,
        )
        self._minimum, self._maximum = np.where(np.isnan(ranges), [-np.inf, np.inf], ranges).T
        # A floor would keep the forecast from ever crossing a lower limit of zero or less.
        has_floor = [
            channel.kind == "gauge" and (channel.limits[0] is None or channel.limits[0] > 0)
            for channel in config.channels.values()
        ]
        self._resting_minimum = np.where(has_floor, np.maximum(self._minimum, 0), self._minimum)
        self._state = store.declare_group(
            "value_bounds",
            _SignState,
            is_initialised=StateField((), np.bool_),
            has_been_negative=StateField((CHANNEL_AXIS,), np.bool_),
            maximum=StateField((CHANNEL_AXIS,)),
            resting_row_count=StateField((CHANNEL_AXIS,), np.int64),
        )

    def update_bounds(self, rows: Rows, windows: Windows) -> ValueBounds:
        """Learn from `rows`, and return the bounds at those where a forecast is due."""
        is_resting = np.empty(windows.long.shape[:2], bool)
        _find_resting_channels(self._state.arrays, rows.slot, rows.values, windows, is_resting)
        return ValueBounds(
            np.where(is_resting, self._resting_minimum, self._minimum),
            np.tile(self._maximum, (len(is_resting), 1)),
        )
