"""Applies the response curves of a device's input channels to its other channels."""

import math

import numpy as np

from stream.batches.base import FloatArray
from stream.detection.baseline import covariate_response
from stream.detection.context import RowContext
from stream.detection.numerics import clip
from stream.detection.state import DetectorSetup, InputArrays
from stream.jit import RecordArray, inner_kernel

#: Curves learn from deviations clipped to this many standard deviations.
_CLIP_SIGMAS = 6.0
_NOVEL_SIGMAS = 2.5


@inner_kernel
def subtract_effects(
    setup: DetectorSetup, inputs: InputArrays, slot: int, channels: RecordArray,
    cells: RecordArray, values: FloatArray,
) -> None:  # fmt: skip
    """Subtract the inputs' effects from each `adjusted_value`, and add their uncertainty."""
    for position, index in enumerate(setup.input_indices):
        period = setup.channel_parameters[index].period
        covariate_response.locate_input(inputs.axes[position][slot], values[index], period)
    for index, cell in enumerate(cells):
        if not cell.is_present or setup.channel_parameters[index].input_only:
            continue
        usual_variance, variance, input_variance = cell.deviation_scale**2, 0.0, 0.0
        for position in range(len(setup.input_indices)):
            axis, curve = inputs.axes[position][slot], inputs.curves[position][slot, index]
            cell.adjusted_value -= covariate_response.interpolate_knots(axis, curve.effects)
            input_variance += curve.effect_variance
            # An input that explains little of this channel neither widens nor suspends it.
            if curve.effect_variance > usual_variance:
                variance = max(
                    variance, covariate_response.interpolate_knots(axis, curve.variances)
                )
                cell.is_suspended |= not covariate_response.is_known(axis)
        channels[index].input_variance = input_variance
        cell.extra_variance += max(variance - usual_variance, 0.0)


@inner_kernel
def discard_extrapolations(setup: DetectorSetup, cells: RecordArray) -> None:
    """Discard the predictions from other channels while an input is far from its usual values."""
    is_novel = False
    for index, cell in enumerate(cells):
        if cell.is_present and setup.channel_parameters[index].input_only:
            is_novel |= abs(cell.value - cell.center) > _NOVEL_SIGMAS * cell.scale
        is_novel |= cell.is_suspended
    if is_novel:
        for cell in cells:
            cell.regression_error = cell.reconstruction_error = cell.neighbor_error = np.nan


@inner_kernel
def update_curves(
    setup: DetectorSetup, inputs: InputArrays, slot: int, cells: RecordArray, row: RowContext
) -> None:
    """Learn from the row, unless it is a live fault at input values that are already known."""
    is_known = True
    for cell in cells:
        is_known &= not cell.is_suspended
    if row.is_fault and not row.is_history and is_known:
        return
    for position in range(len(setup.input_indices)):
        covariate_response.count_row(inputs.axes[position][slot], inputs.curves[position][slot])
    for index, cell in enumerate(cells):
        if not cell.is_informative or setup.channel_parameters[index].input_only:
            continue
        scale = math.sqrt(cell.deviation_scale**2 + cell.extra_variance)
        error = clip(cell.deviation, np.inf if cell.is_suspended else _CLIP_SIGMAS * scale)
        for position in range(len(setup.input_indices)):
            axis, curve = inputs.axes[position][slot], inputs.curves[position][slot, index]
            error = covariate_response.update_curve(axis, curve, error)
