"""Blends the members' forecasts and adds prediction intervals, learning both from the errors.

Each device stores a few pending forecasts for each tracked lead. When a target arrives, their
errors update that lead's member weights and interval. The other leads are interpolated. An interval
is a conformal factor times the network's quantile widths, or times the mean error without them.
"""

import numpy as np

from stream.batches.base import Float32Array
from stream.batches.forecasts import AlignedForecasts
from stream.batches.readings import Rows
from stream.batches.windows import Windows
from stream.config import Config
from stream.forecasting.ensemble_batch import (
    MEMBER_COUNT,
    MEMBER_NAMES,
    BlendedForecasts,
    EnsembleBatch,
    has_quantile_widths,
)
from stream.forecasting.ensemble_errors import (
    PRIOR_ERROR_COUNT,
    align_stored_forecasts,
    discard_outliers,
    store_forecast,
)
from stream.forecasting.ensemble_state import (
    INITIAL_INTERVAL_FACTOR,
    EnsembleState,
    LeadSchedule,
    build_lead_schedule,
    declare_ensemble_state,
)
from stream.forecasting.value_bounds import ValueBounds
from stream.jit import inline_kernel, inner_kernel, kernel
from stream.models.forecasters.members import MEMBERS
from stream.state.store import StateStore

_PRIOR_WEIGHTS = (1.0, *(member.prior_weight for member in MEMBERS.values()))
#: The prior weight of a network with quantile outputs, which is the pretrained CARD. Its advantage
#: shrinks with the lead, and the weight is 1 from this lead on.
_PRETRAINED_PRIOR_WEIGHT, _PRETRAINED_ADVANTAGE_LEADS = 4.0, 48.0
#: A member's error is the mean of |error| ** 1.5, between MAE and MSE. Its weight falls with this
#: power of that error.
_WEIGHT_EXPONENT = 5


@inner_kernel
def _compute_knots(
    state: EnsembleState,
    schedule: LeadSchedule,
    batch: EnsembleBatch,
    slot: int,
    forecast_index: int,
    channel: int,
) -> None:
    """Set the member weights and the width at each tracked lead.

    A lead with too few errors uses the statistics of the longest shorter lead that has enough.
    """
    weights, source_lead = batch.knot_weights, 0
    has_quantiles = has_quantile_widths(batch, forecast_index, channel)
    for lead in range(len(schedule.leads)):
        if state.error_count[slot, lead, channel] >= PRIOR_ERROR_COUNT:
            source_lead = lead
        index, total = (slot, source_lead, channel), 0.0
        advantage = max(_PRETRAINED_ADVANTAGE_LEADS / schedule.leads[lead], 1)
        pretrained_weight = min(advantage, _PRETRAINED_PRIOR_WEIGHT)
        for member, values in enumerate(batch.members):
            is_present = len(values) > 0 and np.isfinite(values[forecast_index, channel, 0])
            # The first lead is evaluated at every row, so it reacts first to a change.
            weight = (
                state.relative_accuracy[index][member] ** _WEIGHT_EXPONENT
                * state.relative_accuracy[slot, 0, channel, member]
            )
            is_pretrained = member == 0 and has_quantiles
            prior_weight = pretrained_weight if is_pretrained else _PRIOR_WEIGHTS[member]
            weights[lead, member] = weight * prior_weight * is_present
            total += weights[lead, member]
        for member in range(MEMBER_COUNT):
            weights[lead, member] /= total
        width = default_width = INITIAL_INTERVAL_FACTOR * batch.deviation[forecast_index, channel]
        if state.error_count[index] >= PRIOR_ERROR_COUNT:
            width = state.mean_error[index] * state.interval_factor[index]
            growth = np.sqrt(schedule.leads[lead] / schedule.leads[source_lead])
            width = max(min(width * growth, default_width), width)
        if has_quantiles:
            # Where another member is more accurate, the network's own interval is too wide.
            accuracy = state.relative_accuracy[index][0]
            width = state.quantile_factor[index] * np.sqrt(accuracy)
        batch.knot_widths[lead] = width


@inline_kernel
def _clip_value(value: float, minimum: float, maximum: float) -> float:
    """NaN stays NaN."""
    return minimum if value < minimum else maximum if value > maximum else value


@inner_kernel
def _interpolate_leads(
    schedule: LeadSchedule, batch: EnsembleBatch, forecast_index: int, channel: int, level: float
) -> None:
    """Write the output at every lead, interpolating weights and widths between the knots."""
    for lead in range(len(schedule.leads)):
        previous = max(lead - 1, 0)
        start, end = schedule.leads[previous] if lead else 0, schedule.leads[lead]
        fraction = schedule.fraction[start:end]
        value = batch.output.value[forecast_index, channel, start:end]
        lower = batch.output.lower[forecast_index, channel, start:end]
        upper = batch.output.upper[forecast_index, channel, start:end]
        value[:] = 0
        for member, values in enumerate(batch.members):
            if batch.knot_weights[lead, member] > 0:
                member_value = values[forecast_index, channel, start:end]
                weight = batch.knot_weights[previous, member]
                slope = batch.knot_weights[lead, member] - weight
                for index in range(len(value)):
                    value[index] += (weight + slope * fraction[index]) * member_value[index]
        width = batch.knot_widths[previous]
        slope = batch.knot_widths[lead] - width
        for index in range(len(value)):
            lower[index] = upper[index] = width + slope * fraction[index]
        if has_quantile_widths(batch, forecast_index, channel):
            lower_widths = batch.quantile_widths[0, forecast_index, channel, start:end]
            upper_widths = batch.quantile_widths[1, forecast_index, channel, start:end]
            median = batch.members[0][forecast_index, channel, start:end]
            # The interval lies nearer to the network's median, the more weight that has.
            centring = batch.knot_weights[lead, 0]
            for index in range(len(value)):
                shift = centring * (median[index] - value[index])
                lower[index] = max(lower[index] * lower_widths[index] - shift, 0)
                upper[index] = max(upper[index] * upper_widths[index] + shift, 0)
        minimum = batch.bounds.minimum[forecast_index, channel]
        maximum = batch.bounds.maximum[forecast_index, channel]
        for index in range(len(value)):
            value[index] = _clip_value(value[index] + level, minimum, maximum)
            lower[index] = _clip_value(value[index] - lower[index], minimum, maximum)
            upper[index] = _clip_value(value[index] + upper[index], minimum, maximum)


@kernel
def _blend_rows(state: EnsembleState, schedule: LeadSchedule, batch: EnsembleBatch) -> None:
    forecast_index = 0
    for row, slot in enumerate(batch.slot):
        align_stored_forecasts(state, schedule, batch, row)
        for channel in range(batch.values.shape[1]):
            if batch.forecast_due[row]:
                state.deviation[slot, channel] = batch.deviation[forecast_index, channel]
                discard_outliers(state, schedule, slot, channel)
                _compute_knots(state, schedule, batch, slot, forecast_index, channel)
                _interpolate_leads(
                    schedule, batch, forecast_index, channel, batch.level[row, channel]
                )
            batch.aligned_scale[row, channel] = state.deviation[slot, channel]
        if batch.forecast_due[row]:
            store_forecast(state, schedule, batch, row, forecast_index)
            forecast_index += 1


class Ensemble:
    """Keeps member weights and interval widths for each device, channel and tracked lead."""

    def __init__(self, config: Config, store: StateStore) -> None:
        self._schedule = build_lead_schedule(config)
        self._state = declare_ensemble_state(config, store, self._schedule, MEMBER_COUNT)

    def blend_forecasts(
        self,
        rows: Rows,
        windows: Windows,
        member_forecasts: dict[str, Float32Array],
        quantile_widths: Float32Array | None,
        bounds: ValueBounds,
        deviation: Float32Array,
    ) -> tuple[BlendedForecasts, AlignedForecasts]:
        """Return the blend at the rows where a forecast is due, and earlier forecasts of all rows.

        `deviation` [forecast, channel] is the standard deviation of each long window.
        """
        (row_count, channel_count), leads = rows.values.shape, self._schedule.leads
        absent = np.empty((0, 0, 0), np.float32)
        forecast, lower, upper, naive = np.full((4, row_count, len(leads), channel_count), np.nan)
        batch = EnsembleBatch(
            slot=rows.slot,
            time=rows.time,
            values=rows.values,
            level=windows.level,
            forecast_due=windows.forecast_due,
            members=tuple(member_forecasts.get(name, absent) for name in MEMBER_NAMES),
            quantile_widths=absent[None] if quantile_widths is None else quantile_widths,
            bounds=bounds,
            deviation=deviation,
            output=BlendedForecasts(*np.empty((3, len(deviation), channel_count, leads[-1]))),
            aligned_forecast=forecast,
            aligned_lower=lower,
            aligned_upper=upper,
            aligned_naive=naive,
            aligned_scale=np.empty((row_count, channel_count)),
            knot_weights=np.empty((len(leads), MEMBER_COUNT), np.float32),
            knot_widths=np.empty(len(leads), np.float32),
        )
        _blend_rows(self._state.arrays, self._schedule, batch)
        return batch.output, AlignedForecasts(forecast, lower, upper, naive, batch.aligned_scale)
