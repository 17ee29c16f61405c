"""One channel's state, and its steps through a row: measure, weigh and learn."""

import math
from typing import Annotated

import numpy as np

from stream.batches.base import FloatArray, IntArray
from stream.detection import standardization
from stream.detection.baseline import (
    level,
    noise_floor,
    recurring_peaks,
    seasonal_profile,
)
from stream.detection.baseline.level import INITIAL_ROW_COUNT, Level
from stream.detection.baseline.noise_floor import NoiseFloor
from stream.detection.baseline.recurring_peaks import RecurringPeaks
from stream.detection.baseline.seasonal_profile import SeasonalClock, SeasonalProfiles
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import MAX_VALUE, clip, wrap_angle
from stream.detection.parameters import ChannelParameters, is_reportable
from stream.detection.standardization import Signal
from stream.detection.terms import jump, registry
from stream.detection.terms.registry import (
    JUMP,
    LEVEL,
    LIMIT_TERM_COUNT,
    NEAREST_STATES,
    NOISE_SHARES,
    REPORT_ROW_COUNTS,
    RESIDUAL_TERM_COUNT,
    TermStates,
)
from stream.jit import Float32, Int32, Record, RecordArray, inner_kernel

#: Rows that a channel needs before it is scored.
WARM_UP_ROW_COUNT = 100
#: The baseline learns from a long fault at this share of the rate of the scales.
_FAULT_RATE_SHARE = 0.1
#: The baseline learns from deviations clipped to this many standard deviations.
_BASELINE_CLIP_SIGMAS = 6.0
_FAULT_CLIP_SIGMAS = 2.4
_PROFILE_CLIP_SIGMAS = 2.0
#: Even a first visit to a profile's bin is clipped to this many long-lived standard deviations.
_OUTLIER_SIGMAS = 30.0
#: A deviation beyond this many standard deviations that is not reportable is not informative.
_IGNORED_SIGMAS = 4.0
#: The second cycle replaces the variance of the first if it has this many rows and is smaller by
#: this factor.
_SECOND_CYCLE_ROW_COUNT = 20
_SECOND_CYCLE_GAIN = 4.0


class Channel(Record):
    last_time: int
    #: Mean square of the error of the expected value.
    error_variance: float
    #: Sum of the squared deviations of the second day or week, and their number plus 1.
    second_cycle_sum: float
    second_cycle_row_count: Int32
    #: Mean square of the inputs' effect, which outlasts a change of inputs.
    input_variance: Float32
    #: By limit term: the rows for which its ratio has been 1 or more.
    overrun_row_counts: Annotated[IntArray, (np.int32, LIMIT_TERM_COUNT)]
    level: Level
    noise_floor: NoiseFloor
    profiles: SeasonalProfiles
    recurring_peaks: RecurringPeaks
    terms: TermStates


@inner_kernel
def advance_profiles(channel: Channel, signal: Signal, clock: SeasonalClock, step_ms: int) -> None:
    """Apply the clock's move. `signal` is that of the level term."""
    seasonal_profile.end_visits(
        channel.profiles, clock, step_ms, channel.level.mean, signal.variance
    )
    if seasonal_profile.has_completed_cycles(clock, step_ms, 1):
        channel.second_cycle_sum, channel.second_cycle_row_count = 0, 1
    elif seasonal_profile.has_completed_cycles(clock, step_ms, 2):
        # The first cycle had no profile, so its deviations may overstate the variance.
        row_count, channel.second_cycle_row_count = channel.second_cycle_row_count, 0
        variance = channel.second_cycle_sum / max(row_count - 1, 1)
        if row_count > _SECOND_CYCLE_ROW_COUNT and _SECOND_CYCLE_GAIN * variance < signal.variance:
            signal.variance, signal.row_count = variance, standardization.READY_ROW_COUNT
            channel.error_variance = min(channel.error_variance, variance)


@inner_kernel
def load_reading(
    channel: Channel, signals: RecordArray, cell: Cell, parameters: ChannelParameters,
    row: RowContext, reading: float,
) -> None:  # fmt: skip
    """Start `cell` from `reading`. The first readings only set the channel's origin."""
    cell.is_present = cell.is_informative = cell.is_suspended = False
    cell.regression_error = cell.reconstruction_error = cell.neighbor_error = np.nan
    cell.evidence = cell.limit_ratio = cell.baseline_correction = 0
    if np.isnan(reading):
        return
    cell.reading = clip(reading, MAX_VALUE)
    cell.step_count, channel.last_time = (row.time - channel.last_time) / row.step_ms, row.time
    cell.is_first_change = noise_floor.add_reading(
        channel.noise_floor, cell.reading, channel.level.variance
    )
    if channel.level.row_count < INITIAL_ROW_COUNT:
        seasonal_profile.initialize_profiles(channel.profiles)
        level.add_initial_reading(channel.level, cell.reading)
        signals[JUMP].variance = signals[LEVEL].variance = channel.level.variance
        channel.error_variance = channel.level.variance
        return
    cell.is_present = cell.is_informative = True
    cell.can_stick = not (parameters.hold or parameters.input_only)
    cell.origin, cell.center = channel.level.origin, channel.level.center
    offset = cell.reading - cell.origin - channel.level.shift - cell.center
    cell.value = cell.adjusted_value = cell.center + wrap_angle(offset, parameters.period)
    floor = cell.variance_floor = noise_floor.get_variance_floor(channel.noise_floor, cell.origin)
    cell.routine_magnitude = noise_floor.get_routine_magnitude(channel.noise_floor)
    cell.scale = level.get_scale(channel.level, floor)
    cell.noise_scale = standardization.get_scale(signals[JUMP], floor)
    cell.deviation_scale = standardization.get_scale(signals[LEVEL], floor)
    cell.has_inputs = channel.input_variance > signals[LEVEL].variance
    peaks = channel.recurring_peaks
    cell.routine_variance = recurring_peaks.get_routine_variance(peaks, row, cell.noise_scale)
    cell.extra_variance = cell.routine_variance


@inner_kernel
def measure_deviation(
    channel: Channel, cell: Cell, parameters: ChannelParameters, clock: SeasonalClock,
    row: RowContext,
) -> None:  # fmt: skip
    """Set `cell.deviation` from `cell.adjusted_value`."""
    value = cell.adjusted_value - channel.level.drift
    weight = 0.0 if row.is_holiday else _FAULT_RATE_SHARE if row.is_fault else 1.0
    baseline = seasonal_profile.predict_value(
        channel.profiles, clock, row.step_ms, channel.level.mean, value, weight
    )
    cell.deviation = wrap_angle(value - baseline, parameters.period)
    cycle_mean = seasonal_profile.get_cycle_mean(channel.profiles, channel.level.mean)
    cell.deseasonalized_value = cycle_mean + channel.level.drift + cell.deviation
    if channel.profiles.has_jumped:
        change = cell.adjusted_value - channel.terms.jump.last_value
        jump.restart_prediction(channel.terms.jump, cell.deviation - change)
    is_large = abs(cell.deviation) > _IGNORED_SIGMAS * cell.deviation_scale
    if is_large and channel.level.row_count >= WARM_UP_ROW_COUNT:
        cell.is_informative = is_reportable(parameters, cell.deviation) or cell.is_suspended


@inner_kernel
def measure_limits(
    channel: Channel, cell: Cell, parameters: ChannelParameters, row: RowContext,
    weights: FloatArray, measurements: RecordArray,
) -> None:  # fmt: skip
    """Set `cell.limit_ratio` from the limit terms that are exceeded, and not yet lasting."""
    registry.measure_limit_terms(channel.terms, cell, row, measurements)
    limit_error, counts = np.nan, channel.overrun_row_counts
    for index in range(LIMIT_TERM_COUNT):
        term = RESIDUAL_TERM_COUNT + index
        ratio, error = measurements[term].value * weights[term, 0], measurements[term].error
        is_lasting = counts[index] > REPORT_ROW_COUNTS[index]
        is_reported = is_lasting or np.isnan(error) or is_reportable(parameters, error)
        if ratio < 1 or parameters.input_only or not is_reported:
            counts[index] = 0
            continue
        counts[index] = min(counts[index] + (not row.is_history), 2**30)
        if counts[index] <= REPORT_ROW_COUNTS[index] and ratio > cell.limit_ratio:
            cell.limit_ratio, cell.limit_term, limit_error = ratio, term, error
    cell.limit_error = limit_error


@inner_kernel
def weigh_residuals(
    channel: Channel, signals: RecordArray, cell: Cell, row: RowContext, weights: FloatArray,
    measurements: RecordArray, term_evidence: FloatArray,
) -> float:  # fmt: skip
    """Set `cell.evidence`, and add to `term_evidence`. Return the weight of the views used."""
    registry.measure_residual_terms(channel.terms, cell, row, measurements)
    total_weight = top_evidence = 0.0
    for term, signal in enumerate(signals):
        signal.residual = np.nan if cell.is_suspended else measurements[term].value
        if np.isnan(signal.residual):
            continue
        floor = _get_term_floor(cell, term)
        evidence = standardization.compute_evidence(signal, cell, weights[term], floor)
        if evidence and cell.can_alert and cell.is_informative:
            evidence *= measurements[term].share
            cell.evidence += evidence
            term_evidence[term] += evidence
            for weight in weights[term]:
                total_weight += weight * measurements[term].share
            if evidence > top_evidence:
                top_evidence, cell.top_term = evidence, term
    return total_weight


@inner_kernel
def _get_term_floor(cell: Cell, term: int) -> float:
    return cell.variance_floor + NOISE_SHARES[term] * cell.noise_scale**2


@inner_kernel
def learn_value(
    channel: Channel, signals: RecordArray, cell: Cell, row: RowContext, measurements: RecordArray
) -> None:
    """Update the baseline, the scales and the terms from an informative value."""
    own, is_warm = channel.level, channel.level.row_count >= WARM_UP_ROW_COUNT
    own.row_count = min(own.row_count + (not (row.is_long_fault and is_warm)), 2**30)
    if cell.is_first_change or cell.is_suspended:
        return
    if not (row.is_long_fault and is_warm):
        level.update_units(own, cell)
    is_live = is_warm and not row.is_history
    scale = math.sqrt(cell.deviation_scale**2 + cell.extra_variance) if is_warm else cell.scale
    baseline = cell.adjusted_value - cell.deviation
    deviation = clip(
        cell.deviation, scale * (_FAULT_CLIP_SIGMAS if row.is_long_fault else _BASELINE_CLIP_SIGMAS)
    )
    weight = row.learning_weight * _FAULT_RATE_SHARE if row.is_long_fault and is_warm else 1.0
    level.update_mean(own, baseline + deviation, deviation, weight)
    if channel.second_cycle_row_count:
        channel.second_cycle_row_count += 1
        channel.second_cycle_sum += deviation * deviation
    bounded = clip(cell.deviation, _OUTLIER_SIGMAS * cell.scale)
    winsorized = clip(bounded, _PROFILE_CLIP_SIGMAS * scale) if is_live else bounded
    seasonal_profile.add_value(channel.profiles, baseline + bounded, baseline + winsorized)
    recurring_peaks.update_peaks(channel.recurring_peaks, row, signals[JUMP].residual)
    for term, signal in enumerate(signals):
        if not np.isnan(signal.residual):
            standardization.update_statistics(signal, cell, row, _get_term_floor(cell, term))
    registry.update_terms(channel.terms, cell, row, measurements)
    # That residual is a distance times the channel's scale, which has just changed.
    factor = level.get_scale(own, cell.variance_floor) / cell.scale
    standardization.rescale_signal(signals[NEAREST_STATES], factor)
    own.drift += cell.baseline_correction
