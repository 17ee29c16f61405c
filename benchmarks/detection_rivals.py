"""Baseline detectors. Each is fitted on the first `train_rows` rows, and scores all rows."""

from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from stream.batches.base import FloatArray

_EWMA_SPAN = 10
_RIDGE = 1e-3


def _smooth_values(values: FloatArray) -> FloatArray:
    rate = 2 / (_EWMA_SPAN + 1)
    return lfilter([rate], [1, rate - 1], values - values[0], axis=0) + values[0]


def _standardize_values(values: FloatArray, train_rows: int) -> FloatArray:
    """Return z-scores. Channels that are constant in training are dropped, unless all are."""
    is_varying = np.ptp(values[:train_rows], axis=0) > 0
    if not is_varying.any():
        return values - values[0]
    values = values[:, is_varying]
    return (values - values[:train_rows].mean(0)) / values[:train_rows].std(0)


def _compute_mahalanobis(values: FloatArray, train_rows: int) -> FloatArray:
    scores = _standardize_values(values, train_rows)
    covariance = np.cov(scores[:train_rows].T) + _RIDGE * np.eye(scores.shape[1])
    return np.sqrt((np.linalg.solve(covariance, scores.T).T * scores).sum(1))


def _score_level_distance(values: FloatArray, train_rows: int) -> FloatArray:
    return _compute_mahalanobis(_smooth_values(values), train_rows)


def _score_residual_distance(values: FloatArray, train_rows: int) -> FloatArray:
    scores = _standardize_values(values, train_rows)
    lagged = np.vstack([scores[:1], scores[:-1]])
    gram = lagged[:train_rows].T @ lagged[:train_rows] + _RIDGE * train_rows * np.eye(
        scores.shape[1]
    )
    weights = np.linalg.solve(gram, lagged[:train_rows].T @ scores[:train_rows])
    return _smooth_values(_compute_mahalanobis(scores - lagged @ weights, train_rows))


def _score_nearest_row(values: FloatArray, train_rows: int) -> FloatArray:
    """Return the smoothed distance to the nearest training row."""
    scores = _standardize_values(values, train_rows).astype(np.float32)
    history = scores[:train_rows]
    norms = (history**2).sum(1)
    blocks = np.array_split(scores, len(scores) // 512 + 1)
    squares = np.concatenate([(norms - 2 * block @ history.T).min(1) for block in blocks])
    return _smooth_values(np.sqrt(np.maximum(squares + (scores**2).sum(1), 0)))


BASELINES: dict[str, Callable[[FloatArray, int], FloatArray]] = {
    "Mahalanobis distance of the smoothed level": _score_level_distance,
    "smoothed Mahalanobis distance of a linear residual": _score_residual_distance,
    "smoothed distance to the nearest history row": _score_nearest_row,
}
