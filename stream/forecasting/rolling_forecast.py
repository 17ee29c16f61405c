"""Runs the pretrained CARD once in several rows, and corrects its forecast in between.

Each device stores the outputs of its last network pass. A later forecast replays the rows since
then through the gains that the network predicted. When a pass is due depends on the device's own
name and rows alone, so results are independent of batches and restarts.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stream.batches.base import Float32Array, FloatArray, IntArray
from stream.config import Config
from stream.jit import inner_kernel, kernel
from stream.models.forecasters.card.quantile_head import GAIN_COUNT, MAX_FORECAST_AGE, count_leads
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

#: The indices of the network's outputs: see `QuantileForecast`.
_MEDIAN, _LOWER, _UPPER, _INSIDE_GAIN, _OUTSIDE_GAIN, _RETENTION, _GROWTH = range(3 + GAIN_COUNT)
#: A pass is due early when a channel has moved by this many deviations of the last pass's window,
#: or when that deviation has changed by this factor.
_MAX_LEVEL_CHANGE, _MAX_DEVIATION_RATIO = 6, 3
#: For longer horizons, the stored outputs would dwarf the rest of a device's state.
_MAX_STORED_HORIZON = 1024


class _PassState(NamedTuple):
    #: [slot]: the origin of the last pass.
    time: IntArray
    #: [slot]: the offset of the device's passes in steps, or -1. It spreads out a fleet's passes.
    phase: IntArray
    #: [slot, channel]: the newest value and the window's standard deviation at that origin.
    level: FloatArray
    deviation: Float32Array
    #: [slot, channel, output, lead], relative to `level`.
    outputs: Float32Array


class ForecastOrigins(NamedTuple):
    """The rows at which a forecast is due, with one entry for each."""

    slot: IntArray
    time: IntArray
    #: [forecast, channel]
    level: FloatArray
    deviation: Float32Array
    #: [forecast, channel, row], relative to `level`, with NaN in gaps.
    windows: Float32Array


@kernel
def _schedule_passes(
    state: _PassState,
    origins: ForecastOrigins,
    step_ms: int,
    ages: IntArray,
    level_changes: Float32Array,
) -> None:
    """Set each forecast's steps and change of level since its pass. Age 0 means a new pass."""
    for index, slot in enumerate(origins.slot):
        age = (origins.time[index] - state.time[slot]) // step_ms
        max_age = (origins.time[index] // step_ms + state.phase[slot]) % (MAX_FORECAST_AGE + 1)
        is_valid = 0 < age <= min(max_age, origins.windows.shape[2])
        for channel in range(origins.level.shape[1]):
            change = origins.level[index, channel] - state.level[slot, channel]
            before, now = state.deviation[slot, channel], origins.deviation[index, channel]
            level_changes[index, channel] = change
            if abs(change) > _MAX_LEVEL_CHANGE * before or _MAX_DEVIATION_RATIO * now < before:
                is_valid = False
        ages[index] = age if is_valid else 0
        if not is_valid:
            state.time[slot] = origins.time[index]
            for channel in range(origins.level.shape[1]):
                state.level[slot, channel] = origins.level[index, channel]
                state.deviation[slot, channel] = origins.deviation[index, channel]


@inner_kernel
def _correct_leads(outputs: Float32Array, work: Float32Array, age: int, actual: float) -> None:
    """Apply `advance_forecast` in place: `work` [output, lead] is stored outputs of age `age`."""
    error, zero, one = np.float32(actual - work[_MEDIAN, age]), np.float32(0), np.float32(1)
    inside = min(max(error, -work[_LOWER, age]), work[_UPPER, age])
    reciprocal = one / (work[_LOWER, age] + work[_UPPER, age] + np.float32(1e-30))
    median, lower, upper = (
        work[_MEDIAN, age + 1 :],
        work[_LOWER, age + 1 :],
        work[_UPPER, age + 1 :],
    )
    for lead in range(len(median)):
        relevance = max(min((lower[lead] + upper[lead]) * reciprocal, one), zero)
        shift = outputs[_INSIDE_GAIN, lead] * inside + outputs[_OUTSIDE_GAIN, lead] * (
            error - inside
        )
        added = relevance * outputs[_GROWTH, lead] * abs(error)
        median[lead] += relevance * shift
        lower[lead] = lower[lead] * outputs[_RETENTION, lead] + added
        upper[lead] = upper[lead] * outputs[_RETENTION, lead] + added


@kernel
def _replay_rows(
    state: _PassState,
    origins: ForecastOrigins,
    ages: IntArray,
    level_changes: Float32Array,
    pass_outputs: Float32Array,
    work: Float32Array,
    forecasts: Float32Array,
) -> None:
    pass_index = 0
    for index, slot in enumerate(origins.slot):
        age = ages[index]
        for channel in range(origins.level.shape[1]):
            outputs, series = state.outputs[slot, channel], origins.windows[index, channel]
            change = level_changes[index, channel] if age else np.float32(0)
            for output in range(0 if age else len(outputs)):
                for lead in range(outputs.shape[1]):
                    outputs[output, lead] = pass_outputs[pass_index, channel, output, lead]
            for output in range(len(work)):
                for lead in range(outputs.shape[1]):
                    work[output, lead] = outputs[output, lead]
            for row in range(age):
                actual = series[len(series) - age + row] + change
                if not np.isnan(actual):
                    _correct_leads(outputs, work, row, actual)
            for output in range(len(work)):
                source, target = work[output, age:], forecasts[output, index, channel]
                offset = change if output == _MEDIAN else np.float32(0)
                for lead in range(len(target)):
                    target[lead] = source[lead] - offset
        pass_index += age == 0


class RollingForecast:
    """The stored network pass of each device."""

    def __init__(self, config: Config, store: StateStore) -> None:
        self._step_ms, self._horizon = config.step_ms, config.forecast.horizon
        self._store, self._lead_count = store, count_leads(self._horizon)
        # Known-future values can change with any message, so each forecast then needs a pass.
        has_known_future = any(channel.known_future for channel in config.channels.values())
        is_stored = (
            "network" in config.forecast.members
            and config.forecast.every <= MAX_FORECAST_AGE
            and self._horizon <= _MAX_STORED_HORIZON
            and not has_known_future
        )
        #: The usual number of rows from one network pass to the next.
        self.pass_interval = MAX_FORECAST_AGE + 1 if is_stored else config.forecast.every
        self._state = None
        if is_stored:
            self._state = store.declare_group(
                "network_pass",
                _PassState,
                f"step {self._step_ms}",
                time=StateField((), np.int64, -(2**62)),
                phase=StateField((), np.int64, -1),
                level=StateField((CHANNEL_AXIS,), fill=np.nan),
                deviation=StateField((CHANNEL_AXIS,), np.float32),
                outputs=StateField(
                    (CHANNEL_AXIS, _GROWTH + 1, self._lead_count), np.float32, np.nan
                ),
            )

    def predict(
        self, origins: ForecastOrigins, run_network: Callable[[IntArray], Float32Array]
    ) -> Float32Array:
        """Return the median, lower width and upper width as [output, forecast, channel, lead].

        `run_network` returns the network's outputs for the origins at the given indices.
        """
        count, channel_count = origins.level.shape
        if self._state is None:
            outputs = run_network(np.arange(count))[:, :, : _UPPER + 1, : self._horizon]
            return np.ascontiguousarray(np.moveaxis(outputs, 2, 0))
        state, ages = self._state.arrays, np.empty(count, np.int64)
        for slot in np.unique(origins.slot[state.phase[origins.slot] < 0]).tolist():
            state.phase[slot] = zlib.crc32(self._store.device_names[slot].encode())
        level_changes = np.empty((count, channel_count), np.float32)
        _schedule_passes(state, origins, self._step_ms, ages, level_changes)
        indices = np.flatnonzero(ages == 0)
        outputs = run_network(indices) if len(indices) else np.empty((0, 0, 0, 0), np.float32)
        work = np.empty((_UPPER + 1, self._lead_count), np.float32)
        forecasts = np.empty((_UPPER + 1, count, channel_count, self._horizon), np.float32)
        _replay_rows(state, origins, ages, level_changes, outputs, work, forecasts)
        return forecasts
