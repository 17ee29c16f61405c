"""Daily and weekly profiles in local time, each weighted by how well it has predicted."""

import math
from typing import Annotated

import numpy as np

from stream.batches.base import BoolArray, Float32Array
from stream.config.base import DAY, WEEK
from stream.detection.numerics import clip
from stream.jit import Float32, Int32, Record, inner_kernel

#: A day has half-hour bins and a week has hour bins, or one bin per step if steps are longer.
_DAILY_BIN_COUNT, _WEEKLY_BIN_COUNT = 48, 168
#: Visits that a bin remembers.
_DAILY_MEMORY = 6.0
_WEEKLY_MEMORY = 4.0
#: Time constant of a profile's weight.
_WEIGHT_MEMORY_MS = 2 * WEEK
#: A profile applies in full from this slope on, or a few odd hours would bias all the others.
_FULL_WEIGHT_SLOPE = 0.8
#: A weight that changes by this much in one row makes the baseline discontinuous.
_WEIGHT_JUMP = 0.05
#: An edge is a change within two hours of this share of the daily range, and of this many standard
#: deviations.
_EDGE_SHARE = 0.5
_EDGE_SIGMAS = 4.0


class CyclePosition(Record):
    """A device's position in the day or the week."""

    bin_index: Int32
    #: The bin to interpolate towards, and its weight.
    neighbor_index: Int32
    neighbor_weight: Float32
    #: Rows of this visit to the bin, and those of them that were in a fault.
    row_count: Int32
    fault_row_count: Int32
    visit_count: Int32
    #: Learning rate for the visit that has just ended, or 0 if none has.
    learning_rate: Float32
    #: That visit and the one before it were anomalous, so it is a new routine.
    is_new_routine: bool
    previous_bin_index: Int32


class SeasonalClock(Record):
    day: CyclePosition
    week: CyclePosition
    #: By bin: its last visit was anomalous.
    daily_fault_flags: Annotated[BoolArray, (np.uint8, _DAILY_BIN_COUNT)]
    weekly_fault_flags: Annotated[BoolArray, (np.uint8, _WEEKLY_BIN_COUNT)]


class ProfileStatistics(Record):
    #: Sums over this visit of the values and of the winsorized values.
    total: float
    winsorized_total: float
    row_count: Int32
    #: Moments of the regression of the values on the profile, and the weight that its slope gives.
    covariance: Float32
    variance: Float32
    weight: Float32


class SeasonalProfiles(Record):
    daily: ProfileStatistics
    weekly: ProfileStatistics
    #: Near an edge, such as a plant's start, any value in this interval is expected.
    edge_low: Float32
    edge_high: Float32
    #: A profile's weight changed abruptly in this row.
    has_jumped: bool
    #: NaN until a bin has been visited.
    daily_bins: Annotated[Float32Array, (np.float32, _DAILY_BIN_COUNT)]
    weekly_bins: Annotated[Float32Array, (np.float32, _WEEKLY_BIN_COUNT)]
    #: Means of the visited bins.
    daily_mean: Float32
    weekly_mean: Float32


@inner_kernel
def _get_bin_counts(step_ms: int) -> tuple[int, int]:
    daily_count = min(max(DAY // step_ms, 1), _DAILY_BIN_COUNT)
    return daily_count, min(max(WEEK // step_ms, 1), _WEEKLY_BIN_COUNT)


@inner_kernel
def advance_clock(clock: SeasonalClock, step_ms: int, local_time: int, fault_ms: int) -> None:
    """Move to the row at `local_time`. `fault_ms` is the duration of the current fault."""
    days, weeks = _get_bin_counts(step_ms)
    _move_position(clock.day, clock.daily_fault_flags, days, DAY, step_ms, local_time, fault_ms)
    _move_position(clock.week, clock.weekly_fault_flags, weeks, WEEK, step_ms, local_time, fault_ms)
    clock.day.learning_rate *= max(days / clock.day.visit_count, 1 / _DAILY_MEMORY)
    clock.week.learning_rate *= max(weeks / clock.week.visit_count, 1 / _WEEKLY_MEMORY)


@inner_kernel
def _move_position(
    position: CyclePosition, fault_flags: BoolArray, bin_count: int, period_ms: int, step_ms: int,
    local_time: int, fault_ms: int,
) -> None:  # fmt: skip
    phase = local_time % period_ms * bin_count / period_ms
    position.learning_rate, position.visit_count = 0, max(position.visit_count, 1)
    if int(phase) != position.bin_index and position.row_count:
        index, was_fault = position.bin_index, 2 * position.fault_row_count > position.row_count
        position.is_new_routine = was_fault and fault_flags[index] > 0 and fault_ms < period_ms
        fault_flags[index], position.previous_bin_index = was_fault, index
        position.learning_rate, position.visit_count = 1, min(position.visit_count + 1, 2**30)
        position.row_count = position.fault_row_count = 0
    position.bin_index = int(phase)
    steps_per_bin = period_ms / bin_count / step_ms
    offset = phase - position.bin_index + 0.5 / steps_per_bin - 0.5 if steps_per_bin >= 2 else 0.0
    position.neighbor_index = (position.bin_index + (1 if offset > 0 else -1)) % bin_count
    position.neighbor_weight = 0 if fault_flags[position.neighbor_index] else abs(offset)


@inner_kernel
def has_completed_cycles(clock: SeasonalClock, step_ms: int, cycle_count: int) -> bool:
    """Return whether the device has just completed `cycle_count` days, or that many weeks."""
    days, weeks = _get_bin_counts(step_ms)
    if clock.day.learning_rate > 0 and clock.day.visit_count == cycle_count * days + 1:
        return True
    return clock.week.learning_rate > 0 and clock.week.visit_count == cycle_count * weeks + 1


@inner_kernel
def count_row(clock: SeasonalClock, is_fault: bool) -> None:
    for position in (clock.day, clock.week):
        position.row_count += 1
        position.fault_row_count += is_fault


@inner_kernel
def initialize_profiles(profiles: SeasonalProfiles) -> None:
    for index in range(_DAILY_BIN_COUNT):
        profiles.daily_bins[index] = np.nan
    for index in range(_WEEKLY_BIN_COUNT):
        profiles.weekly_bins[index] = np.nan


@inner_kernel
def end_visits(
    profiles: SeasonalProfiles, clock: SeasonalClock, step_ms: int, mean: float, variance: float
) -> None:
    """Update the bins that the clock has left. A bin thus never follows the rows that it scores."""
    if clock.day.learning_rate:
        _end_visit(profiles.daily, profiles.daily_bins, clock.day)
        profiles.daily_mean = _average_bins(profiles.daily_bins)
    if clock.week.learning_rate:
        _end_visit(profiles.weekly, profiles.weekly_bins, clock.week)
        profiles.weekly_mean = _average_bins(profiles.weekly_bins)
    if clock.day.learning_rate or clock.week.learning_rate:
        _find_edge(profiles, clock, step_ms, mean, variance)


@inner_kernel
def _average_bins(bins: Float32Array) -> float:
    total, count = 0.0, 0
    for value in bins:
        if not np.isnan(value):
            total, count = total + value, count + 1
    return total / max(count, 1)


@inner_kernel
def get_cycle_mean(profiles: SeasonalProfiles, mean: float) -> float:
    """Return the mean of `predict_value` over a whole week."""
    mean += profiles.daily.weight * (profiles.daily_mean - mean)
    return mean + profiles.weekly.weight * (profiles.weekly_mean - mean)


@inner_kernel
def _end_visit(profile: ProfileStatistics, bins: Float32Array, position: CyclePosition) -> None:
    if not profile.row_count:
        return
    index = position.previous_bin_index
    if np.isnan(bins[index]):
        bins[index] = profile.total / profile.row_count
    elif position.is_new_routine:
        bins[index] += 0.5 * (profile.total / profile.row_count - bins[index])
    else:
        rate = min(position.learning_rate, 0.5)
        bins[index] += rate * (profile.winsorized_total / profile.row_count - bins[index])
    profile.total = profile.winsorized_total = profile.row_count = 0


@inner_kernel
def _find_edge(
    profiles: SeasonalProfiles, clock: SeasonalClock, step_ms: int, mean: float, variance: float
) -> None:
    days, weeks = _get_bin_counts(step_ms)
    low, high, daily_low, daily_high = math.inf, -math.inf, mean, mean
    for hours in range(-1, 2):
        day_index = (clock.day.bin_index + hours * max(days // 24, 1)) % days
        week_index = (clock.week.bin_index + hours) % weeks
        if hours and clock.daily_fault_flags[day_index] and clock.weekly_fault_flags[week_index]:
            continue
        daily, weekly = profiles.daily_bins[day_index], profiles.weekly_bins[week_index]
        value = mean if np.isnan(daily) else mean + profiles.daily.weight * (daily - mean)
        value = value if np.isnan(weekly) else value + profiles.weekly.weight * (weekly - value)
        low, high = min(low, value), max(high, value)
    profiles.edge_low = profiles.edge_high = 0
    if high - low > _EDGE_SIGMAS * math.sqrt(variance):
        for daily in profiles.daily_bins:
            if not np.isnan(daily):
                daily_low, daily_high = min(daily_low, daily), max(daily_high, daily)
        if high - low > _EDGE_SHARE * (daily_high - daily_low):
            profiles.edge_low, profiles.edge_high = low, high


@inner_kernel
def predict_value(
    profiles: SeasonalProfiles, clock: SeasonalClock, step_ms: int, mean: float, value: float,
    learning_weight: float,
) -> float:  # fmt: skip
    """Return `mean`, moved towards each profile by its weight. The weights learn from `value`."""
    rate = learning_weight * min(step_ms / _WEIGHT_MEMORY_MS, 0.02)
    daily, weekly = profiles.daily, profiles.weekly
    daily_weight, weekly_weight = daily.weight, weekly.weight
    prediction = _apply_profile(daily, profiles.daily_bins, clock.day, mean, value, rate)
    prediction = _apply_profile(weekly, profiles.weekly_bins, clock.week, prediction, value, rate)
    weight_change = abs(daily.weight - daily_weight) + abs(weekly.weight - weekly_weight)
    profiles.has_jumped = weight_change > _WEIGHT_JUMP
    if profiles.edge_low < profiles.edge_high:
        low, high = min(profiles.edge_low, prediction), max(profiles.edge_high, prediction)
        return min(max(value, low), high)
    return prediction


@inner_kernel
def _apply_profile(
    profile: ProfileStatistics, bins: Float32Array, position: CyclePosition, prior: float,
    value: float, rate: float,
) -> float:  # fmt: skip
    own, neighbor = bins[position.bin_index], bins[position.neighbor_index]
    if np.isnan(own):
        profile.weight = 0
        return prior
    interpolated = own if np.isnan(neighbor) else own + position.neighbor_weight * (neighbor - own)
    offset = clip(interpolated - prior, 1e18)
    product = offset * clip(value - prior, 2 * abs(offset))
    profile.covariance += rate * (product - profile.covariance)
    profile.variance += rate * (offset * offset - profile.variance)
    slope = profile.covariance / profile.variance if profile.variance else 0.0
    profile.weight = min(max(slope / _FULL_WEIGHT_SLOPE, 0), 1)
    return prior + profile.weight * offset


@inner_kernel
def add_value(profiles: SeasonalProfiles, value: float, winsorized_value: float) -> None:
    for profile in (profiles.daily, profiles.weekly):
        profile.total += value
        profile.winsorized_total += winsorized_value
        profile.row_count += 1
