"""The last-value forecaster: after a sudden change, it is often the only accurate member."""

import numpy as np

from stream.batches.base import Float32Array, IntArray
from stream.models.forecasters.seasonal import SeasonalForecaster
from stream.models.member import MemberForecaster


class LastValueForecaster(MemberForecaster):
    name = "last_value"
    prior_weight = 0.3

    @property
    def is_enabled(self) -> bool:
        """It has no setting: it is part of every blend of the seasonal member with another."""
        members = self._config.forecast.members
        return SeasonalForecaster.name in members and len(members) > 1

    def predict(self, windows: Float32Array, first_observed: IntArray) -> Float32Array:
        return np.zeros((*windows.shape[:2], self._config.forecast.horizon), np.float32)
