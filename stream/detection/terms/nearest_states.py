"""The distance from the mean of the most similar rows in a sample of the device's normal rows.

The distance is taken over all channels, so it also finds small deviations of many channels.
"""

import math
from typing import Annotated

import numpy as np

from stream.batches.base import Float32Array, IntArray
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import MEMORY_ROWS, clip
from stream.detection.standardization import ViewWeights
from stream.detection.terms.base import Term
from stream.jit import Int32, Record, RecordArray, inner_kernel

STATE_COUNT = 256
_NEIGHBOR_COUNT = 4
#: A row is no neighbor until this many later rows have been offered, so a fault can't match itself.
_MIN_AGE = 32
#: One channel adds at most this to a squared distance, and a missing stored value adds the mean.
_MAX_SQUARE = 100.0
_MISSING_SQUARE = 2.0
_CLIP_SIGMAS = 20.0


class StateSample(Record):
    """The device's reservoir sample of rows. Each channel holds its own values."""

    offered_count: int
    #: The index to which the current row is written, or -1.
    write_index: Int32
    #: The most recently written indices, by `offered_count` modulo `_MIN_AGE`, plus 1.
    recent_indices: Annotated[IntArray, (np.int16, _MIN_AGE)]


class NearestStatesState(Record):
    #: Whether `values` has been filled with NaN.
    is_initialized: int
    values: Annotated[Float32Array, (np.float32, STATE_COUNT)]


@inner_kernel
def predict_channels(
    sample: StateSample, channels: RecordArray, cells: RecordArray, distances: Float32Array
) -> None:
    """Set each cell's `neighbor_error`."""
    count = min(sample.offered_count, STATE_COUNT)
    if count < _MIN_AGE + 4 * _NEIGHBOR_COUNT:
        return
    for index in range(STATE_COUNT):
        distances[index] = 0 if index < count else np.inf
    for index in sample.recent_indices:
        if index:
            distances[index - 1] = np.inf
    for channel, cell in enumerate(cells):
        if cell.is_informative:
            values, limit = channels[channel].terms.nearest_states.values, np.float32(_MAX_SQUARE)
            value, inverse_scale = np.float32(cell.value), np.float32(min(1 / cell.scale, 1e30))
            for index in range(STATE_COUNT):
                difference = (values[index] - value) * inverse_scale
                square = difference * difference
                distances[index] += (
                    np.float32(_MISSING_SQUARE) if np.isnan(square) else min(square, limit)
                )
            cell.neighbor_error = cell.value
    for _ in range(_NEIGHBOR_COUNT):
        nearest, nearest_distance = 0, distances[0]
        for index in range(STATE_COUNT):
            if distances[index] < nearest_distance:
                nearest, nearest_distance = index, distances[index]
        distances[nearest] = np.inf
        for channel, cell in enumerate(cells):
            cell.neighbor_error -= (
                channels[channel].terms.nearest_states.values[nearest] / _NEIGHBOR_COUNT
            )


@inner_kernel
def pool_errors(cells: RecordArray) -> None:
    """Set each cell's `neighbor_distance` from the errors that have not been discarded."""
    total = 1e-12
    for cell in cells:
        if not np.isnan(cell.neighbor_error):
            total += _get_square(cell)
    for cell in cells:
        cell.neighbor_distance = math.sqrt(total)


@inner_kernel
def _get_square(cell: Cell) -> float:
    return clip(cell.neighbor_error / cell.scale, 1e4) ** 2


@inner_kernel
def offer_row(sample: StateSample, channels: RecordArray, cells: RecordArray) -> None:
    """Store the row with the probability that keeps the sample uniform over the remembered rows."""
    index = sample.offered_count
    if index >= STATE_COUNT:
        # The golden-ratio sequence is uniform, deterministic and matches no cycle.
        index = int(index * 0.6180339887498949 % 1 * min(index + 1, MEMORY_ROWS))
    sample.recent_indices[sample.offered_count % _MIN_AGE] = index + 1 if index < STATE_COUNT else 0
    sample.offered_count += 1
    if index < STATE_COUNT:
        for channel, cell in enumerate(cells):
            value = cell.center + clip(cell.value - cell.center, _CLIP_SIGMAS * cell.scale)
            channels[channel].terms.nearest_states.values[index] = (
                value if cell.is_informative else np.nan
            )


@inner_kernel
def _get_distance(state: NearestStatesState, cell: Cell, row: RowContext) -> float:
    if not state.is_initialized:
        state.is_initialized = True
        for index in range(STATE_COUNT):
            state.values[index] = np.nan
        return np.nan
    if np.isnan(cell.neighbor_error):
        return np.nan
    cell.residual_share = _get_square(cell) / cell.neighbor_distance**2
    return cell.neighbor_distance * cell.scale


TERM = Term(
    name="nearest_states",
    summary="{channel} is at {actual:.6g}, unlike any normal state; {expected:.6g} was expected.",
    weights=ViewWeights(fast_magnitude=3, slow_magnitude=5),
    noise_share=0.01,
    state=NearestStatesState,
    measure=_get_distance,
)
