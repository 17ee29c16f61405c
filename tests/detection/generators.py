"""Seeded, simulated series for kinds of equipment whose normal behavior is not Gaussian noise."""

import numpy as np


def make_duty_cycle(seed, off_rows=(22, 32), on_rows=(10, 16), row_count=4000):
    """Return whether the motor runs in each row, as a duty cycle with random durations."""
    rng = np.random.default_rng(seed)
    durations = np.stack([rng.integers(*off_rows, row_count), rng.integers(*on_rows, row_count)], 1)
    return np.repeat(np.tile([False, True], row_count), durations.ravel())[:row_count]


def measure_power(is_running, seed):
    noise = np.random.default_rng(seed).standard_normal(len(is_running))
    return np.where(is_running, 90 + 2.5 * noise, 3 + 0.2 * noise).round(1)


def make_leaking_pressure(seed, rows_per_day):
    """Return 6,000 rows with a daily cycle, which fall 10 noise deviations from row 2,000 on."""
    row = np.arange(6000)
    noise = np.random.default_rng(seed).standard_normal(len(row))
    decline = 10 * np.clip(row - 2000, 0, None) / 4000
    return 6 + 0.04 * (noise + 2 * np.sin(2 * np.pi * row / rows_per_day) - decline)


def make_quantized_temperature(seed, resolution):
    """Return a slowly wandering temperature that is at most one step from 19 degrees."""
    steps = 0.03 * np.random.default_rng(seed).standard_normal(4000)
    deviation = np.convolve(steps, 0.995 ** np.arange(1500))[: len(steps)]
    return 19 + resolution * deviation.round().clip(-1, 1)


def make_rainfall(seed):
    """Return 4,000 dry rows with a short shower every 200 rows on average."""
    rng, rainfall = np.random.default_rng(seed), np.zeros(4000)
    for start in np.flatnonzero(rng.random(len(rainfall)) < 0.005):
        shower = rainfall[start : start + rng.integers(3, 15)]
        shower[:] = 0.2 * rng.poisson(2, len(shower))
    return rainfall


def make_job_load(seed, step_minutes, start_minute, skipped_day):
    """Return 16 days of load with a daily job of 15 minutes, and the rows of the skipped run."""
    day, minute = np.divmod(np.arange(0, 16 * 1440, step_minutes), 1440)
    is_due = (minute >= start_minute) & (minute < start_minute + 15)
    noise = np.random.default_rng(seed).standard_normal(len(day))
    load = 15 + 60 * (is_due & (day != skipped_day)) + noise
    return load, np.flatnonzero(is_due & (day == skipped_day))


def compute_power_curve(wind):
    return 3000 * np.clip((wind - 3) / 9, 0, 1) ** 2


def make_turbine(seed, outage):
    """Return [row, (power, wind, theoretical power, direction)], with no power in `outage`."""
    rng = np.random.default_rng(seed)
    gusts, turns = (
        np.convolve(rng.standard_normal(4500), 0.99 ** np.arange(500), "valid")[:4000]
        for _ in range(2)
    )
    wind = np.abs(8 + 0.55 * gusts + 0.3 * rng.standard_normal(4000))
    wind[outage] = (
        9.5 + 0.15 * gusts[outage].clip(-10, 10) + 0.3 * rng.standard_normal(4000)[outage]
    )
    theoretical = compute_power_curve(wind)
    power = 0.95 * compute_power_curve(wind + 0.2 * rng.standard_normal(4000))
    power *= 1 + 0.01 * rng.standard_normal(4000)
    power[outage] = 0
    return np.stack([power, wind, theoretical, (200 + 9 * turns) % 360], axis=1)
