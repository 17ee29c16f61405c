"""Estimates a config's memory, CPU and output volume, and chooses the forecast interval."""

import math
from dataclasses import dataclass

from stream.batches.scores import TOP_CHANNEL_COUNT
from stream.config import Config
from stream.config.base import DAY, SECOND
from stream.models.architecture import get_default_network_context, uses_long_context_network
from stream.pipeline import Pipeline

#: The sizes of message parts before compression. A test compares them with the encoder's output.
_SCORE_BYTES, _CAUSE_BYTES = 215, 100
_FORECAST_BYTES, _BAND_BYTES, _NUMBER_BYTES = 150, 35, 6
#: The output budget of forecasts, unless the scores take more.
_FORECAST_BYTES_PER_DAY = 10**9
#: Approximate CPU time: per Kafka message, per value of a scoring window and of a long context.
_MESSAGE_SECONDS, _VALUE_SECONDS, _LONG_VALUE_SECONDS = 60e-6, 0.2e-6, 0.03e-6
#: With a long context, one forecast costs as much as many scores and differs little from the last.
_MAX_FORECASTS_PER_LONG_HORIZON = 24
_PREFERRED_INTERVALS = (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30, 60, 120, 300, 600, 1800, 3600)


@dataclass(frozen=True)
class CostEstimate:
    bytes_per_device: int
    devices_per_worker: int
    core_count: float
    score_bytes_per_day: float
    forecast_bytes_per_day: float


def estimate_score_bytes(config: Config) -> float:
    """Return the approximate size of one score message."""
    names = config.channel_names
    mean_name_bytes = sum(len(name.encode()) for name in names) / len(names)
    return _SCORE_BYTES + min(TOP_CHANNEL_COUNT, len(names)) * (_CAUSE_BYTES + mean_name_bytes)


def estimate_forecast_bytes(config: Config) -> float:
    """Return the approximate size of one forecast message."""
    band_bytes = _BAND_BYTES + 3 * config.forecast.horizon * _NUMBER_BYTES
    return _FORECAST_BYTES + sum(band_bytes + len(name.encode()) for name in config.channels)


def choose_forecast_interval(config: Config, device_count: int) -> int:
    """Return the smallest round `forecast.every` that keeps forecasts within their budgets."""
    rows_per_day = _count_rows_per_day(config, device_count)
    budget_bytes = max(_FORECAST_BYTES_PER_DAY, rows_per_day * estimate_score_bytes(config))
    minimum = rows_per_day * estimate_forecast_bytes(config) / budget_bytes
    if uses_long_context_network(config):
        minimum = max(minimum, config.forecast.horizon / _MAX_FORECASTS_PER_LONG_HORIZON)
    return next((rows for rows in _PREFERRED_INTERVALS if rows >= minimum), math.ceil(minimum))


def estimate_costs(config: Config, device_count: int, messages_per_row: float) -> CostEstimate:
    store, rows_per_day = Pipeline(config).store, _count_rows_per_day(config, device_count)
    scoring_context, interval = get_default_network_context(config), config.forecast.every
    long_context = config.model.context if uses_long_context_network(config) else 0
    message_seconds = _MESSAGE_SECONDS * (messages_per_row + 1 + 1 / interval)
    seconds_per_row = message_seconds + len(config.channels) * (
        _VALUE_SECONDS * scoring_context + _LONG_VALUE_SECONDS * long_context / interval
    )
    return CostEstimate(
        store.bytes_per_device,
        store.capacity,
        core_count=seconds_per_row * rows_per_day / (DAY / SECOND),
        score_bytes_per_day=rows_per_day * estimate_score_bytes(config),
        forecast_bytes_per_day=rows_per_day * estimate_forecast_bytes(config) / interval,
    )


def _count_rows_per_day(config: Config, device_count: int) -> float:
    return device_count * DAY / config.step_ms
