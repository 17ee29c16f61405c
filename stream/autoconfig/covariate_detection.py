"""Finds the channels that measure a machine's environment, as candidates for `input_only`."""

import re

import numpy as np
import polars as pl

from stream.batches.base import FloatArray
from stream.sources.channel_inference import InferredSetting, split_name_words
from stream.sources.table import ReadingTable

_ENVIRONMENT_NAME = re.compile(
    r"\bwind(?:speed|dir\w*)?\b|\b(?:ambient|amb|outdoor|outside|weather|oat)(?:temp\w*)?\b"
    r"|irradia|insolation|solar rad|\b(?:ghi|dni|poa|rain|rainfall|precipitation|theoretical)\b"
)
_MIN_CORRELATION, _MIN_ROW_COUNT, _MAX_ROW_COUNT = 0.3, 30, 20_000


def find_covariates(table: ReadingTable) -> dict[str, InferredSetting]:
    """Return `input_only` for the channels with such names, if the table has other channels.

    The settings are confident if one of these channels correlates with one of the others.
    """
    names = table.config.channel_names
    is_covariate = np.array([bool(_ENVIRONMENT_NAME.search(split_name_words(n))) for n in names])
    if is_covariate.all() or not is_covariate.any():
        return {}
    lines = table[table.device == np.bincount(table.device).argmax()][-_MAX_ROW_COUNT:]
    step_index = pl.Series("step", np.rint(lines.time / table.config.step_ms))
    rows = pl.DataFrame(lines.values, nan_to_null=True, orient="row").group_by(step_index).mean()
    # Ranks are robust to sentinels and to a nonlinear response, such as a power curve.
    ranks = rows.select(pl.nth(range(1, len(names) + 1)).rank()).to_numpy().astype(float)
    has_effect = any(
        abs(_compute_correlation(covariate, target)) >= _MIN_CORRELATION
        for covariate in ranks.T[is_covariate]
        for target in ranks.T[~is_covariate]
    )
    reason = "its name suggests an external condition, which is no fault of the device"
    setting = InferredSetting("input_only", True, reason, is_confident=has_effect)
    return {name: setting for name, flag in zip(names, is_covariate, strict=True) if flag}


def _compute_correlation(first: FloatArray, second: FloatArray) -> float:
    """Return Pearson's correlation over the rows with both values, or 0 if it is undefined."""
    pairs = np.stack([first, second])[:, ~np.isnan(first + second)]
    is_defined = pairs.shape[1] >= _MIN_ROW_COUNT and np.ptp(pairs, axis=1).all()
    return float(np.corrcoef(pairs[0], pairs[1])[0, 1]) if is_defined else 0.0
