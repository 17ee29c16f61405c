"""The grid's settings, state and buffers, in the form that its kernels take.

A step number is a time divided by the step length. Each device has one open row for each step
within the grace, and one pending row for a timestamp jump that awaits confirmation.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.channel_schema import ChannelSchema
from stream.config import Config
from stream.config.base import MINUTE, format_duration
from stream.config.grid import DEFAULT_GRACE_STEPS, MAX_GRACE_STEPS
from stream.errors import UserError
from stream.state.store import CHANNEL_AXIS, StateField, StateGroup, StateStore

#: Earlier than every time and step number, and far enough from overflow for arithmetic.
NEVER = -(2**61)
#: The number of a cell's readings whose hashes are kept to detect duplicates.
FINGERPRINT_COUNT = 4

#: Aggregation methods.
MEAN, MIN, MAX, SUM, LAST, CIRCULAR_MEAN = range(6)
_AGGREGATION_NAMES = ("mean", "min", "max", "sum", "last", "circular_mean")
#: Bits of `OpenRows.flags`: the channel was sent, even if without a number; it was a sensor fault.
REPORTED, FAULTY = 1, 2
#: Bits of `Timeline.activity_flags`: a usable reading arrived; a reading arrived for a row that
#: was closed before the end of its grace; any reading but a duplicate arrived; a row was opened.
RECEIVED, CLOSED_EARLY, ALIVE, ADVANCED = 1, 2, 4, 8
#: The outcomes of a reading. `ASSIGNED` and `PENDING` readings are counted when their row closes.
#: `HELD` is a late value of a held channel, which applies from the next row on.
ASSIGNED, PENDING, HELD, SENSOR_FAULT, DUPLICATE, NO_NUMBER, LATE, TIME_OUTLIER, NO_SLOT = range(9)


class GridSettings(NamedTuple):
    """The parts of the config that the kernels read."""

    step_ms: int
    grace_steps: int
    #: Step number `n` uses row `n % open_row_count` of `OpenRows`.
    open_row_count: int
    #: The index of the pending row, which follows the open rows.
    pending_row: int
    close_when_complete: bool
    #: A timestamp within this distance of the wall clock is correct.
    clock_tolerance_ms: int
    #: [channel]
    aggregation: IntArray
    is_held: BoolArray
    period: FloatArray

    @classmethod
    def from_config(cls, config: Config) -> Self:
        step_ms, grace_ms, channels = config.step_ms, config.grid.grace, config.channels.values()
        grace_steps = DEFAULT_GRACE_STEPS if grace_ms is None else int(-(-grace_ms // step_ms))
        if grace_steps > MAX_GRACE_STEPS:
            raise UserError(
                f"grid.grace is {grace_steps} steps, but the maximum is {MAX_GRACE_STEPS}. "
                f"Set it to {format_duration(MAX_GRACE_STEPS * step_ms)} or less."
            )
        return cls(
            step_ms=int(step_ms),
            grace_steps=grace_steps,
            open_row_count=grace_steps + 1,
            pending_row=grace_steps + 1,
            close_when_complete=config.grid.close_when_complete,
            clock_tolerance_ms=int(max((grace_steps + 1) * step_ms, MINUTE)),
            aggregation=np.array(
                [_AGGREGATION_NAMES.index(channel.aggregation) for channel in channels], np.int64
            ),
            is_held=np.array([channel.hold for channel in channels], bool),
            period=ChannelSchema.from_config(config).periods,
        )


class Timeline(NamedTuple):
    """Each device's position in its event time, and its activity in wall-clock time."""

    #: The newest step that is not pending, and the newest that is closed.
    newest_step: IntArray
    closed_step: IntArray
    opened_row_count: IntArray
    closed_row_count: IntArray
    #: A row's time minus its step's time.
    row_time_offset: IntArray
    #: A step's center minus its time: before `realignment_step`, and from it on.
    previous_center_offset: IntArray
    center_offset: IntArray
    realignment_step: IntArray
    #: The step whose closing triggered the last realignment.
    realignment_decision_step: IntArray
    #: The exponentially weighted circular mean of the timestamps' phase within their step.
    phase_mean_cos: FloatArray
    phase_mean_sin: FloatArray
    #: [slot, channel]: the number of rows since the channel was last sent.
    missed_row_count: NDArray[np.uint8]
    #: `RECEIVED`, `CLOSED_EARLY`, `ALIVE` and `ADVANCED`, since the last clock tick.
    activity_flags: NDArray[np.uint8]
    #: The time of the first clock tick after the last usable reading.
    last_activity_time: IntArray
    #: The idle time after which a clock tick may close the device's rows.
    close_timeout_ms: IntArray
    #: The times of the first clock ticks after the last `ALIVE` and the last `ADVANCED`.
    last_alive_time: IntArray
    last_advance_time: IntArray
    #: The number of clock ticks since then that followed a reading.
    stalled_tick_count: IntArray
    #: The timestamp of the last reading, as sent.
    last_timestamp: IntArray
    #: How far the newest step was ahead of the wall clock at the last tick outside a jump.
    clock_lead_steps: IntArray
    #: Added to every timestamp while the device's clock is wrong.
    clock_offset_steps: IntArray
    #: The newest step before the last forward jump, or `NEVER` once a row after it has closed.
    #: Until then the jump is unconfirmed, and can be undone.
    jump_origin_step: IntArray
    #: The first step after that jump, and the steps that it skipped (0 if it was a real gap).
    jump_target_step: IntArray
    jump_skipped_steps: IntArray
    #: The late run: the adjacent, increasing late steps since a row was last opened.
    late_run_first_step: IntArray
    late_run_last_step: IntArray
    late_run_length: IntArray
    #: The time of an earlier clock tick, and the run's last step at that time.
    late_run_tick_time: IntArray
    late_run_tick_step: IntArray


class OpenRows(NamedTuple):
    """The accumulators of each device's open rows and pending row."""

    #: [slot, row]: the step number, and the range of the readings' timestamps.
    step: IntArray
    min_time: IntArray
    max_time: IntArray
    #: [slot, row, channel]: the sum, extreme or last value, or a circular mean's sum of cosines.
    accumulator: FloatArray
    #: The last value's time for `LAST`, or the sum of sines for `CIRCULAR_MEAN`. No channel needs
    #: both, and a second array would make the group a fifth larger.
    time_or_sine_sum: FloatArray
    reading_count: NDArray[np.int32]
    flags: NDArray[np.uint8]
    #: [slot, row, channel, FINGERPRINT_COUNT]
    fingerprints: NDArray[np.uint32]
    #: [slot, channel]: a held channel's value that arrived late, and the time of its last change.
    late_held_value: FloatArray
    held_change_time: FloatArray


class ReadingBuffer(NamedTuple):
    """The columns of a batch of readings. `assign_readings` fills in `step` and `outcome`."""

    slot: IntArray
    time: IntArray
    fold: IntArray
    source_index: IntArray
    channel: IntArray
    value: FloatArray
    is_fault: BoolArray
    step: IntArray
    outcome: NDArray[np.uint8]


class RowBuffer(NamedTuple):
    """The output of one kernel call: the rows that it closed or rejected."""

    #: One element: the number of rows that are filled.
    size: IntArray
    slot: IntArray
    step: IntArray
    time: IntArray
    is_rejected: BoolArray
    #: The index of the first reading of the run that closed or rejected the row.
    reading_index: IntArray
    #: The device's clock offset at that time.
    clock_offset_ms: IntArray
    reading_count: IntArray
    #: [row, channel]
    values: FloatArray
    #: [row, channel]: the time of each value, for channels with the aggregation `LAST`.
    value_times: FloatArray
    faulty: BoolArray

    @classmethod
    def with_capacity(cls, row_count: int, channel_count: int) -> Self:
        shape = row_count, channel_count
        slot, step, time, reading_index, offset, reading_count = np.empty((6, row_count), np.int64)
        return cls(
            np.zeros(1, np.int64), slot, step, time, np.empty(row_count, bool),
            reading_index, offset, reading_count,
            values=np.empty(shape), value_times=np.empty(shape), faulty=np.empty(shape, bool),
        )  # fmt: skip


def declare_timeline(store: StateStore, settings: GridSettings) -> StateGroup[Timeline]:
    never, zero = StateField((), np.int64, NEVER), StateField((), np.int64)
    return store.declare_group(
        "timeline",
        Timeline,
        f"step {settings.step_ms}",
        newest_step=never,
        closed_step=never,
        opened_row_count=zero,
        closed_row_count=zero,
        row_time_offset=zero,
        previous_center_offset=zero,
        center_offset=zero,
        realignment_step=never,
        realignment_decision_step=never,
        phase_mean_cos=StateField(),
        phase_mean_sin=StateField(),
        missed_row_count=StateField((CHANNEL_AXIS,), np.uint8),
        activity_flags=StateField((), np.uint8),
        last_activity_time=never,
        close_timeout_ms=zero,
        last_alive_time=never,
        last_advance_time=never,
        stalled_tick_count=zero,
        last_timestamp=never,
        clock_lead_steps=never,
        clock_offset_steps=zero,
        jump_origin_step=never,
        jump_target_step=never,
        jump_skipped_steps=zero,
        late_run_first_step=never,
        late_run_last_step=never,
        late_run_length=zero,
        late_run_tick_time=never,
        late_run_tick_step=zero,
    )


def declare_open_rows(store: StateStore, settings: GridSettings) -> StateGroup[OpenRows]:
    row_count = settings.open_row_count + 1
    per_row, cell_shape = StateField((row_count,), np.int64, NEVER), (row_count, CHANNEL_AXIS)
    return store.declare_group(
        "open_rows",
        OpenRows,
        f"step {settings.step_ms}",
        step=per_row,
        min_time=per_row,
        max_time=per_row,
        accumulator=StateField(cell_shape),
        time_or_sine_sum=StateField(cell_shape),
        reading_count=StateField(cell_shape, np.int32),
        flags=StateField(cell_shape, np.uint8),
        fingerprints=StateField((*cell_shape, FINGERPRINT_COUNT), np.uint32),
        late_held_value=StateField((CHANNEL_AXIS,), fill=np.nan),
        held_change_time=StateField((CHANNEL_AXIS,), fill=NEVER),
    )
