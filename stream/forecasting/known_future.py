"""Holds the readings of known-future channels, which arrive ahead of their time.

They bypass the grid, where a timestamp in the future would advance the device's clock. A row takes
its values from here when it closes, and its forecast takes those of the steps ahead.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.readings import InputStatistics, Readings, Rejection, Rows
from stream.config import Config
from stream.config.base import HOUR
from stream.jit import kernel
from stream.state.store import StateField, StateStore

#: A device keeps this many values of each channel, in addition to the horizon.
EXTRA_CAPACITY = 1024
#: Values are interpolated across a gap of at most this duration, or this many steps.
_MAX_GAP_MS, _MAX_GAP_STEPS = 3 * HOUR, 3
_USED, _LATE, _OVERFLOW, _NO_SLOT = range(4)
#: The outcome's name in metrics and dead letters, and the detail of a dead letter.
_OUTCOMES = {
    _LATE: ("late", "the row of a known-future value is already closed"),
    _OVERFLOW: ("wild_time", "the device holds too many known-future values for one more"),
    _NO_SLOT: ("too_many_devices", "the worker is full (devices.max, devices.memory)"),
}

#: Takes readings' channels and values, and returns which of them are sensor faults.
FaultFilter = Callable[[IntArray, FloatArray], BoolArray]


class _BufferState(NamedTuple):
    #: [slot, known-future channel, entry]: the first `entry_count` entries, sorted by step number.
    steps: IntArray
    values: FloatArray
    entry_count: IntArray
    #: [slot]: the step number of the newest closed row.
    closed_step: IntArray


class _SortedSeries(NamedTuple):
    """The series of slot s and known-future channel k is `starts[s, k]` to `ends[s, k]`."""

    steps: IntArray
    values: FloatArray
    starts: IntArray
    ends: IntArray


@kernel
def _number_rounds(
    devices: IntArray, sources: IntArray, is_ahead: BoolArray, rounds: IntArray, scratch: IntArray
) -> None:
    """Start a device's next round at each message with future values that follows other readings.

    `is_ahead` is by message. On entry, `rounds` is 1 for the other readings. `scratch` holds, by
    device, its round, its last message with future values, and whether the round has others.
    """
    current_round, last_source, has_readings = scratch[0], scratch[1], scratch[2]
    for index, device in enumerate(devices):
        source = sources[index]
        if is_ahead[source] and last_source[device] != source:
            current_round[device] += has_readings[device]
            last_source[device], has_readings[device] = source, 0
        has_readings[device] |= rounds[index]
        rounds[index] = current_round[device]


@kernel
def _insert_values(
    state: _BufferState, is_held: BoolArray, slots: IntArray, columns: IntArray,
    new_steps: IntArray, new_values: FloatArray, outcomes: IntArray,
) -> None:  # fmt: skip
    for index, slot in enumerate(slots):
        column, step = columns[index], new_steps[index]
        if slot < 0 or (step <= state.closed_step[slot] and not is_held[column]):
            outcomes[index] = _NO_SLOT if slot < 0 else _LATE
            continue
        steps, values = state.steps[slot, column], state.values[slot, column]
        count, outcomes[index] = state.entry_count[slot, column], _USED
        if count == len(steps):
            # The newest past entry stays, since it is held or interpolated from.
            expired = max(np.searchsorted(steps, state.closed_step[slot], "right") - 1, 0)
            count -= expired
            for entry in range(count):
                steps[entry], values[entry] = steps[entry + expired], values[entry + expired]
        position = np.searchsorted(steps[:count], step)
        if position == count or steps[position] != step:
            if count == len(steps):
                # The furthest value is dropped, which may be the new one.
                outcomes[index] = _OVERFLOW
            count = min(count + 1, len(steps))
            for entry in range(count - 1, position, -1):
                steps[entry], values[entry] = steps[entry - 1], values[entry - 1]
        if position < count:
            steps[position], values[position] = step, new_values[index]
        state.entry_count[slot, column] = count


@kernel
def _read_values(
    series: _SortedSeries, is_held: BoolArray, periods: FloatArray, max_gap: int,
    slots: IntArray, first_steps: IntArray, output: FloatArray,
) -> None:  # fmt: skip
    """Fill `output` [row, known-future channel, step] from each row's first step on."""
    for row, slot in enumerate(slots):
        for column, period in enumerate(periods):
            start, end = series.starts[slot, column], series.ends[slot, column]
            steps, values = series.steps[start:end], series.values[start:end]
            after = np.searchsorted(steps, first_steps[row], "right")
            for offset in range(output.shape[2]):
                step, value = first_steps[row] + offset, np.nan
                after += after < len(steps) and steps[after] <= step
                if after and (is_held[column] or steps[after - 1] == step):
                    value = values[after - 1]
                elif 0 < after < len(steps) and steps[after] - steps[after - 1] <= max_gap:
                    change = values[after] - values[after - 1]
                    change = (change + period / 2) % period - period / 2 if period else change
                    share = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
                    value = values[after - 1] + share * change
                output[row, column, offset] = value


class KnownFutureBuffer:
    """Without known-future channels it has no state, and passes readings and rows through."""

    def __init__(self, config: Config, store: StateStore, find_faults: FaultFilter) -> None:
        self._find_faults = find_faults
        schema, self._store = ChannelSchema.from_config(config), store
        self._channels, self._periods = schema.known_future, schema.periods[schema.known_future]
        self._step_ms, self._horizon = config.step_ms, config.forecast.horizon
        self._is_held = np.array([each.hold for each in config.channels.values()])[self._channels]
        #: All values of a complete input, until live readings follow it.
        self._complete_input: _SortedSeries | None = None
        if len(self._channels):
            shape = len(self._channels), self._horizon + EXTRA_CAPACITY
            self._state = store.declare_group(
                "known_future",
                _BufferState,
                f"step {self._step_ms}, channels {[schema.names[each] for each in self._channels]}",
                steps=StateField(shape, np.int64),
                values=StateField(shape),
                entry_count=StateField(shape[:1], np.int64),
                closed_step=StateField((), np.int64, -(2**62)),
            )

    def divert_readings(
        self, readings: Readings, statistics: InputStatistics
    ) -> Iterator[Readings]:
        """Store the known-future readings, and yield the others in parts.

        Score each part before taking the next. A row then sees exactly the values that arrived
        before it closed, wherever the batch ends.
        """
        self._complete_input = None
        is_known = np.isin(readings.channel, self._channels) if len(self._channels) else None
        if is_known is None or not is_known.any():
            yield readings
            return
        readings = readings.merge_duplicate_devices()
        sources = np.unique(readings.source_index, return_inverse=True)[1]
        is_ahead, rounds = np.bincount(sources, is_known) > 0, (~is_known).astype(np.int64)
        scratch = np.array([[0], [-1], [0]]).repeat(len(readings.device_names), axis=1)
        _number_rounds(readings.device_index, sources, is_ahead, rounds, scratch)
        order = np.argsort(rounds, kind="stable")
        for indices in np.split(order, np.cumsum(np.bincount(rounds))[:-1]):
            known = self._drop_invalid(readings[indices[is_known[indices]]], statistics)
            self._store_readings(known, statistics)
            if len(others := indices[~is_known[indices]]):
                yield readings[others]

    def divert_complete_input(
        self, batches: Iterable[Readings], statistics: InputStatistics
    ) -> Iterator[Readings]:
        """Yield the other readings of `batches`. Every known-future value counts as on time."""
        if not len(self._channels):
            yield from batches
            return
        parts = []
        for readings in map(Readings.merge_duplicate_devices, batches):
            is_known = np.isin(readings.channel, self._channels)
            known = self._drop_invalid(readings[is_known], statistics)
            statistics.reading_counts["used"] += len(known)
            parts.append((*self._locate_readings(known), known.value))
            if not is_known.all():
                yield readings[~is_known]
        slots, columns, steps, values = (np.concatenate(each) for each in zip(*parts, strict=True))
        shape = len(self._store.device_names), len(self._channels)
        keys = slots * shape[1] + columns
        order = np.lexsort((steps, keys))
        # Of several values for one step, the last applies.
        order = order[
            (np.diff(keys[order], append=-1) != 0) | (np.diff(steps[order], append=0) != 0)
        ]
        bounds = np.searchsorted(keys[order], np.arange(shape[0] * shape[1] + 1))
        self._complete_input = _SortedSeries(
            steps[order], values[order], bounds[:-1].reshape(shape), bounds[1:].reshape(shape)
        )

    def keep_unused_values(self, rows: Rows) -> None:
        """Store the complete input's values after its `rows`, for live readings that follow."""
        if not (series := self._complete_input):
            return
        state = self._state.arrays
        last_steps = np.full(len(series.starts), -(2**62))
        np.maximum.at(last_steps, rows.slot, self._to_steps(rows.time))
        for slot, column in zip(*np.nonzero(series.ends > series.starts), strict=True):
            start, end = series.starts[slot, column], series.ends[slot, column]
            start += max(np.searchsorted(series.steps[start:end], last_steps[slot], "right") - 1, 0)
            count = state.entry_count[slot, column] = min(end - start, state.steps.shape[2])
            state.steps[slot, column, :count] = series.steps[start : start + count]
            state.values[slot, column, :count] = series.values[start : start + count]

    def fill_rows(self, rows: Rows) -> Rows:
        """Return `rows` with the known-future channels' values at their times."""
        if not len(self._channels):
            return rows
        values = rows.values.copy()
        values[:, self._channels] = self._read_steps(rows.slot, rows.time, 1)[..., 0]
        return replace(rows, values=values)

    def read_horizon(self, rows: Rows, is_due: BoolArray) -> FloatArray:
        """Close `rows`, and return [forecast, known-future channel, lead] for the due ones."""
        if not len(self._channels):
            return np.empty((np.count_nonzero(is_due), 0, self._horizon))
        np.maximum.at(self._state.arrays.closed_step, rows.slot, self._to_steps(rows.time))
        return self._read_steps(rows.slot[is_due], rows.time[is_due] + self._step_ms, self._horizon)

    def _to_steps(self, times: IntArray) -> IntArray:
        return (times + self._step_ms // 2) // self._step_ms

    def _read_steps(self, slots: IntArray, times: IntArray, step_count: int) -> FloatArray:
        state = self._state.arrays
        starts = np.arange(state.entry_count.size).reshape(-1, len(self._channels))
        starts *= state.steps.shape[2]
        series = self._complete_input or _SortedSeries(
            state.steps.ravel(), state.values.ravel(), starts, starts + state.entry_count
        )
        output = np.empty((len(slots), len(self._channels), step_count))
        max_gap, steps = max(_MAX_GAP_MS // self._step_ms, _MAX_GAP_STEPS), self._to_steps(times)
        _read_values(series, self._is_held, self._periods, max_gap, slots, steps, output)
        return output

    def _locate_readings(self, readings: Readings) -> tuple[IntArray, IntArray, IntArray]:
        """Return each reading's slot, index among the known-future channels, and step number."""
        devices, inverse = np.unique(readings.device_index, return_inverse=True)
        slots = self._store.admit_devices(
            [readings.device_names[each] for each in devices.tolist()]
        )
        self._store.mark_modified(slots[slots >= 0])
        columns = np.searchsorted(self._channels, readings.channel)
        return slots[inverse], columns, self._to_steps(readings.time)

    def _store_readings(self, readings: Readings, statistics: InputStatistics) -> None:
        slots, columns, steps = self._locate_readings(readings)
        outcomes, state = np.empty_like(slots), self._state.arrays
        _insert_values(state, self._is_held, slots, columns, steps, readings.value, outcomes)
        statistics.reading_counts.update(used=int(np.count_nonzero(outcomes == _USED)))
        rejected_sources = {rejection.source_index for rejection in statistics.rejections}
        for index in np.flatnonzero(outcomes != _USED).tolist():
            (reason, detail), source = _OUTCOMES[outcomes[index]], int(readings.source_index[index])
            statistics.reading_counts[reason] += 1
            if source not in rejected_sources:
                rejected_sources.add(source)
                device = readings.device_names[readings.device_index[index]]
                statistics.rejections.append(Rejection(source, reason, detail, device))

    def _drop_invalid(self, readings: Readings, statistics: InputStatistics) -> Readings:
        is_fault = self._find_faults(readings.channel, readings.value)
        is_null = ~np.isfinite(readings.value)
        counts = Counter(sensor_fault=int(is_fault.sum()), not_a_number=int(is_null.sum()))
        statistics.reading_counts += counts
        return readings[~(is_fault | is_null)]
