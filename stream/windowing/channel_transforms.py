"""Applies the channel settings: sensor faults, forward fill, counter rates and angle unwrapping."""

import math
from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.readings import Rows
from stream.config import Config
from stream.config.base import SECOND
from stream.jit import inner_kernel, kernel
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

#: The default range of a channel. It excludes overflow markers such as 3.4e38 and 9.9e37.
_MAX_READING_MAGNITUDE = 1e30
#: For this many steps, a counter that decreased and then stays constant may be a glitch.
_MAX_GLITCH_STEPS = 3
#: The relative error of a sentinel that was rounded to float32.
_SENTINEL_TOLERANCE = 1e-7


class SensorFaultFilter:
    """Identifies readings that are outside their channel's `range` or among its `sentinels`."""

    def __init__(self, config: Config) -> None:
        channels = list(config.channels.values())
        min_values, max_values = np.array([channel.range for channel in channels], np.float64).T
        self._min_values = np.nan_to_num(min_values, nan=-_MAX_READING_MAGNITUDE)
        self._max_values = np.nan_to_num(max_values, nan=_MAX_READING_MAGNITUDE)
        max_sentinel_count = max(len(channel.sentinels) for channel in channels)
        #: [sentinel, channel], padded with NaN.
        self._sentinels = np.full((max_sentinel_count, len(channels)), np.nan)
        for index, channel in enumerate(channels):
            self._sentinels[: len(channel.sentinels), index] = channel.sentinels

    def find_faults(self, channel: IntArray, value: FloatArray) -> BoolArray:
        """Return whether each reading is a sensor fault. NaN and infinity are not."""
        is_fault = (value < self._min_values[channel]) | (value > self._max_values[channel])
        for sentinels in self._sentinels:
            sentinel = sentinels[channel]
            tolerance = np.where(sentinel % 1 == 0, 0, _SENTINEL_TOLERANCE * np.abs(sentinel))
            is_fault |= np.abs(value - sentinel) <= tolerance
        return is_fault & np.isfinite(value)


class _TransformState(NamedTuple):
    """Arrays [slot, channel]."""

    last_value: FloatArray
    last_time: FloatArray
    #: A counter's value before it decreased, and the time of that value.
    peak_value: FloatArray
    peak_time: FloatArray


class ChannelTransforms:
    """Forward-fills held channels, converts counters to rates and unwraps circular channels."""

    def __init__(self, config: Config, store: StateStore) -> None:
        channels, self._step_ms = config.channels, int(config.step_ms)
        self._is_held = np.array([channel.hold for channel in channels.values()])
        self._is_counter = np.array([channel.kind == "counter" for channel in channels.values()])
        self._periods = ChannelSchema.from_config(config).periods
        self._channels = np.flatnonzero(self._is_held | self._is_counter | (self._periods > 0))
        if len(self._channels):
            fields = dict.fromkeys(
                _TransformState._fields, StateField((CHANNEL_AXIS,), fill=np.nan)
            )
            self._state = store.declare_group("channel_transforms", _TransformState, "", **fields)

    def transform_rows(self, rows: Rows, value_times: FloatArray) -> None:
        """Transform `rows.values` in place. `value_times` [row, channel] has each value's time."""
        if len(self._channels):
            _transform_values(
                self._state.arrays, self._channels, self._is_held, self._is_counter, self._periods,
                self._step_ms, rows.slot, rows.time, rows.values, value_times, rows.faulty,
            )  # fmt: skip


@kernel
def _transform_values(
    state: _TransformState, channels: IntArray,
    is_held: BoolArray, is_counter: BoolArray, periods: FloatArray, step_ms: int,
    slots: IntArray, times: IntArray, values: FloatArray, value_times: FloatArray,
    faulty: BoolArray,
) -> None:  # fmt: skip
    for row, slot in enumerate(slots):
        for channel in channels:
            value, time, period = values[row, channel], value_times[row, channel], periods[channel]
            last_value, last_time = state.last_value[slot, channel], state.last_time[slot, channel]
            if is_held[channel] and faulty[row, channel]:
                # This stops the forward fill. `last_value` stays, for the unwrapping of an angle.
                state.last_time[slot, channel] = np.nan
            elif is_held[channel] and math.isnan(value) and not math.isnan(last_time):
                value, time = last_value, float(times[row])
            if math.isnan(value):
                continue
            if period:
                reference = period / 2 if math.isnan(last_value) else last_value
                value += period * np.floor((reference - value) / period + 0.5 - 1e-12)
            values[row, channel] = (
                _update_rate(state, slot, channel, value, time, step_ms)
                if is_counter[channel]
                else value
            )
            state.last_value[slot, channel], state.last_time[slot, channel] = value, time


@inner_kernel
def _update_rate(
    state: _TransformState, slot: int, channel: int, value: float, time: float, step_ms: int
) -> float:
    """Return a counter's increase per second, or NaN if it decreased: a reset or a glitch."""
    last_value, last_time = state.last_value[slot, channel], state.last_time[slot, channel]
    peak_value, peak_time = state.peak_value[slot, channel], state.peak_time[slot, channel]
    if value < last_value:
        state.peak_value[slot, channel], state.peak_time[slot, channel] = last_value, last_time
        return np.nan
    if value != last_value:
        state.peak_value[slot, channel] = np.nan
    elif not math.isnan(peak_value) and time - peak_time < (_MAX_GLITCH_STEPS + 0.5) * step_ms:
        return np.nan
    if value >= peak_value:
        last_value, last_time = peak_value, peak_time
    return (value - last_value) / (time - last_time) * SECOND if time > last_time else np.nan
