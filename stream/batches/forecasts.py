"""Forecasts, and earlier forecasts aligned with the rows that they predicted."""

from dataclasses import dataclass

from stream.batches.base import ColumnBatch, FloatArray, IntArray, NameArray

#: The fraction of targets that a prediction interval should contain.
TARGET_COVERAGE = 0.9


def get_tracked_leads(horizon: int) -> list[int]:
    """Return the leads whose errors are measured live: 1, `horizon` and up to two between."""
    return sorted({1, round(horizon ** (1 / 2)), round(horizon ** (4 / 5)), horizon})


@dataclass(frozen=True)
class Forecasts(ColumnBatch):
    """Forecasts in the user's units. A channel with no recent reading is NaN."""

    device: NameArray
    #: The time of the last observed row. Lead l predicts the time `origin + l * step`.
    origin: IntArray
    #: The name of the network that contributed, or None if only non-neural members did.
    network: NameArray
    #: [forecast, channel, lead]
    value: FloatArray
    lower: FloatArray
    upper: FloatArray


@dataclass(frozen=True)
class AlignedForecasts(ColumnBatch):
    """For each row, the stored earlier forecasts of it, at the leads of `get_tracked_leads`.

    Arrays are [row, tracked lead, channel], in the units of `Rows.values`. `forecast` is NaN where
    none was stored for the row, or the row has no value.
    """

    forecast: FloatArray
    lower: FloatArray
    upper: FloatArray
    #: The last value observed at the forecast's origin.
    naive: FloatArray
    #: [row, channel]: the device's running deviation, which normalizes errors across channels.
    scale: FloatArray
