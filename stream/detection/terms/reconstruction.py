"""The error of CARD's reconstruction of each channel from the other channels of the row."""

import math

import numpy as np

from stream.detection.context import Cell, RowContext
from stream.detection.standardization import ViewWeights
from stream.detection.terms.base import NoState, Term
from stream.jit import RecordArray, inner_kernel
from stream.models.reconstruction.inference import (
    HeadArrays,
    HeadBuffers,
    compress_score,
    expand_score,
    reconstruct_row,
)

#: The units that the head was trained in apply while the device's long-lived mean is within this
#: many of their standard deviations. Otherwise, as after an accepted shift, the device's own do.
_MAX_CENTER_SIGMAS = 1.5
#: Where the head predicts a larger error than usual, the residual shrinks by at most exp of this.
_MAX_LOG_SPREAD = 1.5


@inner_kernel
def predict_channels(
    head: HeadArrays,
    device_index: int,
    cells: RecordArray,
    parameters: RecordArray,
    buffers: HeadBuffers,
) -> None:
    """Set each cell's `reconstruction_error`. `device_index` is the device's entry in `head`."""
    informative_count = 0
    for index, cell in enumerate(cells):
        buffers.inputs[index] = np.nan
        if cell.is_informative and not parameters[index].period:
            center, scale = _get_units(head, device_index, index, cell)
            buffers.inputs[index] = compress_score((cell.value - center) / scale)
            informative_count += 1
    if informative_count < 2:
        return
    reconstruct_row(head, device_index, buffers)
    for index, cell in enumerate(cells):
        if not np.isnan(buffers.inputs[index]):
            center, scale = _get_units(head, device_index, index, cell)
            prediction = center + scale * expand_score(buffers.outputs[index])
            cell.reconstruction_error = cell.value - prediction
            cell.reconstruction_spread = math.exp(
                min(max(buffers.log_spreads[index], 0), _MAX_LOG_SPREAD)
            )


@inner_kernel
def _get_units(head: HeadArrays, device_index: int, index: int, cell: Cell) -> tuple[float, float]:
    center = head.centers[device_index, index] - cell.origin
    scale = math.sqrt(head.scales[device_index, index] ** 2 + 1e-60)
    if head.scales[device_index, index] and abs(center - cell.center) < _MAX_CENTER_SIGMAS * scale:
        return center, scale
    return cell.center, cell.scale


@inner_kernel
def _get_error(state: NoState, cell: Cell, row: RowContext) -> float:
    return cell.reconstruction_error / cell.reconstruction_spread


TERM = Term(
    name="reconstruction",
    summary="{channel} is at {actual:.6g}; the other channels imply {expected:.6g}.",
    weights=ViewWeights(instant=3, fast_mean=1, slow_mean=1, fast_magnitude=1, slow_magnitude=1),
    noise_share=0.01,
    measure=_get_error,
)
