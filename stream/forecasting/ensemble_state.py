"""The ensemble's per-device state, and the leads at which it tracks errors."""

import math
from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, Float32Array, FloatArray, IntArray
from stream.batches.forecasts import get_tracked_leads
from stream.config import Config
from stream.state.store import CHANNEL_AXIS, StateField, StateGroup, StateStore

#: The conformal step size: a miss widens the interval by about this fraction, times the square
#: root of the steps between stored forecasts, up to the maximum.
_CONFORMAL_RATE, _MAX_CONFORMAL_RATE = 0.04, 0.16
#: For a normal error, the 90% quantile of its magnitude over the mean magnitude.
INITIAL_INTERVAL_FACTOR = 2.06


class EnsembleState(NamedTuple):
    #: [slot, entry]: the time that a stored forecast predicts.
    target_time: IntArray
    #: [slot, entry, channel]: the value at the origin, the blended forecast relative to that, and
    #: the distances from the forecast to the interval's ends.
    level: FloatArray
    forecast: Float32Array
    lower_width: Float32Array
    upper_width: Float32Array
    #: [slot, entry, channel]: whether the interval came from the network's quantiles.
    has_quantiles: BoolArray
    #: [slot, entry, channel, member], relative to `level`.
    member_forecast: Float32Array
    #: [slot, tracked lead]: the total number of stored forecasts, and when the next is stored.
    stored_count: IntArray
    next_time: IntArray
    #: [slot, tracked lead, channel]: the number of observed errors, their mean magnitude, and the
    #: interval's half width as a multiple of that.
    error_count: Float32Array
    mean_error: Float32Array
    interval_factor: Float32Array
    #: [slot, tracked lead, channel]: the factor on the network's quantile widths.
    quantile_factor: Float32Array
    #: [slot, tracked lead, channel, member]: the member's mean error, and the lowest member error
    #: divided by it.
    member_error: Float32Array
    relative_accuracy: Float32Array
    #: [slot, channel]: the standard deviation of the newest long window.
    deviation: Float32Array


class LeadSchedule(NamedTuple):
    """The tracked leads, how often forecasts are stored for them, and the interpolation grid."""

    step_ms: int
    leads: IntArray
    #: [tracked lead]: the steps between stored forecasts.
    spacing: IntArray
    conformal_rate: FloatArray
    #: The entries of tracked lead k are `entry_offsets[k]` to `entry_offsets[k + 1]`.
    entry_offsets: IntArray
    #: [lead]: its position between the previous tracked lead (0) and the next one or itself (1).
    fraction: Float32Array


def build_lead_schedule(config: Config) -> LeadSchedule:
    leads = np.array(get_tracked_leads(config.forecast.horizon))
    # The number of pending forecasts then grows only with the square root of the lead.
    spacing = np.sqrt(leads).round().astype(np.int64)
    for index, steps in enumerate(spacing.tolist()):
        # A spacing that divides the day would always evaluate the same times of day.
        while steps > 4 and math.gcd(steps, 6) > 1:
            steps += 1
        spacing[index] = steps
    entry_offsets = np.concatenate([[0], np.cumsum(-(-leads // spacing))])
    position = np.interp(np.log(np.arange(1, leads[-1] + 1)), np.log(leads), np.arange(len(leads)))
    fraction = (position - np.ceil(position - 1e-9) + 1).astype(np.float32)
    rate = np.minimum(_CONFORMAL_RATE * np.sqrt(spacing), _MAX_CONFORMAL_RATE)
    return LeadSchedule(config.step_ms, leads, spacing, rate, entry_offsets, fraction)


def declare_ensemble_state(
    config: Config, store: StateStore, schedule: LeadSchedule, member_count: int
) -> StateGroup[EnsembleState]:
    lead_count, entry_count = len(schedule.leads), int(schedule.entry_offsets[-1])
    by_entry, by_lead = (entry_count, CHANNEL_AXIS), (lead_count, CHANNEL_AXIS)
    return store.declare_group(
        "ensemble",
        EnsembleState,
        f"step {config.step_ms}, horizon {config.forecast.horizon}",
        target_time=StateField((entry_count,), np.int64, -(2**62)),
        level=StateField(by_entry, fill=np.nan),
        forecast=StateField(by_entry, np.float32),
        lower_width=StateField(by_entry, np.float32),
        upper_width=StateField(by_entry, np.float32),
        has_quantiles=StateField(by_entry, np.bool_),
        member_forecast=StateField((*by_entry, member_count), np.float32),
        stored_count=StateField((lead_count,), np.int64),
        next_time=StateField((lead_count,), np.int64),
        error_count=StateField(by_lead, np.float32),
        mean_error=StateField(by_lead, np.float32),
        interval_factor=StateField(by_lead, np.float32, INITIAL_INTERVAL_FACTOR),
        quantile_factor=StateField(by_lead, np.float32, 1),
        member_error=StateField((*by_lead, member_count), np.float32),
        relative_accuracy=StateField((*by_lead, member_count), np.float32, 1),
        deviation=StateField((CHANNEL_AXIS,), np.float32),
    )
