from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.batches.scores import ScoreStatus
from stream.monitor.drift.detector import DriftDetector
from testkit.batches import make_config, make_scored_batch
from testkit.drift_signals import (
    ROWS_PER_DAY,
    count_false_alarms,
    detect_drifts,
    generate_ar1_noise,
    generate_daily_cycle,
    measure_detection_delay,
)


def generate_stationary_series(row_count, device_count=1, channel_count=2, seed=0):
    rng, shape = np.random.default_rng(seed), (row_count, device_count, channel_count)
    return generate_ar1_noise(rng, shape, 0.9), generate_ar1_noise(rng, shape, 0.9)


@pytest.mark.parametrize("has_daily_cycle", [False, True])
def test_stationary_rows_raise_at_most_one_alarm_in_50000(has_daily_cycle):
    alarm_count = count_false_alarms(
        seed=100, device_count=1, channel_count=7, has_daily_cycle=has_daily_cycle
    )
    assert alarm_count <= 1


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_doubled_error_is_detected_within_300_rows(correlation):
    assert max(measure_detection_delay(seed, 1, 3, correlation) for seed in range(100, 105)) <= 300


def test_decreased_error_is_not_drift():
    values, errors = generate_stationary_series(4000)
    errors[2000:] /= 4
    assert detect_drifts(values, errors) == []


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-9)])
def test_input_shift_is_one_drift_at_any_scale(offset, scale):
    values, errors = generate_stationary_series(5000, device_count=3)
    values[4000:, :, 1] -= 5
    [(row, signal, channel)] = detect_drifts(offset + scale * values, scale * errors)
    assert 4000 < row < 4300
    assert (signal, channel) == ("input", "c1")


def test_slow_drift_is_detected_under_a_daily_cycle():
    values, errors = generate_stationary_series(10 * ROWS_PER_DAY)
    values += 3 * generate_daily_cycle(len(values))
    values[:, 0, 0] += np.maximum(np.arange(len(values)) / ROWS_PER_DAY - 4, 0) * 2
    drifts = detect_drifts(values, errors)
    assert {(signal, channel) for _, signal, channel in drifts} == {("input", "c0")}
    assert drifts[0][0] > 4 * ROWS_PER_DAY


def test_weekend_is_drift_only_the_first_time():
    values, errors = generate_stationary_series(35 * ROWS_PER_DAY, channel_count=1)
    values[np.arange(len(values)) // ROWS_PER_DAY % 7 >= 5] -= 20
    assert [row // ROWS_PER_DAY for row, *_ in detect_drifts(values, errors)] == [5]


def test_drift_is_detected_after_missing_values():
    values, errors = generate_stationary_series(4000)
    values[500:900] = np.nan
    values[1000:1100, 0, 0] = np.inf
    errors[3000:] *= 2
    assert {(signal, channel) for _, signal, channel in detect_drifts(values, errors)} == {
        ("error", "c0"),
        ("error", "c1"),
    }


def test_new_devices_at_another_level_are_not_drift():
    values, errors = generate_stationary_series(6000, device_count=4)
    values[:, 2:] += 1000
    errors[:, 2:] *= 50
    detector = DriftDetector(make_config())
    assert detector.observe_batch(make_scored_batch(values[:4000, :2], errors[:4000, :2])) == []
    all_devices = make_scored_batch(values[4000:], errors[4000:], first_step=4000)
    assert detector.observe_batch(all_devices) == []


def test_rows_with_status_off_are_ignored():
    values, errors = generate_stationary_series(5000)
    errors[4000:] *= 10
    batch = make_scored_batch(values, errors)
    status = np.where(np.arange(5000) < 4000, ScoreStatus.OK, ScoreStatus.OFF)
    batch = replace(batch, scores=replace(batch.scores, status=status))
    assert DriftDetector(make_config()).observe_batch(batch) == []


def test_drift_ends_when_the_error_returns_to_its_range():
    values, errors = generate_stationary_series(3000)
    errors[2000:2400, :, 0] *= 3
    detector = DriftDetector(make_config())
    detector.observe_batch(make_scored_batch(values[:2400], errors[:2400]))
    assert detector.get_drifting_channels() == {"input": [], "error": ["temp"]}
    detector.observe_batch(make_scored_batch(values[2400:], errors[2400:], first_step=2400))
    assert detector.get_drifting_channels() == {"input": [], "error": []}


@given(batch_size=st.integers(7, 1500))
def test_drifts_are_independent_of_batch_size(batch_size):
    values, errors = generate_stationary_series(1500, device_count=3)
    errors[1000:] *= 2
    expected = detect_drifts(values, errors)
    assert expected
    assert detect_drifts(values, errors, batch_size) == expected


def test_revolution_of_a_circular_channel_is_not_drift():
    values, errors = generate_stationary_series(5000)
    # Rows are unwrapped, so a full revolution adds 360 although the angle is unchanged.
    values[4000:] += 360
    detector = DriftDetector(
        make_config().with_overrides({"channels": {"rpm": {"kind": "circular"}}})
    )
    events = detector.observe_batch(make_scored_batch(values, errors))
    assert [event.channel for event in events] == ["temp"]
