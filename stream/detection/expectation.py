"""A channel's one expected value and normal range.

The expected value is the baseline, corrected by what the other channels imply. Neither depends on
the channel's own recent values, so it does not follow a fault.
"""

import math

import numpy as np

from stream.batches.base import FloatArray
from stream.detection.channel import Channel
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip, get_learning_rate, wrap_angle
from stream.detection.parameters import ChannelParameters, is_reportable
from stream.detection.standardization import READY_ROW_COUNT
from stream.detection.terms.registry import LEVEL, RECONSTRUCTION, REGRESSION
from stream.jit import RecordArray, inner_kernel

#: The other channels move the expected value by at most this many standard deviations of the
#: baseline, so channels that fail together do not vouch for each other.
_MAX_CORRECTION_SIGMAS = 3.0
_CONTRADICTION_SIGMAS = 4.0
#: The normal range is this many standard deviations of the error to each side.
_RANGE_SIGMAS = 4.0
#: From this total weight on, the other channels say when an intermittent channel should be active.
_PREDICTED_WEIGHT = 10.0


@inner_kernel
def discard_contradicted_predictions(cell: Cell) -> None:
    """Discard a prediction that is far from the baseline while the value is not.

    Such a predictor has been misled by a faulty channel, or has not yet seen a daily routine.
    """
    scale = math.sqrt(cell.deviation_scale**2 + cell.extra_variance)
    if abs(cell.deviation) < _MAX_CORRECTION_SIGMAS * scale:
        limit = _CONTRADICTION_SIGMAS * scale
        if abs(cell.regression_error - cell.deviation) > limit:
            cell.regression_error = np.nan
        if abs(cell.reconstruction_error - cell.deviation) > limit:
            cell.reconstruction_error = np.nan
        if abs(cell.neighbor_error - cell.deviation) > limit:
            cell.neighbor_error = np.nan


@inner_kernel
def set_expectation(
    channel: Channel, signals: RecordArray, cell: Cell, parameters: ChannelParameters
) -> None:
    """Set the cell's `error`, `tolerance` and `is_reportable`."""
    total, total_weight = cell.deviation, 1.0
    level_variance = signals[LEVEL].variance + cell.variance_floor
    for term, error in (
        (REGRESSION, cell.regression_error),
        (RECONSTRUCTION, cell.reconstruction_error),
    ):
        signal = signals[term]
        if not np.isnan(error) and signal.row_count >= READY_ROW_COUNT:
            # The predictors' errors are correlated, so weights are sharper than inverse variances.
            variance = (signal.variance + cell.variance_floor) * (1 + signal.widening)
            weight = min(level_variance / variance, 1e6) ** 2
            total += weight * error
            total_weight += weight
    correction = cell.deviation - total / total_weight
    error = cell.deviation - clip(correction, _MAX_CORRECTION_SIGMAS * cell.deviation_scale)
    cell.error = wrap_angle(
        error if np.isnan(cell.limit_error) else cell.limit_error, parameters.period
    )
    variance = (channel.error_variance + cell.variance_floor) * (1 + signals[LEVEL].widening)
    tolerance = _RANGE_SIGMAS * math.sqrt(variance + cell.extra_variance)
    if not np.isnan(cell.limit_error):
        tolerance = min(tolerance, abs(cell.error) / 2)
    is_routine = abs(cell.reading) < cell.routine_magnitude and not cell.has_inputs
    if is_routine and total_weight < _PREDICTED_WEIGHT and np.isnan(cell.limit_error):
        cell.tolerance = max(cell.routine_magnitude, parameters.min_deviation)
        cell.is_reportable = False
        return
    cell.tolerance = max(tolerance, parameters.min_deviation)
    cell.is_reportable = is_reportable(parameters, cell.error)


@inner_kernel
def write_expectations(cells: RecordArray, expected: FloatArray, tolerances: FloatArray) -> None:
    """Write each channel's expected value and the half width of its range, where they are known."""
    for index, cell in enumerate(cells):
        if cell.is_present and cell.can_alert and not cell.is_suspended:
            expected[index], tolerances[index] = cell.reading - cell.error, cell.tolerance


@inner_kernel
def is_out_of_range(cell: Cell) -> bool:
    is_scored = cell.is_present and not cell.is_suspended
    return is_scored and cell.is_reportable and abs(cell.error) > cell.tolerance


@inner_kernel
def update_range(channel: Channel, cell: Cell, row: RowContext) -> None:
    if row.is_long_fault or cell.is_suspended or cell.is_first_change or cell.limit_ratio:
        return
    variance = channel.error_variance + cell.variance_floor
    limit = 1.5 * _RANGE_SIGMAS
    square = min(cell.error**2 * variance / (variance + cell.extra_variance), limit**2 * variance)
    # Predictors improve as they learn, so early errors are forgotten sooner than in other scales.
    rate = get_learning_rate(channel.level.row_count / 3)
    channel.error_variance += rate * (square - channel.error_variance)
