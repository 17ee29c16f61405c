"""Simulated series for measuring the false alarms and detection delay of the drift detector.

Rows are counted per device. An alarm on any channel or signal counts as a false alarm.
"""

import numpy as np
from scipy.signal import lfilter

from stream.monitor.drift.detector import DriftDetector
from testkit.batches import START_TIME, STEP_MS, make_config, make_scored_batch

ROWS_PER_DAY = 1440


def generate_ar1_noise(rng, shape, correlation):
    """Return noise with unit variance and lag-1 autocorrelation `correlation` on the first axis."""
    white_noise = rng.standard_normal((shape[0] + 100, *shape[1:]))
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], white_noise, axis=0)[100:]


def generate_daily_cycle(row_count):
    """Return a sine wave of shape [row, 1, 1]."""
    return np.sin(2 * np.pi * np.arange(row_count) / ROWS_PER_DAY)[:, None, None]


def detect_drifts(values, errors, batch_size=5000):
    """Return each drift as (row, signal, channel), for arrays of [row, device, channel]."""
    detector = DriftDetector(make_config([f"c{index}" for index in range(values.shape[2])]))
    events = []
    for start in range(0, len(values), batch_size):
        steps = slice(start, start + batch_size)
        batch = make_scored_batch(
            values[steps], errors[steps], first_step=start, with_forecasts=False
        )
        events += detector.observe_batch(batch)
    return [((event.time - START_TIME) // STEP_MS, event.signal, event.channel) for event in events]


def count_false_alarms(seed, device_count, channel_count, has_daily_cycle, row_count=50_000):
    rng, shape = np.random.default_rng(seed), (row_count, device_count, channel_count)
    cycle = has_daily_cycle * generate_daily_cycle(row_count)
    values = generate_ar1_noise(rng, shape, 0.9) + 5 * cycle
    return len(detect_drifts(values, generate_ar1_noise(rng, shape, 0.9) * (1 + cycle / 3)))


def measure_detection_delay(seed, device_count, channel_count, correlation):
    """Return the rows until a doubled error on one channel is detected, or infinity."""
    rng = np.random.default_rng(seed)
    change_row = int(rng.integers(1000, 6000))
    shape = (change_row + 1000, device_count, channel_count)
    errors = generate_ar1_noise(rng, shape, correlation)
    errors[change_row:, :, 0] *= 2
    delays = [
        row - change_row
        for row, signal, channel in detect_drifts(generate_ar1_noise(rng, shape, 0.9), errors)
        if (signal, channel) == ("error", "c0") and row >= change_row
    ]
    return min(delays, default=np.inf)
