"""Faults and routines of simulated equipment, scored by the detector with default settings."""

import numpy as np
import pytest

from stream.config.base import MINUTE
from stream.models.reconstruction.head import hash_names
from stream.models.reconstruction.training import train_head
from tests.detection import generators
from tests.detection.harness import MONDAY, detect_anomalies, make_noise

SEEDS = [0, 1, 2]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_stuck_on", [True, False])
def test_motor_stuck_in_either_state_opens_one_incident(seed, is_stuck_on):
    is_running = generators.make_duty_cycle(seed)
    is_running[3000:3400] = is_stuck_on
    result = detect_anomalies(generators.measure_power(is_running, seed))
    (opened_row,) = [row for row in result.opened_rows if row > 1000]
    assert 3000 < opened_row < 3100 and result.scores.in_incident[opened_row:3400].all()
    assert result.alerts[-1].event == "resolved"
    assert result.scores.expected[3300, 0] == pytest.approx(3 if is_stuck_on else 90, abs=5)


@pytest.mark.parametrize("seed", SEEDS)
def test_duty_cycle_is_normal(seed):
    result = detect_anomalies(generators.measure_power(generators.make_duty_cycle(seed), seed))
    assert (result.score[1000:] >= 1).mean() < 0.002


@pytest.mark.parametrize(("seed", "step_minutes"), [(0, 15), (1, 15), (2, 60), (3, 5)])
def test_slow_leak_opens_an_incident_before_half_of_the_fall(seed, step_minutes):
    pressure = generators.make_leaking_pressure(seed, 1440 // step_minutes)
    result = detect_anomalies(pressure, step_ms=step_minutes * MINUTE)
    (opened_row,) = result.opened_rows
    assert 2000 < opened_row < 4000 and result.scores.in_incident[opened_row:].all()
    cause = result.alerts[0].channels[0]
    assert cause.expected > cause.actual


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("resolution", [1, 0.5, 0.1])
def test_one_quantization_step_opens_no_incident(seed, resolution):
    result = detect_anomalies(generators.make_quantized_temperature(seed, resolution))
    assert result.alerts == []


def test_several_quantization_steps_open_an_incident():
    temperature = generators.make_quantized_temperature(0, 1)
    temperature[3000:] += 5
    assert 3000 <= detect_anomalies(temperature).opened_rows[0] < 3020


@pytest.mark.parametrize(
    ("step_minutes", "start_minute"), [(5, 360), (5, 130), (1, 1007), (15, 60)]
)
def test_daily_job_becomes_normal_and_its_omission_is_an_incident(step_minutes, start_minute):
    load, skipped_rows = generators.make_job_load(0, step_minutes, start_minute, skipped_day=13)
    result = detect_anomalies(load, step_ms=step_minutes * MINUTE)
    fifth_day = 4 * 1440 // step_minutes
    is_flagged = result.score[fifth_day : skipped_rows[0]] >= 1
    assert (
        not is_flagged[load[fifth_day : skipped_rows[0]] > 50].any() and is_flagged.mean() < 0.002
    )
    (opened_row,) = [row for row in result.opened_rows if row >= fifth_day]
    assert skipped_rows[0] <= opened_row <= skipped_rows[-1] + max(30 // step_minutes, 5)
    assert result.alerts[-1].channels[0].expected > 50


@pytest.mark.parametrize("seed", SEEDS)
def test_usual_showers_open_no_incident_but_a_cloudburst_does(seed):
    rainfall = np.concatenate([generators.make_rainfall(seed), np.full(10, 8.0)])
    result = detect_anomalies(rainfall, step_ms=15 * MINUTE)
    (opened_row,) = [row for row in result.opened_rows if row > 1000]
    assert opened_row >= 4000


@pytest.mark.parametrize("step_minutes", [1, 10])
@pytest.mark.parametrize("spike", [25, -25])
def test_spike_near_a_trough_is_flagged_in_both_directions(step_minutes, spike):
    values = 300 + 20 * np.sin(2 * np.pi * np.arange(2300) / 144) + make_noise(2300)[:, 0]
    values[15 * 144 + 106] += spike
    score = detect_anomalies(values, step_ms=step_minutes * MINUTE).score
    assert 500 + np.flatnonzero(score[500:] >= 1)[0] == 15 * 144 + 106


@pytest.mark.parametrize("hours", [1, -1])
def test_unconfigured_clock_change_opens_no_incident(hours):
    minute = 15 * np.arange(42 * 96)
    day, hour = np.divmod((minute + 60 * hours * (minute > 27 * 1440)) // 60, 24)
    is_occupied = (day % 7 < 5) & (hour >= 6) & (hour < 17)
    load = 25 + 50 * is_occupied + 2 * make_noise(len(minute))[:, 0]
    result = detect_anomalies(load, step_ms=15 * MINUTE)
    assert not [row for row in result.opened_rows if row > 2400]


OUTAGE = slice(3000, 3264)
INPUT, DIRECTION = {"input_only": True}, {"input_only": True, "kind": "circular"}
TURBINE_SETTINGS = {
    "no settings": ({}, {}, {}),
    "wind as input": ({"direction": "down"}, INPUT),
    "min_deviation": ({"direction": "down", "min_deviation": 200}, INPUT),
    "three inputs": ({"direction": "down"}, INPUT, INPUT, DIRECTION),
}


@pytest.fixture(scope="module", params=TURBINE_SETTINGS)
def turbine(request):
    """Return the turbine's values, and the result with a head trained on its history."""
    settings = TURBINE_SETTINGS[request.param]
    values = generators.make_turbine(0, OUTAGE)[:, : len(settings)]
    history = np.where(np.arange(len(settings)) == 3, np.nan, values[:1400])
    head = train_head(history, np.repeat(hash_names(["d0"]), 1400), 1400, seed=0, effort=0.5)
    return values, detect_anomalies(values, head, 10 * MINUTE, settings, history_count=1400)


def test_turbine_outage_is_flagged_and_is_the_only_incident(turbine):
    values, result = turbine
    assert (result.score[OUTAGE] >= 1).mean() >= 0.9
    opened, resolved, *later_alerts = result.alerts
    # With no input configured, a wind far above any seen before is itself an anomaly.
    storm_times = MONDAY + 10 * MINUTE * np.flatnonzero(values[:, 1] > values[:1400, 1].max())
    assert all(alert.started in storm_times and values.shape[1] == 3 for alert in later_alerts)
    assert result.opened_rows[0] - OUTAGE.start in range(6)
    assert resolved.time >= MONDAY + OUTAGE.stop * 10 * MINUTE
    assert opened.channels[0].channel == "c0"


def test_expected_power_stays_on_the_power_curve_in_an_outage(turbine):
    values, result = turbine
    scores, curve = result.scores[OUTAGE], generators.compute_power_curve(values[OUTAGE, 1])
    is_power = scores.channel == 0
    assert (np.abs(scores.expected[is_power] / curve - 1) < 0.2).mean() > 0.9
    assert (scores.lower[is_power] > 0).mean() > 0.9
    assert (scores.lower < scores.expected)[is_power].all()
    assert (scores.expected < scores.upper)[is_power].all()


def test_sensor_that_becomes_coarser_is_normal_after_its_first_steps():
    values = 20 + 0.3 * np.sin(np.arange(3000) / 20) + 0.005 * make_noise(3000)[:, 0]
    values[1500:] = (4 * values[1500:]).round() / 4
    assert (detect_anomalies(values, history_count=1000).score[1800:] < 1).all()


def test_plant_that_starts_cold_learns_its_daily_shift():
    hour = np.arange(8 * 288) / 12 % 24
    values = make_noise(len(hour)) + np.outer((hour >= 9) & (hour < 18), [60, 30, 0])
    assert detect_anomalies(values, step_ms=5 * MINUTE).score[4 * 288 :].max() < 1
