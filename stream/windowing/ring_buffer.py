"""The newest rows of every device, and the windows that forecasters read from them."""

from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, Float32Array, FloatArray, IntArray
from stream.batches.readings import Rows
from stream.batches.windows import MAX_WINDOW_MAGNITUDE, Windows
from stream.config import Config
from stream.jit import inner_kernel, kernel
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

#: A channel's anchor moves when its distance from a value exceeds this multiple of the value's
#: change since the previous row.
_MAX_ANCHOR_DISTANCE_RATIO = 2.0**17


class _RingState(NamedTuple):
    #: [slot, position, channel], relative to `anchor`, so that float32 resolves a gauge near 1e9
    #: as well as one near 1.
    values: Float32Array
    write_count: IntArray
    #: [slot, channel]
    anchor: FloatArray
    #: [slot, channel]: the newest value, and its time.
    level: FloatArray
    level_time: IntArray
    last_row_time: IntArray
    #: The number of steps from the first row to the last, and the number of rows among them.
    elapsed_steps: IntArray
    row_count: IntArray


class RingBuffer:
    """Holds the last `length` steps of each device, with NaN for steps that have no row."""

    def __init__(self, config: Config, store: StateStore, length: int) -> None:
        self.length = length
        self._step_ms, self._forecast_interval = config.step_ms, config.forecast.every
        self._state = store.declare_group(
            "ring_buffer",
            _RingState,
            f"step {self._step_ms}",
            values=StateField(
                (length, CHANNEL_AXIS), np.float32, np.nan, write_count_field="write_count"
            ),
            write_count=StateField((), np.int64),
            anchor=StateField((CHANNEL_AXIS,)),
            level=StateField((CHANNEL_AXIS,), fill=np.nan),
            level_time=StateField((CHANNEL_AXIS,), np.int64),
            last_row_time=StateField((), np.int64),
            elapsed_steps=StateField((), np.int64),
            row_count=StateField((), np.int64),
        )

    def append_and_get_windows(self, rows: Rows) -> Windows:
        """Append `rows`, and return the windows that end at each of them."""
        state, (row_count, channel_count) = self._state.arrays, rows.values.shape
        forecast_due = np.empty(row_count, bool)
        _mark_forecast_rows(state.row_count, rows.slot, self._forecast_interval, forecast_due)
        forecast_count = int(forecast_due.sum())
        windows = Windows(
            level=np.empty((row_count, channel_count)),
            forecast_due=forecast_due,
            long=np.empty((forecast_count, channel_count, self.length), np.float32),
            elapsed_steps=np.empty(forecast_count, np.int64),
        )
        _write_rows_and_windows(state, rows.slot, rows.time, rows.values, self._step_ms, windows)
        return windows

    def append_rows(self, rows: Rows) -> None:
        _write_rows(self._state.arrays, rows.slot, rows.time, rows.values, self._step_ms)

    def get_recent_rows(self, slot: int) -> tuple[IntArray, FloatArray]:
        """Return the buffered times and values [row, channel] of `slot`; empty if it is -1."""
        state = self._state.arrays
        if slot < 0:
            return np.empty(0, np.int64), np.empty((0, state.level.shape[1]))
        offsets = np.arange(-min(state.elapsed_steps[slot], self.length), 0)
        values = state.values[slot, (state.write_count[slot] + offsets) % self.length]
        return state.last_row_time[slot] + (offsets + 1) * self._step_ms, values + state.anchor[
            slot
        ]


@inner_kernel
def _clip_offset(offset: float) -> float:
    return min(max(offset, -MAX_WINDOW_MAGNITUDE), MAX_WINDOW_MAGNITUDE)


@inner_kernel
def _write_row(state: _RingState, slot: int, time: int, row: FloatArray, step_ms: int) -> None:
    """Append `row` to the buffer of `slot`, after a NaN entry for each skipped step."""
    ring, anchor, level = state.values[slot], state.anchor[slot], state.level[slot]
    step_count = (
        max((time - state.last_row_time[slot]) // step_ms, 1) if state.row_count[slot] else 1
    )
    position = 0
    for _ in range(min(step_count, len(ring))):
        position = state.write_count[slot] % len(ring)
        state.write_count[slot] += 1
        for channel in range(len(row)):
            ring[position, channel] = np.nan
    anchor_moved = False
    for channel in range(len(row)):
        value = row[channel]
        if np.isnan(value):
            continue
        offset = _clip_offset(value - anchor[channel])
        if np.isnan(level[channel]):
            anchor[channel], offset = value, 0.0
        elif 0 < _MAX_ANCHOR_DISTANCE_RATIO * abs(value - level[channel]) < abs(offset):
            for index in range(len(ring)):
                ring[index, channel] -= offset
            anchor[channel], offset, anchor_moved = value, 0.0, True
        ring[position, channel] = offset
        level[channel], state.level_time[slot, channel] = value, time
    if anchor_moved:
        # Counting one full cycle marks every entry as changed for the changelog.
        state.write_count[slot] += len(ring)
    state.last_row_time[slot] = time
    state.elapsed_steps[slot] += step_count
    state.row_count[slot] += 1


@inner_kernel
def _read_window(state: _RingState, slot: int, window: Float32Array) -> None:
    """Fill `window` [channel, row] with the newest rows, relative to each channel's level."""
    ring = state.values[slot]
    end = state.write_count[slot] % len(ring)
    wrapped_count = max(window.shape[1] - end, 0)
    older, newer = (
        ring[len(ring) - wrapped_count :],
        ring[end + wrapped_count - window.shape[1] : end],
    )
    for channel in range(len(window)):
        level = np.float32(_clip_offset(state.level[slot, channel] - state.anchor[slot, channel]))
        head, tail = window[channel, :wrapped_count], window[channel, wrapped_count:]
        for row in range(len(older)):
            head[row] = older[row, channel] - level
        for row in range(len(newer)):
            tail[row] = newer[row, channel] - level


@kernel
def _write_rows(
    state: _RingState, slots: IntArray, times: IntArray, values: FloatArray, step_ms: int
) -> None:
    for index, slot in enumerate(slots):
        _write_row(state, slot, times[index], values[index], step_ms)


@kernel
def _mark_forecast_rows(
    row_counts: IntArray, slots: IntArray, interval: int, forecast_due: BoolArray
) -> None:
    """Set `forecast_due` at every `interval`-th row of a device. `row_counts` ends unchanged."""
    for index, slot in enumerate(slots):
        forecast_due[index] = row_counts[slot] % interval == 0
        row_counts[slot] += 1
    for slot in slots:
        row_counts[slot] -= 1


@kernel
def _write_rows_and_windows(
    state: _RingState, slots: IntArray, times: IntArray, values: FloatArray, step_ms: int,
    out: Windows,
) -> None:  # fmt: skip
    forecast_index, buffer_duration_ms = 0, state.values.shape[1] * step_ms
    for index, slot in enumerate(slots):
        _write_row(state, slot, times[index], values[index], step_ms)
        for channel in range(values.shape[1]):
            is_recent = times[index] - state.level_time[slot, channel] < buffer_duration_ms
            out.level[index, channel] = state.level[slot, channel] if is_recent else np.nan
        if out.forecast_due[index]:
            _read_window(state, slot, out.long[forecast_index])
            out.elapsed_steps[forecast_index] = state.elapsed_steps[slot]
            forecast_index += 1
