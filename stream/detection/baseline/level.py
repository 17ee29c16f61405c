"""A channel's origin, long-lived units, mean level and lasting shift."""

import math
from typing import Annotated

import numpy as np

from stream.batches.base import FloatArray
from stream.detection.context import Cell
from stream.detection.numerics import MEMORY_ROWS, clip, wrap_angle
from stream.jit import Int32, Record, inner_kernel

#: The origin and the first scale are order statistics of this many readings, so that two extreme
#: ones among them have no effect.
INITIAL_ROW_COUNT = 15
_TRIMMED_COUNT = 2
#: Time constant, in rows, with which the baseline follows slow normal change.
_DRIFT_ROWS = 4000.0
_UNIT_CLIP_SIGMAS = 10.0
#: Rows at the previous level after which a lasting shift has ended.
_RETURN_ROW_COUNT = 5


class Level(Record):
    #: All other state is relative to this value, so that no precision is lost.
    origin: float
    #: Mean and variance of the value: the device's long-lived units.
    center: float
    variance: float
    #: Mean of the value less the inputs' effect, and a faster correction to the whole baseline.
    mean: float
    drift: float
    #: The active lasting shift, and the one before it.
    shift: float
    previous_shift: float
    #: Mean deviation from the baseline during the current fault.
    fault_deviation: float
    return_row_count: Int32
    #: Rows that were learned from at full weight.
    row_count: Int32
    #: The first readings, in ascending order.
    initial_readings: Annotated[FloatArray, (np.float64, INITIAL_ROW_COUNT)]


@inner_kernel
def add_initial_reading(level: Level, reading: float) -> None:
    """Collect one of the first readings. The last of them sets the origin and the units."""
    readings, index = level.initial_readings, level.row_count
    while index and readings[index - 1] > reading:
        readings[index] = readings[index - 1]
        index -= 1
    readings[index] = reading
    level.row_count += 1
    level.origin = readings[level.row_count // 2]
    if level.row_count == INITIAL_ROW_COUNT:
        trimmed_range = readings[INITIAL_ROW_COUNT - 1 - _TRIMMED_COUNT] - readings[_TRIMMED_COUNT]
        level.variance = (trimmed_range / 2) ** 2


@inner_kernel
def update_units(level: Level, cell: Cell) -> None:
    rate = max(1 / level.row_count, 1 / MEMORY_ROWS)
    difference = clip(cell.value - level.center, _UNIT_CLIP_SIGMAS * cell.scale)
    level.center += rate * difference
    level.variance += rate * (difference * difference - level.variance)


@inner_kernel
def update_mean(level: Level, value: float, deviation: float, weight: float) -> None:
    """Learn from a winsorized `value` and its `deviation` from the baseline."""
    level.mean += weight * max(1 / level.row_count, 1 / (4 * _DRIFT_ROWS)) * (value - level.mean)
    level.drift += weight * deviation / _DRIFT_ROWS


@inner_kernel
def adopt_shift(level: Level, min_shift: float) -> float:
    """Add the fault's deviation to the shift if it exceeds `min_shift`. Return the change."""
    change = level.fault_deviation
    if abs(change) < min_shift:
        return 0.0
    level.previous_shift = level.shift
    level.shift += change
    level.fault_deviation = level.return_row_count = 0
    return change


@inner_kernel
def revert_shift(level: Level, deviation: float, min_shift: float, period: float) -> float:
    """End the lasting shift once the channel is at an earlier level. Return the change."""
    unshifted = deviation + level.shift
    from_previous = abs(wrap_angle(unshifted - level.previous_shift, period))
    from_original = abs(wrap_angle(unshifted, period))
    target = level.previous_shift if from_previous < from_original else 0.0
    is_back = min(from_previous, from_original) < abs(deviation) / 2 and abs(deviation) > min_shift
    level.return_row_count = level.return_row_count + 1 if is_back else 0
    if level.return_row_count < _RETURN_ROW_COUNT:
        return 0.0
    change, level.shift = target - level.shift, target
    level.previous_shift = level.fault_deviation = level.return_row_count = 0
    return change


@inner_kernel
def accept_shift(level: Level) -> None:
    level.origin += level.shift
    level.shift = level.previous_shift = level.return_row_count = 0


@inner_kernel
def get_scale(level: Level, variance_floor: float) -> float:
    return math.sqrt(level.variance + variance_floor)
