"""Stores pending forecasts, and learns member accuracies and interval factors from their errors."""

import numpy as np

from stream.batches.forecasts import TARGET_COVERAGE
from stream.batches.windows import MAX_WINDOW_MAGNITUDE
from stream.forecasting.ensemble_batch import MEMBER_COUNT, EnsembleBatch, has_quantile_widths
from stream.forecasting.ensemble_state import (
    EnsembleState,
    LeadSchedule,
)
from stream.jit import inner_kernel

#: The number of errors in the moving averages behind the member weights and the interval.
_WEIGHT_AVERAGING_COUNT, _INTERVAL_AVERAGING_COUNT = 100, 50
#: The strength, in errors, of the prior that the members are equally accurate.
PRIOR_ERROR_COUNT = 4
#: The network's quantiles adapt by themselves, so their factor moves at this share of the rate.
#: The first lead's errors are frequent and independent, so it can afford the second share.
_QUANTILE_RATE_SHARE, _FIRST_LEAD_RATE_SHARE = 0.5, 2.0
_MIN_FACTOR, _MAX_FACTOR = 0.1, 20
#: A mean error is at most this many of the window's deviations, and more beyond this many leads.
_MAX_ERROR_DEVIATIONS, _MAX_ERROR_LEADS = 4, 64


@inner_kernel
def store_forecast(
    state: EnsembleState,
    schedule: LeadSchedule,
    batch: EnsembleBatch,
    row: int,
    forecast_index: int,
) -> None:
    """Store the forecast at each tracked lead whose spacing has elapsed, in its oldest entry."""
    slot, time = batch.slot[row], batch.time[row]
    for lead, steps in enumerate(schedule.leads):
        if state.stored_count[slot, lead] and time < state.next_time[slot, lead]:
            continue
        start, end = schedule.entry_offsets[lead], schedule.entry_offsets[lead + 1]
        entry = start + state.stored_count[slot, lead] % (end - start)
        state.stored_count[slot, lead] += 1
        state.next_time[slot, lead] = time + schedule.spacing[lead] * schedule.step_ms
        state.target_time[slot, entry] = time + steps * schedule.step_ms
        for channel in range(batch.values.shape[1]):
            stored, index = (slot, entry, channel), (forecast_index, channel, steps - 1)
            state.level[stored] = batch.level[row, channel]
            for member, values in enumerate(batch.members):
                state.member_forecast[stored][member] = values[index] if len(values) else np.nan
            state.forecast[stored] = batch.output.value[index] - batch.level[row, channel]
            # Rounding outwards keeps a target that lies on a bound of its channel covered.
            margin = 2e-7 * abs(state.forecast[stored])
            value, rounding = batch.output.value[index], 1 + 2e-7
            state.lower_width[stored] = (value - batch.output.lower[index]) * rounding + margin
            state.upper_width[stored] = (batch.output.upper[index] - value) * rounding + margin
            state.has_quantiles[stored] = has_quantile_widths(batch, forecast_index, channel)


@inner_kernel
def align_stored_forecasts(
    state: EnsembleState, schedule: LeadSchedule, batch: EnsembleBatch, row: int
) -> None:
    """Output the stored forecasts whose target is `row`, and learn from their errors."""
    slot = batch.slot[row]
    for lead in range(len(schedule.leads)):
        for entry in range(schedule.entry_offsets[lead], schedule.entry_offsets[lead + 1]):
            if state.target_time[slot, entry] != batch.time[row]:
                continue
            for channel in range(batch.values.shape[1]):
                stored = (slot, entry, channel)
                actual = batch.values[row, channel] - state.level[stored]
                if abs(actual - state.forecast[stored]) < MAX_WINDOW_MAGNITUDE:
                    _update_errors(state, schedule, slot, lead, entry, channel, actual)
                    forecast = state.level[stored] + state.forecast[stored]
                    batch.aligned_forecast[row, lead, channel] = forecast
                    batch.aligned_lower[row, lead, channel] = forecast - state.lower_width[stored]
                    batch.aligned_upper[row, lead, channel] = forecast + state.upper_width[stored]
                    batch.aligned_naive[row, lead, channel] = state.level[stored]


@inner_kernel
def _update_errors(
    state: EnsembleState,
    schedule: LeadSchedule,
    slot: int,
    lead: int,
    entry: int,
    channel: int,
    actual: float,
) -> None:
    """Update the statistics of tracked `lead` with the errors of the forecast in `entry`."""
    index, stored = (slot, lead, channel), (slot, entry, channel)
    state.error_count[index] = count = min(state.error_count[index] + 1, 1e6)
    error, mean_error = abs(actual - state.forecast[stored]), state.mean_error[index]
    # Errors are clipped, so that one outlier does not widen the interval for hours.
    max_error = max(8 * mean_error * state.interval_factor[index], state.deviation[slot, channel])
    max_error = max_error if mean_error > 0 and count > PRIOR_ERROR_COUNT else MAX_WINDOW_MAGNITUDE
    state.mean_error[index] += (min(error, max_error) - mean_error) / min(
        count, _INTERVAL_AVERAGING_COUNT
    )
    lower_width, upper_width = state.lower_width[stored], state.upper_width[stored]
    is_miss = not -lower_width <= actual - state.forecast[stored] <= upper_width
    step = schedule.conformal_rate[lead] * (is_miss - (1 - TARGET_COVERAGE))
    if state.has_quantiles[stored]:
        # A nearly certain target, as at night for solar power, must not offset misses by day.
        weight = min((lower_width + upper_width) / (state.mean_error[index] + 1e-30), 1)
        share = _QUANTILE_RATE_SHARE if lead else _FIRST_LEAD_RATE_SHARE
        factor = state.quantile_factor[index] * np.exp(share * weight * step)
        state.quantile_factor[index] = min(max(factor, _MIN_FACTOR), _MAX_FACTOR)
    elif count > PRIOR_ERROR_COUNT and lower_width + upper_width > 0:
        factor = state.interval_factor[index] * np.exp(step)
        state.interval_factor[index] = min(max(factor, _MIN_FACTOR), _MAX_FACTOR)
    errors, accuracy, min_error = state.member_error[index], state.relative_accuracy[index], np.inf
    # A row that surprises every member says little about which is best, so it counts less. This
    # has been evaluated only with the pretrained CARD, so other networks keep equal row weights.
    shared_error = 0.0
    for forecast in state.member_forecast[stored]:
        shared_error += (error if np.isnan(forecast) else abs(actual - forecast)) / MEMBER_COUNT
    is_surprising = count > PRIOR_ERROR_COUNT and shared_error > mean_error
    row_weight = mean_error / shared_error if is_surprising and state.has_quantiles[stored] else 1.0
    for member, forecast in enumerate(state.member_forecast[stored]):
        # An absent member gets the blend's error, so that it joins with a neutral weight.
        magnitude = error if np.isnan(forecast) else abs(actual - forecast)
        magnitude = min(magnitude, 100 * max_error, MAX_WINDOW_MAGNITUDE)
        errors[member] += (row_weight * magnitude * np.sqrt(magnitude) - errors[member]) / min(
            count, _WEIGHT_AVERAGING_COUNT
        )
        min_error = min(min_error, errors[member])
    prior = min_error * PRIOR_ERROR_COUNT / count + 1e-30
    for member in range(MEMBER_COUNT):
        accuracy[member] = max((min_error + prior) / (errors[member] + prior), 0.01)


@inner_kernel
def discard_outliers(state: EnsembleState, schedule: LeadSchedule, slot: int, channel: int) -> None:
    """Cap the mean errors by the window's deviation, from which spikes are excluded.

    Errors are rare under a large `forecast.every`, so averaging would take far too long.
    """
    for lead, steps in enumerate(schedule.leads):
        index, growth = (slot, lead, channel), max(steps / _MAX_ERROR_LEADS, 1)
        limit = _MAX_ERROR_DEVIATIONS * growth * state.deviation[slot, channel]
        if state.mean_error[index] > limit:
            state.mean_error[index] = limit
            for member in range(MEMBER_COUNT):
                state.member_error[index][member] = min(
                    state.member_error[index][member], limit**1.5
                )
