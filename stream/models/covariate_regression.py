"""Estimates each channel from the known-future channels, by a regression within its own window.

The fit uses no stored parameters, so it follows each device and works from its first rows. The
pretrained CARD takes the estimate as one more template, and trusts it as far as it has matched.
So that the match is a fair one, the estimate of past rows is cross-validated.
"""

from functools import cache

import numpy as np
from scipy.signal import lfilter

from stream.batches.base import BoolArray, Float32Array, FloatArray
from stream.batches.channel_schema import ChannelSchema
from stream.config import Config
from stream.models.forecasters.card.features import RECENT_ROWS
from stream.models.forecasters.card.pretrained import choose_periods
from stream.models.forecasters.card.quantile_head import count_leads

#: Each covariate's effect is piecewise linear between this many knots over its range.
_KNOT_COUNT = 9
#: Penalties on an effect's bends, in rows of evidence: for a free curve, and a nearly straight one.
_CURVE_PENALTY, _LINE_PENALTY = 0.2, 100.0
#: The penalty on its slopes, relative to that.
_SLOPE_SHARE = 0.1
_FOLD_COUNT, _MIN_FITTED_ROWS, _REWEIGHTING_COUNT = 8, 24, 3
#: The earlier cycles whose mean is subtracted, when deviations from the usual cycle are regressed.
_CYCLE_COUNT = 7
#: An estimate is given only if its error is below this share of the error without covariates.
_MAX_ERROR_RATIO = 0.85
#: Values within this share of the window's range from its minimum may be those of a stopped
#: machine, and have this weight in the curve that a gain is applied to.
_FLOOR_TOLERANCE, _FLOOR_WEIGHT = 0.01, 0.02
#: The gain's memory from row to row, its prior in squared ranges, and the lead it is evaluated at.
_GAIN_DECAY, _GAIN_PRIOR, _GAIN_JUDGED_LEAD = 0.6, 3e-4, 8


def _build_basis(covariates: FloatArray, past_rows: int) -> FloatArray:
    """Return [feature, row]: each covariate's interpolation weights between its knots."""
    past = covariates[:, :past_rows]
    low, high = np.nanmin(past, axis=1, keepdims=True), np.nanmax(past, axis=1, keepdims=True)
    # Beyond the range that the window has seen, an effect stays at its last value.
    position = np.clip((covariates - low) / np.maximum(high - low, 1e-30), 0, 1) * (_KNOT_COUNT - 1)
    weights = np.maximum(1 - np.abs(position[:, None] - np.arange(_KNOT_COUNT)[:, None]), 0)
    return np.concatenate(weights)


@cache
def _build_penalty(covariate_count: int) -> FloatArray:
    slopes, bends = (np.diff(np.eye(_KNOT_COUNT), order, axis=0) for order in (1, 2))
    penalty = bends.T @ bends + _SLOPE_SHARE * slopes.T @ slopes + 1e-6 * np.eye(_KNOT_COUNT)
    return np.kron(np.eye(covariate_count), penalty).astype(np.float64)


def _average_cycles(series: FloatArray, past_rows: int, period: int) -> FloatArray:
    """Return, for each row of [series, row], the mean of the past rows at its phase before it."""
    row = np.arange(series.shape[1])
    newest = row - period * np.maximum((row - past_rows) // period + 1, 1)
    index = newest - period * np.arange(min(_CYCLE_COUNT, past_rows // period + 1))[:, None]
    values = np.where(index >= 0, series[:, index.clip(0)], np.nan)
    counts = np.isfinite(values).sum(axis=1)
    return np.nansum(values, axis=1) / np.where(counts, counts, np.nan)


def _fit_robustly(
    basis: FloatArray, targets: FloatArray, penalty: float, row_weights: FloatArray | float = 1.0
) -> FloatArray:
    """Return the fit of `targets` [channel, past row] over all rows of `basis` [feature, row].

    A past row's value comes from a fit without its block of rows.
    """
    past_rows, is_complete = targets.shape[1], np.isfinite(basis).all(axis=0)
    mask = np.isfinite(targets) & is_complete[:past_rows]
    basis, values = np.nan_to_num(basis), np.where(mask, targets, 0)
    past, weights = basis[:, :past_rows], mask * np.asarray(row_weights)
    ridge = penalty * _build_penalty(len(basis) // _KNOT_COUNT)
    for iteration in range(_REWEIGHTING_COUNT + 1):
        weighted = past * weights[:, None]
        gram, moments = weighted @ past.T + ridge, weighted @ values[..., None]
        fit = np.linalg.solve(gram, moments)[..., 0] @ basis
        if iteration < _REWEIGHTING_COUNT:
            errors = np.abs(values - fit[:, :past_rows]) * mask
            unit = (errors * weights).sum(1) / np.maximum(weights.sum(1), 1e-30) + 1e-30
            weights = mask * row_weights / (1 + np.square(errors / (2 * unit[:, None])))
    first_row = int(mask.any(axis=0).argmax())
    bounds = np.linspace(first_row, past_rows, _FOLD_COUNT + 1).astype(int)
    for rows in map(slice, bounds[:-1], bounds[1:], strict=True):
        part = weighted[..., rows]
        system = gram - part @ past[:, rows].T, moments - part @ values[:, rows, None]
        fit[:, rows] = np.linalg.solve(*system)[..., 0] @ past[:, rows]
    is_fitted = mask.sum(axis=1, keepdims=True) >= _MIN_FITTED_ROWS
    return np.where(is_complete & is_fitted, fit, np.nan)


def _fit_with_gain(basis: FloatArray, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Fit the curve of a running machine, and scale it by the share that it currently delivers.

    An outage or a derating then persists into the forecast. Return that fit, and the same with
    each gain `_GAIN_JUDGED_LEAD` rows old, whose errors are comparable with the other models'.
    """
    past_rows, floor = targets.shape[1], np.fmin.reduce(targets, axis=1, keepdims=True)
    span = np.fmax.reduce(targets, axis=1, keepdims=True) - floor + 1e-30
    heights = (targets - floor) / span
    row_weights = np.where(heights < _FLOOR_TOLERANCE, _FLOOR_WEIGHT, 1)
    curve = np.maximum(_fit_robustly(basis, heights, _CURVE_PENALTY, row_weights), 0)
    past = np.where(np.isnan(heights), np.nan, curve[:, :past_rows])
    products, squares = lfilter([1], [1, -_GAIN_DECAY], np.nan_to_num([past * heights, past**2]))
    gain = np.minimum((products + _GAIN_PRIOR) / (squares + _GAIN_PRIOR), 1.1)
    row = np.arange(curve.shape[1])
    current, delayed = (
        floor + span * curve * gain[:, (row - age).clip(0, past_rows - 1)]
        for age in (1, _GAIN_JUDGED_LEAD)
    )
    return current, delayed


def _compute_errors(candidates: FloatArray, targets: FloatArray) -> FloatArray:
    """Return each candidate's mean absolute error [candidate, channel]; infinite if it has none."""
    errors = np.abs(candidates[..., : targets.shape[1]] - targets)
    counts = np.isfinite(errors).sum(axis=2)
    return np.where(counts, np.nansum(errors, axis=2) / np.maximum(counts, 1), np.inf)


class CovariateRegression:
    """Picks among additive models of a channel: plain, with a gain, or of its cycle's deviation."""

    def __init__(self, config: Config) -> None:
        schema = ChannelSchema.from_config(config)
        self._channels, self._lead_count = schema.known_future, count_leads(config.forecast.horizon)
        self._period, _ = choose_periods(config.step_ms)
        self._turns = schema.periods[self._channels]

    def estimate_channels(self, windows: Float32Array, future: Float32Array) -> Float32Array | None:
        """Return [window, channel, row] for the newest `RECENT_ROWS` rows and the network's leads.

        `future` [window, known-future channel, lead] continues `windows`, relative to the same
        levels. The result is NaN where nothing is known, and None without known-future channels.
        """
        if not len(self._channels):
            return None
        shape = (*windows.shape[:2], RECENT_ROWS + self._lead_count)
        estimates = np.full(shape, np.nan, np.float32)
        row_count = min(RECENT_ROWS, windows.shape[2]) + future.shape[2]
        end = RECENT_ROWS + future.shape[2]
        targets = np.delete(np.arange(windows.shape[1]), self._channels)
        for index, covariates in enumerate(self._collect_covariates(windows, future)):
            if (is_used := _select_covariates(covariates, windows.shape[2])).any():
                fit = self._fit_window(windows[index, targets].astype(float), covariates[is_used])
                estimates[index, targets, end - row_count : end] = fit[:, -row_count:]
        return estimates

    def _collect_covariates(self, past: Float32Array, future: Float32Array) -> FloatArray:
        """Return [window, covariate, row]. An angle enters as its cosine and its sine."""
        series = np.concatenate([past[:, self._channels], future], axis=2).astype(np.float64)
        is_circular = self._turns > 0
        angles = series[:, is_circular] * (2 * np.pi / self._turns[is_circular, None])
        series[:, is_circular] = np.cos(angles)
        return np.concatenate([series, np.sin(angles)], axis=1)

    def _fit_window(self, targets: FloatArray, covariates: FloatArray) -> FloatArray:
        """Return the best fit of `targets` [channel, row], over all rows of `covariates`."""
        past_rows, lead_count = targets.shape[1], covariates.shape[1] - targets.shape[1]
        basis = _build_basis(covariates, past_rows)
        cycle_mean = _average_cycles(
            np.pad(targets, ((0, 0), (0, lead_count))), past_rows, self._period
        )
        basis_change = basis - _average_cycles(basis, past_rows, self._period)
        change = _fit_robustly(basis_change, targets - cycle_mean[:, :past_rows], _LINE_PENALTY)
        plain_fits = _fit_robustly(basis, targets, _CURVE_PENALTY), cycle_mean + change
        fits, validation_fits = (np.stack([*plain_fits, x]) for x in _fit_with_gain(basis, targets))
        errors = _compute_errors(validation_fits, targets)
        is_useful = (
            errors.min(axis=0) < _MAX_ERROR_RATIO * _compute_errors(cycle_mean[None], targets)[0]
        )
        best = fits[errors.argmin(axis=0), np.arange(len(targets))]
        return np.where(is_useful[:, None], best, np.nan)


def _select_covariates(covariates: FloatArray, past_rows: int) -> BoolArray:
    """Leave out those that are mostly unknown ahead, which would take the others with them."""
    is_known = np.isfinite(covariates)
    ahead_counts = is_known[:, past_rows:].sum(axis=1)
    has_history = is_known[:, :past_rows].sum(axis=1) >= _MIN_FITTED_ROWS
    return (2 * ahead_counts > ahead_counts.max()) & has_history
