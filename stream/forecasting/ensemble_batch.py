"""The ensemble's members, and the inputs and outputs of its kernels."""

from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, Float32Array, FloatArray, IntArray
from stream.forecasting.value_bounds import ValueBounds
from stream.jit import inner_kernel
from stream.models.forecasters.members import MEMBERS

#: The member that stands for whichever network forecasts.
NETWORK_MEMBER = "network"
MEMBER_NAMES = (NETWORK_MEMBER, *MEMBERS)
MEMBER_COUNT = len(MEMBER_NAMES)


class BlendedForecasts(NamedTuple):
    """[forecast, channel, lead] each."""

    value: FloatArray
    lower: FloatArray
    upper: FloatArray


class EnsembleBatch(NamedTuple):
    slot: IntArray
    time: IntArray
    values: FloatArray
    level: FloatArray
    forecast_due: BoolArray
    #: [forecast, channel, lead] each, relative to `level`. An absent member is NaN or empty.
    members: tuple[Float32Array, ...]
    #: [side, forecast, channel, lead]: the network's quantile widths. NaN or empty if absent.
    quantile_widths: Float32Array
    bounds: ValueBounds
    deviation: Float32Array
    output: BlendedForecasts
    #: Outputs: the fields of `AlignedForecasts`.
    aligned_forecast: FloatArray
    aligned_lower: FloatArray
    aligned_upper: FloatArray
    aligned_naive: FloatArray
    aligned_scale: FloatArray
    #: Scratch for one channel of one forecast: [tracked lead, member] and [tracked lead].
    knot_weights: Float32Array
    #: The conformal factor if there are quantile widths, and otherwise the half width.
    knot_widths: Float32Array


@inner_kernel
def has_quantile_widths(batch: EnsembleBatch, forecast_index: int, channel: int) -> bool:
    widths = batch.quantile_widths
    return widths.shape[1] > 0 and np.isfinite(widths[0, forecast_index, channel, 0])
