"""Random signals from which simulated sensor series are composed.

Every function returns [series, row], with parameters drawn for each series.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

#: The points at which one cycle of a profile is tabulated.
_PROFILE_POINTS = 288


class Sampler:
    """Draws parameters [series, 1] and noise [series, row] from one seeded generator."""

    def __init__(self, series_count: int, row_count: int, generator: torch.Generator) -> None:
        self.series_count, self.row_count, self.generator = series_count, row_count, generator
        self.row = torch.arange(row_count, device=generator.device)

    def draw_uniform(self, low: float = 0, high: float = 1, size: int = 1) -> Tensor:
        shape = self.series_count, size
        unit = torch.rand(shape, generator=self.generator, device=self.row.device)
        return low + (high - low) * unit

    def draw_log_uniform(self, low: float, high: float) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high)).exp()

    def draw_normal(self, size: int | None = None) -> Tensor:
        shape = self.series_count, size or self.row_count
        return torch.randn(shape, generator=self.generator, device=self.row.device)

    def draw_flag(self, probability: float) -> Tensor:
        return self.draw_uniform() < probability

    def draw_events(self, rate: Tensor | float) -> Tensor:
        """Return [series, row] of flags, each true with probability `rate`."""
        return self.draw_uniform(size=self.row_count) < rate

    def draw_optional(self, probability: float, low: float, high: float) -> Tensor:
        """Return a log-uniform parameter with `probability`, and otherwise 0."""
        return self.draw_flag(probability) * self.draw_log_uniform(low, high)

    def draw_either(self, probability: float, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(self.draw_flag(probability), chosen, otherwise)


def standardize_series(x: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(x, -1, keepdim=True)
    return (x - mean) / (deviation + 1e-4)


def apply_lags(x: Tensor, *time_constants: Tensor) -> Tensor:
    """Filter `x` with causal first-order lags of unit gain, whose time constants are in rows."""
    row_count = x.shape[-1]
    size = 2 * row_count
    spectrum = torch.fft.rfft(x - x[:, :1], size)
    delay = torch.exp(-2j * math.pi * torch.fft.rfftfreq(size, device=x.device))
    for time_constant in time_constants:
        pole = (-1 / time_constant.clamp(min=1e-3)).exp()
        spectrum = spectrum * ((1 - pole) / (1 - pole * delay))
    return torch.fft.irfft(spectrum, size)[:, :row_count] + x[:, :1]


def _interpolate_table(table: Tensor, position: Tensor) -> Tensor:
    """Read the circular `table` [series, point] at the fractional indices `position`."""
    index, size = position.floor(), table.shape[-1]
    before, after = (table.gather(1, (index.long() + shift) % size) for shift in (0, 1))
    return torch.lerp(before, after, position - index)


def simulate_drift(sampler: Sampler, time_constant: Tensor) -> Tensor:
    """Return smooth noise of about unit variance that changes over `time_constant` rows."""
    row_count = sampler.row_count
    frequency = torch.fft.rfftfreq(2 * row_count, device=time_constant.device)
    gain = 1 / (1 + (2 * math.pi * frequency * time_constant).square())
    gain = gain * gain.square().mean(-1, keepdim=True).rsqrt()
    noise = torch.fft.rfft(sampler.draw_normal(2 * row_count))
    return torch.fft.irfft(noise * gain)[:, :row_count]


def hold_values(values: Tensor, events: Tensor) -> Tensor:
    """Return, for each row, the element of `values` at the latest of `events`."""
    row = torch.arange(values.shape[-1], device=values.device)
    return values.gather(1, (row * events).cummax(-1).values)


def interpolate_between(values: Tensor, events: Tensor) -> Tensor:
    """Return straight lines between the elements of `values` at `events`."""
    row = torch.arange(values.shape[-1], device=values.device).expand_as(values)
    start, end = hold_values(row, events), hold_values(row.flip(-1), events.flip(-1)).flip(-1)
    share = (row - start) / (end - start).clamp(min=1)
    return torch.lerp(values.gather(1, start), values.gather(1, end), share)


def _simulate_profile(sampler: Sampler) -> Tensor:
    """Return [series, point]: a smooth, rectified, squared-off, pulsed or ramped cycle."""
    harmonic = sampler.row[: _PROFILE_POINTS // 2 + 1].float()
    amplitude = (harmonic > 0) * harmonic.clamp(min=1) ** -sampler.draw_uniform(0.8, 2.5)
    amplitude = amplitude * (-harmonic / sampler.draw_log_uniform(4, 100)).exp()
    coefficients = torch.complex(*(sampler.draw_normal(len(harmonic)) for _ in range(2)))
    smooth = standardize_series(torch.fft.irfft(coefficients * amplitude))
    phase = (sampler.row[:_PROFILE_POINTS] / _PROFILE_POINTS + sampler.draw_uniform()) % 1
    daylight = ((2 * math.pi * phase).sin() + sampler.draw_uniform(-0.5, 0.5)).clamp(min=0)
    decay = (-phase / sampler.draw_log_uniform(0.005, 0.15)).exp()
    squared = ((smooth + sampler.draw_uniform(-1, 1)) * sampler.draw_log_uniform(1.5, 30)).tanh()
    rise = sampler.draw_uniform(0.5, 1)
    profile = sampler.draw_either(0.22, squared + sampler.draw_uniform(0, 0.4) * smooth, smooth)
    profile = sampler.draw_either(0.12, daylight ** sampler.draw_uniform(0.8, 2), profile)
    profile = sampler.draw_either(
        0.07, decay + sampler.draw_optional(0.5, 0.02, 0.2) * smooth, profile
    )
    profile = sampler.draw_either(
        0.03, torch.minimum(phase / rise, (1 - phase) / (1.001 - rise)), profile
    )
    return standardize_series(profile)


def simulate_cycle(
    sampler: Sampler, period: Tensor, variability: Tensor, *, calendar: bool
) -> Tensor:
    """Return a cycle of `period` rows whose amplitude, shape and timing vary.

    `variability` scales those variations. A `calendar` cycle stays in phase, and may differ on
    weekends, weekdays and holidays.
    """
    drifts = [simulate_drift(sampler, period * sampler.draw_log_uniform(0.15, 8)) for _ in range(3)]
    drifts = [variability * drift for drift in drifts]
    cycles = sampler.row / period + sampler.draw_uniform(0, 7)
    jitter = sampler.draw_optional(0.5, 0.002, 0.03) * drifts[0]
    if not calendar:
        speed = sampler.draw_optional(0.6, 0.005, 0.25) * drifts[0]
        cycles, jitter = cycles + speed.cumsum(-1) / period, 0 * jitter
    position = (cycles + jitter) * _PROFILE_POINTS
    tables = [_simulate_profile(sampler) for _ in range(3)]
    weekday, variant, weekend = (_interpolate_table(table, position) for table in tables)
    floor = tables[0].amin(-1, keepdim=True)
    wave = weekday + sampler.draw_optional(0.5, 0.03, 0.5) * drifts[1] * variant
    # Days mostly change where the profile is lowest, as they do for human activity.
    trough = tables[0].argmin(-1, keepdim=True) / _PROFILE_POINTS
    day = (cycles - sampler.draw_flag(0.75) * trough).floor().long()
    day_noise = variability * sampler.draw_normal().gather(1, day % sampler.row_count)
    log_gain = sampler.draw_optional(0.7, 0.02, 0.5) * drifts[2]
    log_gain = log_gain + sampler.draw_optional(0.4, 0.02, 0.4) * day_noise
    if calendar:
        is_weekly = sampler.draw_flag(0.6)
        holiday = sampler.draw_events(sampler.draw_optional(0.3, 0.01, 0.04))
        is_off = (day % 7 < 1 + sampler.draw_flag(0.8)) | holiday.gather(1, day % sampler.row_count)
        delayed = _interpolate_table(tables[0], position - sampler.draw_uniform(0, 30))
        off_wave = floor + sampler.draw_either(0.7, delayed - floor, wave - floor) * (
            1.1 - sampler.draw_log_uniform(0.05, 1.1)
        )
        off_wave = off_wave + sampler.draw_optional(0.8, 0.1, 0.7) * weekend
        weekday_gain = sampler.draw_normal(7).gather(1, day % 7)
        weekday_shape = sampler.draw_normal(7).gather(1, day % 7) * variant
        wave = torch.where(is_weekly & is_off, off_wave, wave)
        wave = wave + is_weekly * sampler.draw_optional(0.6, 0.04, 0.4) * weekday_shape
        log_gain = log_gain + is_weekly * sampler.draw_optional(0.6, 0.02, 0.25) * weekday_gain
    pivot = sampler.draw_either(0.7, floor, 0 * floor)
    return (wave - pivot) * log_gain.exp() + pivot - floor


def simulate_shocks(sampler: Sampler) -> Tensor:
    """Return white noise, which may have heavy tails, skew and changing volatility."""
    volatility = simulate_drift(sampler, sampler.draw_log_uniform(3, 200))
    log_size = sampler.draw_optional(0.6, 0.1, 0.8) * volatility
    log_size = log_size + sampler.draw_optional(0.6, 0.15, 1) * sampler.draw_normal()
    noise = sampler.draw_normal()
    return standardize_series(sampler.draw_either(0.15, noise.abs() - 0.8, noise) * log_size.exp())


def simulate_coloured_noise(sampler: Sampler) -> Tensor:
    """Return noise with memory on several time scales, from rough to smooth."""
    shocks = functional.pad(simulate_shocks(sampler)[:, 1:], (1, 0))
    slow_constant = sampler.draw_log_uniform(3, 600)
    fast_constant = slow_constant * sampler.draw_log_uniform(0.02, 0.3)
    inertia = sampler.draw_optional(0.5, 0.3, 6) * (1 + 4 * sampler.draw_flag(0.15))
    slow, fast = (
        standardize_series(apply_lags(shocks, x, inertia)) for x in (slow_constant, fast_constant)
    )
    level = simulate_drift(sampler, sampler.draw_log_uniform(20, 1000))
    trend = sampler.draw_normal(1) * sampler.row / sampler.row_count
    return standardize_series(
        slow
        + sampler.draw_optional(0.6, 0.1, 1.5) * fast
        + sampler.draw_optional(0.4, 0.2, 3) * level
        + sampler.draw_optional(0.15, 1, 50) * trend
    )


def simulate_regimes(sampler: Sampler) -> Tensor:
    """Return level shifts, on/off switching, or accumulation with resets, through a lag."""
    duration = sampler.draw_log_uniform(5, 500)
    events = sampler.draw_events(1 / duration)
    levels = sampler.draw_normal()
    states = (levels > sampler.draw_uniform(-1, 1.3)) + sampler.draw_optional(
        0.5, 0.02, 0.4
    ) * levels
    regime = sampler.draw_either(0.3, (levels * events).cumsum(-1), hold_values(levels, events))
    regime = sampler.draw_either(0.45, hold_values(states, events), regime)
    total = (hold_values(levels, events) + 0.3 * sampler.draw_normal()).exp().cumsum(-1)
    regime = sampler.draw_either(0.1, total - hold_values(total, events), regime)
    lags = (sampler.draw_optional(probability, 0.3, 20) for probability in (0.5, 0.2))
    return standardize_series(apply_lags(regime, *lags))


def simulate_bursts(sampler: Sampler) -> Tensor:
    """Return non-negative spikes that may cluster and decay, of about unit height."""
    clustering = simulate_drift(sampler, sampler.draw_log_uniform(2, 60))
    rate = sampler.draw_log_uniform(0.002, 0.08) * (sampler.draw_uniform(0, 2) * clustering).exp()
    heights = (sampler.draw_uniform(0.1, 1.2) * sampler.draw_normal()).exp()
    spikes = functional.pad((sampler.draw_events(rate) * heights)[:, 1:], (1, 0))
    decay = sampler.draw_optional(0.6, 0.3, 15)
    bursts = apply_lags(spikes, decay, sampler.draw_optional(0.3, 0.3, 3)) * (1 + decay)
    return bursts * (bursts > 0.01)
