"""Simulated multichannel sensor series, on which CARD is pretrained.

A channel mixes latent signals of its own and of its device, and passes through a sensor model:
a nonlinearity, noise, faults, quantisation and gaps.
"""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from stream.models.forecasters.card.features import RECENT_ROWS, WINDOW_ROWS
from stream.models.forecasters.card.templates import MaskedSeries
from stream.pretraining.signals import (
    Sampler,
    apply_lags,
    hold_values,
    interpolate_between,
    simulate_bursts,
    simulate_coloured_noise,
    simulate_cycle,
    simulate_drift,
    simulate_regimes,
    simulate_shocks,
    standardize_series,
)

CHANNEL_COUNT, _SERIES_ROWS = 4, 2048
#: The most rows after a window's origin.
MAX_FUTURE_ROWS = 128
#: For each simulated step: its share of the devices, the rows in a day and in an hour, and the
#: primary and secondary period that the network is given.
_STEPS = (
    (0.31, 24, 12, 24, 168),  # 1 h
    (0.11, 48, 24, 48, 336),  # 30 min
    (0.10, 96, 4, 96, 4),  # 15 min
    (0.12, 144, 6, 144, 6),  # 10 min
    (0.12, 288, 12, 288, 12),  # 5 min
    (0.10, 1440, 60, 60, 15),  # 1 min
    (0.04, 8640, 360, 360, 6),  # 10 s
    (0.07, 86400, 3600, 60, 300),  # 1 s
    (0.03, 7, 30, 7, 364),  # 1 day, with the week as its cycle
)
_MIN_HISTORY_ROWS = 8


class SimulatedDevices(NamedTuple):
    """Series are [device, channel, row]."""

    values: Tensor
    mask: Tensor
    #: The part of `values` that known-future channels explain, and the error of their forecasts.
    estimate: Tensor
    estimate_error: Tensor
    #: [device, 1, 1]
    has_estimate: Tensor
    #: [device, 2]
    periods: Tensor


class SimulatedWindows(NamedTuple):
    """Series are [row, channel, device], relative to the newest value of `past`."""

    past: MaskedSeries
    future: MaskedSeries
    #: What known-future channels would predict, for the `RECENT_ROWS` and the future rows.
    estimate: MaskedSeries
    #: [2, 1, device]
    periods: Tensor


def _simulate_latent(
    sampler: Sampler, day_rows: Tensor, hour_rows: Tensor, variability: Tensor
) -> Tensor:
    """Return a sum of cycles, noise, regimes and bursts. It rests at 0 if it has no noise."""
    has_day = sampler.draw_flag(0.62) | ((variability < 1) & sampler.draw_flag(0.6))
    day = has_day * simulate_cycle(sampler, day_rows, variability.sqrt(), calendar=True)
    free_period = sampler.draw_either(0.4, hour_rows, sampler.draw_log_uniform(3, 300))
    free_cycle = torch.where(
        (free_period == hour_rows) & sampler.draw_flag(0.9),
        simulate_cycle(sampler, hour_rows, variability / 2, calendar=True),
        simulate_cycle(sampler, free_period, variability, calendar=False),
    )
    free_weight = torch.where(has_day, 0.25 * sampler.draw_flag(0.2), 1.5 * sampler.draw_flag(0.45))
    noise = simulate_coloured_noise(sampler)
    # Activity that follows the day brings its noise and bursts with it.
    activity = 1 + sampler.draw_optional(0.5, 0.2, 3) * day
    activity = activity / activity.mean(-1, keepdim=True).abs().clamp(min=1)
    noise_weight = sampler.draw_optional(0.9, 0.12, 3)
    irregular = noise_weight * noise + sampler.draw_optional(0.25, 0.3, 6) * simulate_bursts(
        sampler
    )
    cycles = day + free_weight * sampler.draw_log_uniform(0.3, 3) * free_cycle
    latent = cycles + variability * activity * irregular
    latent = sampler.draw_either(0.07, day * (0.3 * variability * noise.clamp(max=1)).exp(), latent)
    return latent + variability * sampler.draw_optional(0.22, 0.2, 6) * simulate_regimes(sampler)


def _apply_response(sampler: Sampler, latents: Tensor) -> Tensor:
    """Pass [version, series, row] through each series' skew, floor or saturation."""
    deviation, mean = torch.std_mean(latents[0], -1, keepdim=True)
    x = (latents - mean) / (deviation + 1e-4)
    skew = sampler.draw_uniform(0.15, 1.1)
    skewed = (
        (skew * x.clamp(max=5)).exp()
        / skew
        * sampler.draw_either(0.12, -1 + 0 * skew, 1 + 0 * skew)
    )
    saturated = (sampler.draw_log_uniform(0.7, 3) * (x + sampler.draw_uniform(-1, 1))).tanh()
    floored = (x - sampler.draw_uniform(-1.3, 1.8)).clamp(min=0)
    clipped = x.clamp(sampler.draw_uniform(-1.3, 0), sampler.draw_uniform(0.3, 2))
    for probability, response in (
        (0.28, skewed),
        (0.05, saturated),
        (0.08, floored),
        (0.04, clipped),
    ):
        x = sampler.draw_either(probability, response, x)
    return x


def _apply_sensor(sampler: Sampler, x: Tensor, variability: Tensor) -> Tensor:
    """Add measurement noise, outliers, outages, slow sampling and quantisation."""
    floor, deviation = x.amin(-1, keepdim=True), x.std(-1, keepdim=True) + 1e-3
    height = (x - floor) / deviation
    noise_size = sampler.draw_optional(0.8, 0.015, 0.7) * (1 + 3 * sampler.draw_flag(0.12))
    noise_size = noise_size * sampler.draw_either(
        0.35, (height / 2).sqrt(), (height > 1e-4).float()
    )
    noise = standardize_series(
        apply_lags(simulate_shocks(sampler), sampler.draw_optional(0.4, 0.3, 2))
    )
    x = x + deviation * variability.sqrt() * noise_size * noise
    x = sampler.draw_either(0.3, x.clamp(min=floor), x)
    outliers = sampler.draw_events(sampler.draw_optional(0.15, 0.001, 0.03))
    outlier_size = sampler.draw_log_uniform(0.5, 8) * (
        sampler.draw_normal() + sampler.draw_normal(1)
    )
    x = x + outliers * deviation * outlier_size
    outage = _simulate_episodes(sampler, sampler.draw_optional(0.08, 0.02, 0.25))
    x = torch.where(outage, floor - sampler.draw_optional(0.5, 0.3, 5) * deviation, x)
    sample_rows = 1 + sampler.draw_optional(0.04, 1, 12).long()
    x = hold_values(x, (sampler.row + (12 * sampler.draw_uniform()).long()) % sample_rows == 0)
    quantum = deviation * sampler.draw_log_uniform(0.02, 1.5)
    x = sampler.draw_either(0.25, ((x - floor) / quantum).round() * quantum + floor, x)
    # A historian stores a few points and interpolates between them.
    spacing = sampler.draw_log_uniform(2, 100)
    stored = torch.where(
        sampler.draw_flag(0.5), sampler.draw_events(1 / spacing), sampler.row % spacing.long() == 0
    )
    return sampler.draw_either(0.05, interpolate_between(x, stored), x)


def _simulate_episodes(sampler: Sampler, share: Tensor) -> Tensor:
    """Return flags that are true in runs of rows, for about `share` of the rows."""
    boundaries = sampler.draw_events(1 / sampler.draw_log_uniform(1, 100))
    return hold_values(sampler.draw_uniform(size=sampler.row_count), boundaries) < share


def _fit_estimate(estimate: Tensor, series: Tensor, past_mask: Tensor) -> Tensor:
    """Shift and scale `estimate` to fit the known past of `series`, as a regression would."""
    weights = past_mask / past_mask.sum(-1, keepdim=True).clamp(min=1)
    centred, mean = estimate - (estimate * weights).sum(-1, True), (series * weights).sum(-1, True)
    variance = (centred.square() * weights).sum(-1, True)
    slope = (centred * (series - mean) * weights).sum(-1, True) / (variance + 1e-3)
    return mean + slope.clamp(0, 2) * centred


def simulate_devices(device_count: int, generator: torch.Generator) -> SimulatedDevices:
    """Simulate `_SERIES_ROWS` rows of `CHANNEL_COUNT` channels for each device."""
    devices = Sampler(device_count, _SERIES_ROWS, generator)
    channels = Sampler(device_count * CHANNEL_COUNT, _SERIES_ROWS, generator)

    def repeat_for_channels(x: Tensor) -> Tensor:
        return x.repeat_interleave(CHANNEL_COUNT, 0, output_size=channels.series_count)

    steps = torch.tensor(_STEPS, device=generator.device)
    step = steps[torch.multinomial(steps[:, 0], device_count, True, generator=generator)]
    day_rows, hour_rows = step[:, 1:2], step[:, 2:3]
    # Some devices, such as meters of many consumers, repeat their cycles closely.
    variability = devices.draw_either(0.35, devices.draw_log_uniform(0.05, 0.6), day_rows**0)
    shared = repeat_for_channels(
        standardize_series(_simulate_latent(devices, day_rows, hour_rows, variability))
    )
    shared = apply_lags(shared, channels.draw_optional(0.3, 0.3, 12))
    own = standardize_series(
        _simulate_latent(channels, *map(repeat_for_channels, (day_rows, hour_rows, variability)))
    )
    shared_weight = channels.draw_optional(0.55, 0.3, 8) * (1 - 2.0 * channels.draw_flag(0.25))
    latent = standardize_series(own + shared_weight * shared)

    # Known-future channels explain the latent, except for a remainder of any size.
    has_estimate = devices.draw_flag(0.15)
    remainder = simulate_coloured_noise(channels) * channels.draw_log_uniform(0.02, 2)
    latents = torch.stack([latent + repeat_for_channels(has_estimate) * remainder, latent])
    values, estimate = _apply_response(channels, latents)
    estimate_error = simulate_drift(channels, channels.draw_log_uniform(1, 30))
    estimate_error = estimate_error * channels.draw_optional(0.5, 0.01, 0.2)

    missing = _simulate_episodes(channels, channels.draw_optional(0.15, 0.01, 0.5))
    missing |= repeat_for_channels(
        _simulate_episodes(devices, devices.draw_optional(0.1, 0.01, 0.3))
    )
    missing |= channels.draw_flag(0.01)
    # One channel repeated is what the network computes for a device with a single channel.
    is_single = devices.draw_flag(0.1)[..., None]
    values = _apply_sensor(channels, values, repeat_for_channels(variability))
    series = (values, (~missing).float(), estimate, estimate_error)
    by_device = (x.unflatten(0, (device_count, CHANNEL_COUNT)) for x in series)
    values, mask, estimate, error = (torch.where(is_single, x[:, :1], x) for x in by_device)
    periods = step[:, 3:].long()
    return SimulatedDevices(values, mask, estimate, error, has_estimate[..., None], periods)


def cut_windows(
    devices: SimulatedDevices, window_count: int, future_rows: int, generator: torch.Generator
) -> SimulatedWindows:
    """Cut windows at random devices and origins. Some have only a short history."""
    sampler = Sampler(window_count, WINDOW_ROWS + future_rows, generator)
    device = sampler.draw_uniform(0, len(devices.values) - 1e-3)[:, 0].long()
    rows = sampler.draw_uniform(0, _SERIES_ROWS - sampler.row_count).long() + sampler.row
    channel = torch.arange(CHANNEL_COUNT, device=rows.device)
    index = device[:, None, None], channel[:, None], rows[:, None]
    values, mask, estimate, estimate_error = (x[index] for x in devices[:4])

    history_rows = sampler.draw_log_uniform(_MIN_HISTORY_ROWS, WINDOW_ROWS)
    history_rows = sampler.draw_either(0.65, sampler.draw_uniform(48, WINDOW_ROWS), history_rows)
    history_rows = history_rows + WINDOW_ROWS * sampler.draw_flag(0.62)
    mask = mask * (sampler.row >= WINDOW_ROWS - history_rows)[:, None]
    is_future = sampler.row >= WINDOW_ROWS
    past_mask = mask * ~is_future
    estimate = _fit_estimate(estimate + estimate_error * is_future, values, past_mask)
    known_rows = sampler.draw_uniform(0, 48) + future_rows * sampler.draw_flag(0.8)
    estimate_mask = past_mask + (is_future & (sampler.row < WINDOW_ROWS + known_rows))[:, None]
    estimate_mask = estimate_mask * devices.has_estimate[device]

    level = values.gather(-1, (past_mask * sampler.row).argmax(-1, keepdim=True))
    unit = ((values - level).abs() * past_mask).sum(-1, True)
    unit = unit / past_mask.sum(-1, True).clamp(min=1)
    # A window that is flat or empty is forecast to stay as it is, so it has no targets.
    is_flat = unit < 1e-5
    factor = ~is_flat / unit.clamp(min=1e-5)
    whole, estimated = (
        MaskedSeries(*(rearrange(x, "b channel row -> row channel b").contiguous() for x in pair))
        for pair in (
            ((values - level) * factor, mask * ~(is_flat & is_future)),
            ((estimate - level) * factor, estimate_mask),
        )
    )
    return SimulatedWindows(
        past=whole.select_rows(0, WINDOW_ROWS),
        future=whole.select_rows(WINDOW_ROWS),
        estimate=estimated.select_rows(WINDOW_ROWS - RECENT_ROWS),
        periods=devices.periods[device].T[:, None],
    )
