"""The seasonal forecaster: a weighted mean of the last cycles, plus a decaying current offset."""

from collections import Counter
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from stream.batches.base import Float32Array, IntArray
from stream.config import Config
from stream.config.base import DAY, WEEK
from stream.jit import kernel
from stream.models.architecture import get_max_lookback
from stream.models.dataset import WindowDataset, subsample_origins
from stream.models.forecasters.linear import LinearForecaster, predict_linear
from stream.models.imputation import fill_gaps
from stream.models.member import MemberForecaster
from stream.models.period_detection import find_periods

if TYPE_CHECKING:
    from stream.models.version import ModelMetadata, ModelVersion

#: The maximum number of averaged cycles, and each cycle's weight relative to the next newer one.
_MAX_CYCLE_COUNT, _CYCLE_DECAY = 21, 0.85
_CANDIDATE_PERSISTENCES = (1.0, 0.99, 0.97, 0.9, 0.6)
#: Periods are detected in this many of the longest segments, and evaluated on this many values.
_MAX_SEARCHED_SEGMENTS, _MAX_EVALUATED_VALUES = 4, 2**22


@kernel
def _average_cycles(
    windows: Float32Array,
    first_observed: IntArray,
    periods: IntArray,
    offset_decay: Float32Array,
    output: Float32Array,
) -> None:
    length, horizon = windows.shape[2], output.shape[2]
    for window in range(windows.shape[0]):
        for channel in range(windows.shape[1]):
            series, forecast = windows[window, channel], output[window, channel]
            period, max_lag = periods[channel], length - 1 - first_observed[window, channel]
            cycle_count = min(max_lag // period, _MAX_CYCLE_COUNT) if period else 0
            forecast[:] = 0
            if cycle_count <= 0:
                continue
            mean_at_origin = np.float32(0)
            weight = np.float32((1 - _CYCLE_DECAY) / (1 - _CYCLE_DECAY**cycle_count))
            for cycle in range(1, cycle_count + 1):
                lagged = series[length - cycle * period :]
                mean_at_origin += weight * series[length - 1 - cycle * period]
                for lead in range(min(period, horizon)):
                    forecast[lead] += weight * lagged[lead]
                weight *= np.float32(_CYCLE_DECAY)
            for lead in range(period, horizon):
                forecast[lead] = forecast[lead - period]
            for lead in range(horizon):
                forecast[lead] -= mean_at_origin * offset_decay[channel, lead]


def predict_seasonal(
    windows: Float32Array, first_observed: IntArray, periods: IntArray, offset_decay: Float32Array
) -> Float32Array:
    """Return each channel's mean cycle, plus the newest row's offset from it times `offset_decay`.

    With a period of 0, or less than one observed cycle, the forecast is the last value.
    """
    output = np.empty((*windows.shape[:2], offset_decay.shape[1]), np.float32)
    _average_cycles(windows, first_observed, periods, offset_decay, output)
    return output


def compute_offset_decay(persistence: Float32Array, horizon: int) -> Float32Array:
    """Return `persistence ** lead` as [channel, lead]."""
    decay = persistence.astype(np.float64)[:, None] ** np.arange(1, horizon + 1)
    return np.where(decay > 1e-9, decay, 0).astype(np.float32)


def _list_candidate_periods(dataset: WindowDataset, lookback: int) -> list[int]:
    """Return periods below `lookback`. 0 gives the last value, and 1 reverts to the recent mean."""
    counts, step_ms = Counter[int](), dataset.step_ms
    for index in np.argsort(-dataset.lengths, kind="stable")[:_MAX_SEARCHED_SEGMENTS].tolist():
        if dataset.lengths[index]:
            counts.update(find_periods(dataset.to_dense_array(index, 20 * lookback), step_ms))
    calendar_periods = [duration // step_ms for duration in (DAY, WEEK) if duration % step_ms == 0]
    periods = [0, 1, *(period for period, _ in counts.most_common(3)), *calendar_periods]
    return [period for period in dict.fromkeys(periods) if period < lookback]


class SeasonalForecaster(MemberForecaster):
    """Its parameters are each channel's persistence: the fraction of an offset kept per row.

    The periods are in the version's metadata, which users see.
    """

    name = "seasonal"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Without a model version, the period is one day.
        self._periods = np.full(
            len(config.channel_names), 0 if DAY % config.step_ms else DAY // config.step_ms
        )
        self._offset_decay = self._compute_uniform_decay(0.95)

    def _compute_uniform_decay(self, persistence: float) -> Float32Array:
        by_channel = np.full(len(self._periods), persistence, np.float32)
        return compute_offset_decay(by_channel, self._config.forecast.horizon)

    @staticmethod
    def get_parameter_shape(metadata: ModelMetadata) -> tuple[int, ...]:
        return (len(metadata.channels),)

    def activate_version(self, version: ModelVersion) -> None:
        self._periods = np.array(version.metadata.periods)
        self._offset_decay = compute_offset_decay(
            version.member_parameters[self.name], version.metadata.horizon
        )

    def predict(self, windows: Float32Array, first_observed: IntArray) -> Float32Array:
        return predict_seasonal(windows, first_observed, self._periods, self._offset_decay)

    def fit(self, dataset: WindowDataset, version: ModelVersion) -> ModelVersion:
        """Select each channel's period and persistence by their error in a blend with
        the linear member.
        """
        lookback, horizon = get_max_lookback(self._config), self._config.forecast.horizon
        channel_count = len(self._periods)
        max_count = min(
            max(_MAX_EVALUATED_VALUES // channel_count // (lookback + horizon), 32), 400
        )
        origins = subsample_origins(dataset.select_origins(lookback, horizon), max_count)
        windows = dataset.extract_windows(origins, lookback, horizon)
        inputs, targets = np.ascontiguousarray(windows[..., :lookback]), windows[..., lookback:]
        first_observed, _ = fill_gaps(inputs)
        choices = list(product(_list_candidate_periods(dataset, lookback), _CANDIDATE_PERSISTENCES))
        linear = predict_linear(inputs, version.member_parameters[LinearForecaster.name])
        errors = []
        for period, persistence in choices:
            decay = self._compute_uniform_decay(persistence)
            forecast = predict_seasonal(
                inputs, first_observed, np.full(channel_count, period), decay
            )
            # A long period has few repetitions in the window, so it must win by more than chance.
            penalty = 1 + 0.1 * period / lookback
            error = np.abs((forecast + linear) / 2 - targets) ** 1.5
            errors.append(penalty * np.nansum(error, axis=(0, 2)))
        periods, persistences = zip(*(choices[i] for i in np.argmin(errors, axis=0)), strict=True)
        return version.with_metadata(periods=periods).with_member_parameters(
            self.name, np.array(persistences, np.float32)
        )
