"""The error of the device's own ridge regression of each channel on the others.

The regression is between deviations from the baseline, within blocks of `BLOCK_SIZE` channels, so
that its cost is linear in the number of channels.
"""

import numpy as np

from stream.batches.base import Float32Array, FloatArray
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip, get_learning_rate
from stream.detection.standardization import ViewWeights
from stream.detection.terms.base import NoState, Term
from stream.jit import RecordArray, inner_kernel

BLOCK_SIZE = 64
#: Deviations are clipped to this many standard deviations in the moments.
_CLIP_SIGMAS = 6.0
_RIDGE = 0.02
#: Until this many rows, the regression learns from every row and is solved often.
_YOUNG_ROW_COUNT = 1000


@inner_kernel
def predict_channels(weights: Float32Array, cells: RecordArray, scores: Float32Array) -> None:
    """Set each cell's `regression_error`, and `scores` to the standardized deviations."""
    has_gap = False
    for index, cell in enumerate(cells):
        has_gap |= not cell.is_informative
        scores[index] = (
            clip(cell.deviation / cell.deviation_scale, 1e4) if cell.is_informative else 0
        )
    # A value that is not informative is imputed from the others.
    for _ in range(3 * has_gap):
        for index, cell in enumerate(cells):
            if not cell.is_informative:
                scores[index] = _predict_score(weights, scores, index)
    for index, cell in enumerate(cells):
        if cell.is_present:
            prediction = _predict_score(weights, scores, index) * cell.deviation_scale
            cell.regression_error = cell.deviation - prediction if prediction else np.nan


@inner_kernel
def _predict_score(weights: Float32Array, scores: Float32Array, index: int) -> float:
    start = index - index % BLOCK_SIZE
    total = np.float32(0)
    for other in range(min(BLOCK_SIZE, len(scores) - start)):
        total += weights[index, other] * scores[start + other]
    return float(total)


@inner_kernel
def learn_row(
    moments: Float32Array, weights: Float32Array, row_count: int, scores: Float32Array,
    matrix: FloatArray,
) -> None:  # fmt: skip
    """Learn from row number `row_count`, as `predict_channels` left it in `scores`."""
    # Most rows leave the matrices unchanged, which saves time and bytes in the changelog.
    update_interval, solve_interval = (1, 32) if row_count < _YOUNG_ROW_COUNT else (3, 256)
    if row_count % update_interval == 0:
        _update_moments(moments, scores, update_interval * get_learning_rate(row_count))
    if row_count % solve_interval == 0:
        _solve_weights(moments, row_count, matrix, weights)


@inner_kernel
def _update_moments(moments: Float32Array, scores: Float32Array, rate: float) -> None:
    for index in range(len(scores)):
        scores[index] = clip(scores[index], _CLIP_SIGMAS)
    for index in range(len(scores)):
        start = index - index % BLOCK_SIZE
        block, products = scores[start : start + BLOCK_SIZE], moments[index]
        for other in range(len(block)):
            products[other] += np.float32(rate) * (scores[index] * block[other] - products[other])


@inner_kernel
def _solve_weights(
    moments: Float32Array, row_count: int, matrix: FloatArray, weights: Float32Array
) -> None:
    """Read all regressions off the inverse of the moments. `matrix` is scratch space."""
    for start in range(0, len(moments), BLOCK_SIZE):
        size = min(BLOCK_SIZE, len(moments) - start)
        for row in range(size):
            for column in range(size):
                matrix[row, column] = moments[start + row, column]
            matrix[row, row] = matrix[row, row] * (1 + _RIDGE + size / row_count) + 1e-3
        _invert_matrix(matrix, size)
        for row in range(size):
            for column in range(size):
                weights[start + row, column] = -matrix[row, column] / matrix[row, row]
            weights[start + row, row] = 0


@inner_kernel
def _invert_matrix(matrix: FloatArray, size: int) -> None:
    """Invert a positive definite matrix by Gauss-Jordan elimination. LAPACK would allocate."""
    for pivot in range(size):
        inverse, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1
        for column in range(size):
            matrix[pivot, column] *= inverse
        for row in range(size):
            if row != pivot:
                factor, matrix[row, pivot] = matrix[row, pivot], 0
                for column in range(size):
                    matrix[row, column] -= factor * matrix[pivot, column]


@inner_kernel
def _get_error(state: NoState, cell: Cell, row: RowContext) -> float:
    return cell.regression_error


TERM = Term(
    name="regression",
    summary="{channel} is at {actual:.6g}; the other channels imply {expected:.6g}.",
    weights=ViewWeights(instant=1, slow_mean=0.5, fast_magnitude=1),
    noise_share=0.01,
    measure=_get_error,
)
