"""The linear forecaster: one ridge regression from a long window to the horizon, for all channels.

It is fitted from running sums. Before a window is added to them, it is forecast by the solution
for each penalty and by the serving coefficients. Those out-of-sample errors select the penalty,
and decide whether to replace the serving coefficients.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve

from stream.batches.base import Float32Array, IntArray
from stream.config import Config
from stream.models.dataset import WindowDataset, subsample_origins
from stream.models.imputation import fill_gaps
from stream.models.member import MemberForecaster

if TYPE_CHECKING:
    from stream.models.version import ModelMetadata, ModelVersion

#: Series per matrix product. A fixed shape makes a result independent of the rest of its batch.
_BLOCK_SIZE = 48
#: Ridge penalties. Zero coefficients give the last-value forecast.
_PENALTIES = (20.0, 500.0, 6_000.0, 60_000.0)
_SUM_HALF_LIFE_STEPS, _ERROR_HALF_LIFE_STEPS = 8_000, 3_000
#: The maximum number of series that an update uses per step that it covers, and per chunk.
_MAX_SERIES_PER_STEP, _MAX_SERIES_PER_CHUNK = 16, 4096
_MIN_CONTEXT_ROWS, _MIN_WEIGHTING_ERROR = 8, 0.05
#: The errors must cover this many steps before the serving coefficients can be replaced.
_MIN_EVALUATION_STEPS = 256


def predict_linear(windows: Float32Array, coefficients: Float32Array) -> Float32Array:
    """Return [window, channel, lead]: the newest rows times `coefficients` [row, lead]."""
    lookback, horizon = coefficients.shape
    series = windows.reshape(-1, windows.shape[2])[:, -lookback:]
    blocked_count = len(series) - len(series) % _BLOCK_SIZE
    last_block = np.zeros((_BLOCK_SIZE, lookback), np.float32)
    last_block[: len(series) - blocked_count] = series[blocked_count:]
    output = np.empty((blocked_count // _BLOCK_SIZE + 1, _BLOCK_SIZE, horizon), np.float32)
    np.matmul(
        series[:blocked_count].reshape(-1, _BLOCK_SIZE, lookback), coefficients, out=output[:-1]
    )
    np.matmul(last_block, coefficients, out=output[-1])
    return output.reshape(-1, horizon)[: len(series)].reshape(*windows.shape[:2], horizon)


class LinearForecaster(MemberForecaster):
    """Its parameters are the coefficients [row, lead]."""

    name = "linear"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        lookback, horizon = self._lookback, self._horizon = (
            config.forecast.lookback,
            config.forecast.horizon,
        )
        # The exponentially weighted normal equations. Their pages stay untouched while serving.
        self._gram_matrix = np.zeros((lookback, lookback))
        self._cross_products = np.zeros((lookback, horizon))
        self._solutions = np.zeros((len(_PENALTIES), lookback, horizon), np.float32)
        #: One for each penalty, followed by that of the serving coefficients.
        self._errors = np.zeros(len(_PENALTIES) + 1)
        #: The number of steps that `_errors` cover.
        self._step_count = np.zeros(1, np.int64)

    @staticmethod
    def get_parameter_shape(metadata: ModelMetadata) -> tuple[int, ...]:
        return metadata.lookback, metadata.horizon

    def predict(self, windows: Float32Array, first_observed: IntArray) -> Float32Array | None:
        return (
            predict_linear(windows, self._version.member_parameters[self.name])
            if self._version
            else None
        )

    def fit(self, dataset: WindowDataset, version: ModelVersion) -> ModelVersion:
        """Add the data in four consecutive parts, so that the later ones select the penalty."""
        for array in self.export_arrays().values():
            array.fill(0)
        quarter_lengths = dataset.lengths // 4
        for remaining_count in (3, 2, 1, 0):
            prefix = dataset.drop_newest_rows(remaining_count * quarter_lengths)
            new_row_counts = prefix.lengths if remaining_count == 3 else quarter_lengths
            self._add_windows(prefix, new_row_counts, version.scale, self._get_best_solution())
        return version.with_member_parameters(self.name, self._get_best_solution())

    def fit_incrementally(
        self, dataset: WindowDataset, new_row_counts: IntArray, version: ModelVersion
    ) -> ModelVersion:
        self._add_windows(
            dataset, new_row_counts, version.scale, version.member_parameters[self.name]
        )
        has_enough_steps = self._step_count[0] >= _MIN_EVALUATION_STEPS + self._horizon
        if has_enough_steps and self._errors[:-1].min() < 1.02 * self._errors[-1]:
            return version.with_member_parameters(self.name, self._get_best_solution())
        return version

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "linear.gram_matrix": self._gram_matrix,
            "linear.cross_products": self._cross_products,
            "linear.solutions": self._solutions,
            "linear.errors": self._errors,
            "linear.step_count": self._step_count,
        }

    def restore_arrays(self, arrays: dict[str, NDArray[Any]]) -> None:
        """Sums that were stored with another lookback or horizon are ignored."""
        if all(arrays[name].shape == array.shape for name, array in self.export_arrays().items()):
            for name, array in self.export_arrays().items():
                array[...] = arrays[name]

    def _get_best_solution(self) -> Float32Array:
        """Return the solution with the lowest error. Ties go to the largest penalty."""
        return self._solutions[len(_PENALTIES) - 1 - int(self._errors[-2::-1].argmin())].copy()

    def _add_windows(
        self,
        dataset: WindowDataset,
        new_row_counts: IntArray,
        scale: Float32Array,
        serving_coefficients: Float32Array,
    ) -> None:
        """Learn from the windows whose last target is among each segment's new rows."""
        origins = dataset.find_origins(
            _MIN_CONTEXT_ROWS, self._horizon, new_row_counts + self._horizon - 1
        )
        if not len(origins):
            return
        step_count = int(new_row_counts.max())
        self._step_count += step_count
        max_series_count = max(_MAX_SERIES_PER_STEP * step_count, _MAX_SERIES_PER_CHUNK)
        origins = subsample_origins(origins, max_series_count // len(scale) + 1)
        for sums in (self._gram_matrix, self._cross_products):
            sums *= 0.5 ** (step_count / _SUM_HALF_LIFE_STEPS)
        self._errors *= 0.5 ** (step_count / _ERROR_HALF_LIFE_STEPS)
        candidates = np.concatenate([*self._solutions, serving_coefficients], axis=1)
        chunk_size = _MAX_SERIES_PER_CHUNK // len(scale) + 1
        for start in range(0, len(origins), chunk_size):
            x, y = self._extract_series(dataset, origins[start : start + chunk_size], scale)
            forecasts = (x @ candidates).reshape(len(x), len(self._errors), self._horizon)
            # A missing target is replaced by the serving forecast, so it causes no change.
            is_missing = np.isnan(y)
            errors = np.abs(np.where(is_missing[:, None], 0, forecasts - y[:, None])).mean(axis=2)
            self._errors += errors.sum(axis=0)
            # Down-weighting series with large errors approximates an absolute-error loss.
            weight = 1 / np.sqrt(errors[:, -1:] + _MIN_WEIGHTING_ERROR)
            inputs, targets = weight * x, weight * np.where(is_missing, forecasts[:, -1], y)
            self._gram_matrix += inputs.T @ inputs
            self._cross_products += inputs.T @ targets
        self._solutions = np.stack([self._solve_system(penalty) for penalty in _PENALTIES])

    def _extract_series(
        self, dataset: WindowDataset, origins: IntArray, scale: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        """Return inputs and targets in units of `scale`, or larger ones if they would dominate."""
        windows = dataset.extract_windows(origins, self._lookback, self._horizon)
        x, y = np.ascontiguousarray(windows[..., : self._lookback]), windows[..., self._lookback :]
        _, deviation = fill_gaps(x)
        is_usable = (deviation > 0) & (np.isnan(y).mean(axis=2) <= 0.5)
        target_unit = np.fmax.reduce(np.abs(y), axis=2) / 10
        unit = np.maximum(np.maximum(deviation / 2, scale), target_unit)[is_usable, None]
        return x[is_usable] / unit, y[is_usable] / unit

    def _solve_system(self, penalty: float) -> Float32Array:
        """Return the ridge solution, with a penalty that grows with the square root of the lag."""
        lag_penalties = penalty * np.sqrt(np.arange(self._lookback, 0, -1) / 32)
        system = self._gram_matrix + np.diag(lag_penalties + 1e-6 * self._gram_matrix.diagonal())
        return solve(system, self._cross_products, assume_a="pos", check_finite=False).astype(
            np.float32
        )
