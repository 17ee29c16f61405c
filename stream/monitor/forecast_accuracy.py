"""Sums of forecast errors by tracked lead and channel, updated as targets arrive."""

from typing import NamedTuple

import numpy as np

from stream.batches.base import FloatArray
from stream.batches.forecasts import get_tracked_leads
from stream.batches.results import ScoredBatch
from stream.config import Config
from stream.jit import kernel

#: Time constant of the recent sums, in rows per device.
_RECENT_MEMORY_ROWS = 500
#: Larger magnitudes are skipped, like NaN, because one overflow would corrupt a sum permanently.
MAX_SUMMAND = 1e100


class ErrorSums(NamedTuple):
    """Each field is [lead, channel]. Scaled errors are divided by `AlignedForecasts.scale`."""

    target_count: FloatArray
    absolute_error: FloatArray
    squared_error: FloatArray
    scaled_error: FloatArray
    naive_scaled_error: FloatArray
    #: Targets whose forecast had a band, and those of them that were inside it.
    banded_count: FloatArray
    covered_count: FloatArray

    def compute_metrics(self) -> dict[str, FloatArray]:
        """Return `mae`, `rmse`, `skill` and `coverage`, each NaN where its denominator is 0."""
        with np.errstate(all="ignore"):
            skill = 1 - self.scaled_error / self.naive_scaled_error
            return {
                "mae": self.absolute_error / self.target_count,
                "rmse": np.sqrt(self.squared_error / self.target_count),
                "skill": np.where(self.naive_scaled_error > 0, skill, np.nan),
                "coverage": self.covered_count / self.banded_count,
            }


@kernel
def _add_errors(
    sums: ErrorSums, values: FloatArray, forecast: FloatArray, lower: FloatArray,
    upper: FloatArray, naive: FloatArray, scale: FloatArray,
) -> None:  # fmt: skip
    for row in range(forecast.shape[0]):
        for lead in range(forecast.shape[1]):
            for channel in range(forecast.shape[2]):
                value = values[row, channel]
                error = abs(value - forecast[row, lead, channel])
                if not error < MAX_SUMMAND:
                    continue
                sums.target_count[lead, channel] += 1
                sums.absolute_error[lead, channel] += error
                sums.squared_error[lead, channel] += error * error
                weight = 1 / scale[row, channel]
                naive_error = abs(value - naive[row, lead, channel])
                if (error + naive_error) * weight < MAX_SUMMAND:
                    sums.scaled_error[lead, channel] += error * weight
                    sums.naive_scaled_error[lead, channel] += naive_error * weight
                low, high = lower[row, lead, channel], upper[row, lead, channel]
                sums.banded_count[lead, channel] += low <= high
                sums.covered_count[lead, channel] += (low <= value) & (value <= high)


class AccuracyTracker:
    """Accumulates `ErrorSums` over all devices."""

    def __init__(self, config: Config) -> None:
        self.leads = get_tracked_leads(config.forecast.horizon)
        shape = (len(ErrorSums._fields), len(self.leads), len(config.channel_names))
        #: The fields of `ErrorSums`, stacked: cumulative, and with exponential decay.
        self.total_sums, self.recent_sums = np.zeros(shape), np.zeros(shape)

    def observe_batch(self, batch: ScoredBatch, device_count: int) -> None:
        batch_sums, aligned = np.zeros_like(self.total_sums), batch.aligned_forecasts
        _add_errors(
            ErrorSums(*batch_sums), batch.rows.values, aligned.forecast, aligned.lower,
            aligned.upper, aligned.naive, aligned.scale,
        )  # fmt: skip
        self.total_sums += batch_sums
        self.recent_sums *= np.exp(-len(batch.rows) / (_RECENT_MEMORY_ROWS * max(device_count, 1)))
        self.recent_sums += batch_sums
