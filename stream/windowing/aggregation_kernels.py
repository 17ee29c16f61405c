"""Kernels that accumulate readings in the cells of one row, and aggregate the row."""

import math

import numpy as np

from stream.jit import inner_kernel
from stream.windowing.grid_state import (
    ASSIGNED,
    CIRCULAR_MEAN,
    DUPLICATE,
    FAULTY,
    FINGERPRINT_COUNT,
    LAST,
    MAX,
    MEAN,
    NEVER,
    NO_NUMBER,
    REPORTED,
    SENSOR_FAULT,
    SUM,
    GridSettings,
    OpenRows,
    RowBuffer,
    Timeline,
)
from stream.windowing.inlining import hot_kernel


@hot_kernel
def reset_row(rows: OpenRows, slot: int, row: int, step: int) -> None:
    """Empty `row`, and assign it to `step`."""
    rows.step[slot, row], rows.min_time[slot, row], rows.max_time[slot, row] = step, -NEVER, NEVER
    for channel in range(rows.accumulator.shape[2]):
        rows.reading_count[slot, row, channel] = rows.flags[slot, row, channel] = 0
        rows.accumulator[slot, row, channel] = rows.time_or_sine_sum[slot, row, channel] = 0


@inner_kernel
def copy_readings(rows: OpenRows, slot: int, source_row: int, target_row: int) -> None:
    """Overwrite all of `target_row` except its step number with `source_row`."""
    rows.min_time[slot, target_row] = rows.min_time[slot, source_row]
    rows.max_time[slot, target_row] = rows.max_time[slot, source_row]
    for channel in range(rows.accumulator.shape[2]):
        target, source = (slot, target_row, channel), (slot, source_row, channel)
        rows.accumulator[target], rows.flags[target] = rows.accumulator[source], rows.flags[source]
        rows.time_or_sine_sum[target] = rows.time_or_sine_sum[source]
        rows.reading_count[target] = rows.reading_count[source]
        for index in range(FINGERPRINT_COUNT):
            rows.fingerprints[target][index] = rows.fingerprints[source][index]


@inner_kernel
def compute_fingerprint(time: int, value: float) -> np.uint32:
    mixed = np.uint64(time) * np.uint64(0x9E3779B97F4A7C15) + np.float64(value).view(np.uint64)
    return np.uint32(
        (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)
    )


@hot_kernel
def is_duplicate(rows: OpenRows, slot: int, row: int, channel: int, fingerprint: np.uint32) -> bool:
    """Return whether one of the cell's last `FINGERPRINT_COUNT` readings has `fingerprint`."""
    found = False
    for index in range(min(int(rows.reading_count[slot, row, channel]), FINGERPRINT_COUNT)):
        found |= rows.fingerprints[slot, row, channel, index] == fingerprint
    return found


@hot_kernel
def accumulate_reading(
    settings: GridSettings, rows: OpenRows,
    slot: int, row: int, time: int, channel: int, value: float, is_fault: bool,
) -> int:  # fmt: skip
    """Add a reading to `row`, and return its outcome."""
    cell = (slot, row, channel)
    rows.min_time[slot, row] = min(rows.min_time[slot, row], time)
    rows.max_time[slot, row] = max(rows.max_time[slot, row], time)
    rows.flags[cell] |= REPORTED | (FAULTY if is_fault else 0)
    if is_fault or not math.isfinite(value):
        return SENSOR_FAULT if is_fault else NO_NUMBER
    fingerprint = compute_fingerprint(time, value)
    if is_duplicate(rows, slot, row, channel, fingerprint):
        return DUPLICATE
    count, method = rows.reading_count[cell], settings.aggregation[channel]
    rows.fingerprints[slot, row, channel, count % FINGERPRINT_COUNT] = fingerprint
    rows.reading_count[cell] += 1
    if method in (MEAN, SUM):
        rows.accumulator[cell] += value
    elif method == CIRCULAR_MEAN:
        rows.accumulator[cell] += math.cos(value / settings.period[channel] * math.tau)
        rows.time_or_sine_sum[cell] += math.sin(value / settings.period[channel] * math.tau)
    elif method == LAST:
        if count == 0 or time >= rows.time_or_sine_sum[cell]:
            rows.accumulator[cell], rows.time_or_sine_sum[cell] = value, time
    elif count == 0 or (value > rows.accumulator[cell]) == (method == MAX):
        rows.accumulator[cell] = value
    return ASSIGNED


@hot_kernel
def emit_row(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, slot: int, row: int
) -> bool:
    """Append the aggregates of `row` to `out`. Return False instead if it received only nulls."""
    index, reading_count, has_fault = out.size[0], 0, False
    for channel in range(len(settings.aggregation)):
        cell, method = (slot, row, channel), settings.aggregation[channel]
        count, value = int(rows.reading_count[cell]), rows.accumulator[cell]
        if method == MEAN:
            value /= count
        elif method == CIRCULAR_MEAN:
            value = (
                math.atan2(rows.time_or_sine_sum[cell], value) / math.tau * settings.period[channel]
            )
        out.values[index, channel] = value if count else np.nan
        out.value_times[index, channel] = rows.time_or_sine_sum[cell]
        out.faulty[index, channel] = count == 0 and rows.flags[cell] & FAULTY != 0
        reading_count += count
        has_fault |= out.faulty[index, channel]
    if reading_count == 0 and not has_fault:
        return False
    out.slot[index], out.step[index] = slot, rows.step[slot, row]
    out.time[index], out.reading_count[index] = rows.max_time[slot, row], reading_count
    out.is_rejected[index] = False
    out.clock_offset_ms[index] = timeline.clock_offset_steps[slot] * settings.step_ms
    out.size[0] += 1
    return True


@inner_kernel
def reject_row(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, slot: int, row: int
) -> None:
    """Drop `row`, whose timestamp is an outlier, and append it to `out` as rejected."""
    if rows.step[slot, row] != NEVER and emit_row(settings, timeline, rows, out, slot, row):
        out.is_rejected[out.size[0] - 1] = True
    rows.step[slot, row] = NEVER


@inner_kernel
def reject_open_rows(
    settings: GridSettings, timeline: Timeline, rows: OpenRows, out: RowBuffer, slot: int
) -> None:
    """Reject all open rows of `slot`, but not its pending row."""
    for row in range(settings.open_row_count):
        if rows.step[slot, row] > timeline.closed_step[slot]:
            reject_row(settings, timeline, rows, out, slot, row)
