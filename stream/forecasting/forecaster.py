"""Runs the serving version's networks and members on a batch of windows, and blends them."""

import logging
from typing import NamedTuple

import numpy as np

from stream.batches.base import Float32Array, FloatArray, IntArray, NameArray
from stream.batches.channel_schema import ChannelSchema
from stream.batches.forecasts import AlignedForecasts, Forecasts
from stream.batches.readings import Rows
from stream.batches.windows import Windows
from stream.config import Config
from stream.forecasting.ensemble import Ensemble
from stream.forecasting.ensemble_batch import NETWORK_MEMBER, BlendedForecasts
from stream.forecasting.holiday_effects import HolidayAdjuster
from stream.forecasting.rolling_forecast import ForecastOrigins, RollingForecast
from stream.forecasting.value_bounds import BoundTracker
from stream.models.architecture import (
    choose_architecture,
    get_max_lookback,
    uses_pretrained_network,
)
from stream.models.base import VECTOR_LANE_COUNT
from stream.models.covariate_regression import CovariateRegression
from stream.models.forecasters.card.pretrained import load_pretrained_weights
from stream.models.forecasters.members import FALLBACK_MEMBER, create_members
from stream.models.forecasters.networks import DEFAULT_NETWORK
from stream.models.imputation import fill_gaps, mask_spikes
from stream.models.predictor import BatchPredictor, get_predictor
from stream.models.version import ModelVersion
from stream.state.store import StateStore

_logger = logging.getLogger(__name__)
#: The maximum number of values in the windows and forecasts of a batch. It bounds memory use.
_MAX_BATCH_VALUES = 2**22


class _ServingNetwork(NamedTuple):
    predictor: BatchPredictor
    weights: Float32Array


class _NetworkForecast(NamedTuple):
    """What the networks contribute to the forecasts that are due."""

    #: [forecast, channel, lead], relative to the level. NaN where no network has enough rows.
    median: Float32Array
    #: [side, forecast, channel, lead]: the pretrained CARD's lower and upper widths.
    quantile_widths: Float32Array | None
    #: [forecast]: the network's kind, or None.
    kinds: NameArray


class Forecaster:
    """The pipeline's forecasting stage. Until a version has a CARD, the packaged one serves."""

    def __init__(self, config: Config, store: StateStore) -> None:
        self._config, self._ensemble = config, Ensemble(config, store)
        #: The length of the windows that `forecast_rows` requires.
        self.lookback = get_max_lookback(config)
        self._members, self._schema = create_members(config), ChannelSchema.from_config(config)
        self._rolling_forecast = RollingForecast(config, store)
        self._bound_tracker = BoundTracker(config, store)
        self._holiday_adjuster = HolidayAdjuster(config)
        self._regression = CovariateRegression(config)
        #: By kind, the serving networks.
        self._networks = self._select_networks(None)
        values_per_row = len(config.channel_names) * (self.lookback + 12 * config.forecast.horizon)
        #: The maximum number of rows for one call of `forecast_rows`.
        self.max_batch_rows = VECTOR_LANE_COUNT * max(
            _MAX_BATCH_VALUES // values_per_row // VECTOR_LANE_COUNT, 1
        )

    def activate_version(self, version: ModelVersion) -> None:
        networks = self._select_networks(version)
        if networks.keys() != self._networks.keys():
            _logger.info("Model %s forecasts with %s.", version.id, version.network or "no network")
        self._networks = networks
        for member in self._members.values():
            member.activate_version(version)

    def precompile_networks(self, version: ModelVersion | None, row_count: int) -> None:
        """Compile each network of `version` now, if that saves time over `row_count` rows."""
        for predictor, _ in self._select_networks(version).values():
            is_rolling = predictor.architecture.pretrained
            stride = (
                self._rolling_forecast.pass_interval if is_rolling else self._config.forecast.every
            )
            predictor.prepare_for_windows(row_count // stride)

    def forecast_rows(
        self, rows: Rows, windows: Windows, known_future: FloatArray
    ) -> tuple[Forecasts, AlignedForecasts]:
        """Return the due forecasts, and earlier forecasts of `rows`.

        `known_future` is [forecast, known-future channel, lead], with NaN for unknown values.
        """
        is_due = windows.forecast_due
        bounds = self._bound_tracker.update_bounds(rows, windows)
        holidays = self._holiday_adjuster.remove_effects(windows.long, rows.time[is_due])
        moments = mask_spikes(windows.long)
        origins = ForecastOrigins(
            rows.slot[is_due],
            rows.time[is_due],
            windows.level[is_due] - holidays.at_origin if holidays else windows.level[is_due],
            moments.deviation,
            windows.long,
        )
        network = self._run_networks(origins, windows.elapsed_steps, known_future)
        first_observed, deviation = fill_gaps(windows.long, moments)
        forecasts = self._run_members(
            windows.long, first_observed, network.median if network else None
        )
        if network:
            forecasts[NETWORK_MEMBER] = network.median
        if holidays:
            forecasts = {name: values + holidays.by_lead for name, values in forecasts.items()}
        blended, aligned = self._ensemble.blend_forecasts(
            rows,
            windows,
            forecasts,
            network.quantile_widths if network else None,
            bounds,
            deviation,
        )
        self._finalise_channels(blended, known_future)
        kinds = network.kinds if network else np.full(len(origins.time), None)
        return Forecasts(rows.device[is_due], origins.time, kinds, *blended), aligned

    def _select_networks(self, version: ModelVersion | None) -> dict[str, _ServingNetwork]:
        architectures, weights = {}, {}
        if uses_pretrained_network(self._config):
            architectures[DEFAULT_NETWORK] = choose_architecture(self._config, DEFAULT_NETWORK, 0)
            weights[DEFAULT_NETWORK] = load_pretrained_weights()
        if version:
            architectures |= version.metadata.architectures
            weights |= version.weights
        return {
            kind: _ServingNetwork(get_predictor(architecture, self._config.model), weights[kind])
            for kind, architecture in architectures.items()
        }

    def _run_networks(
        self, origins: ForecastOrigins, elapsed_steps: IntArray, known_future: FloatArray
    ) -> _NetworkForecast | None:
        """Forecast with CARD, or with the long-context network where its window is full."""
        config, widths = self._config, None
        if not (self._networks and NETWORK_MEMBER in config.forecast.members and len(origins.time)):
            return None
        predictor, weights = self._networks[DEFAULT_NETWORK]

        def run_pretrained(indices: IntArray) -> Float32Array:
            windows = origins.windows[indices, :, -predictor.architecture.context :]
            future = (
                known_future[indices] - origins.level[indices][:, self._schema.known_future, None]
            )
            estimates = self._regression.estimate_channels(windows, future.astype(np.float32))
            return predictor.predict_quantiles(weights, windows, estimates, config)

        if predictor.architecture.pretrained:
            outputs = self._rolling_forecast.predict(origins, run_pretrained)
            median, widths = outputs[0], outputs[1:]
        else:
            median, _ = predictor.predict(weights, origins.windows, origins.time, config)
        kinds: NameArray = np.full(len(median), None)
        kinds[np.isfinite(median[..., 0]).any(axis=1)] = DEFAULT_NETWORK
        indices = np.flatnonzero(elapsed_steps >= config.model.context)
        for kind in self._networks.keys() - {DEFAULT_NETWORK} if len(indices) else ():
            predictor, weights = self._networks[kind]
            long, _ = predictor.predict(
                weights, origins.windows[indices], origins.time[indices], config
            )
            is_valid = np.isfinite(long[..., 0]).any(axis=1)
            median[indices[is_valid]], kinds[indices[is_valid]] = long[is_valid], kind
            if widths is not None:
                widths[:, indices[is_valid]] = np.nan
        return _NetworkForecast(median, widths, kinds)

    def _finalise_channels(self, blended: BlendedForecasts, known_future: FloatArray) -> None:
        """Replace forecasts by known values, and wrap those of circular channels, in place."""
        for column, channel in enumerate(self._schema.known_future):
            for array in blended:
                known = known_future[:, column]
                np.copyto(array[:, channel], known, where=~np.isnan(known))
        for channel, period in self._schema.circular_periods.items():
            value, lower, upper = (array[:, channel] for array in blended)
            lower[:] = np.maximum(lower, value - 0.499 * period) % period
            upper[:] = np.minimum(upper, value + 0.499 * period) % period
            value %= period

    def _run_members(
        self, windows: Float32Array, first_observed: IntArray, network_forecast: Float32Array | None
    ) -> dict[str, Float32Array]:
        """Return the forecasts of the enabled non-neural members, or else of the fallback."""
        forecasts = {
            name: forecast
            for name, member in self._members.items()
            if member.is_enabled
            and (forecast := member.predict(windows, first_observed)) is not None
        }
        if forecasts:
            return forecasts
        fallback = self._members[FALLBACK_MEMBER].predict(windows, first_observed)
        assert fallback is not None
        if network_forecast is not None:
            # The fallback applies only where the network has too few observed rows.
            fallback[np.isfinite(network_forecast[..., 0])] = np.nan
        return {FALLBACK_MEMBER: fallback}
