"""The effect of `incidents label` on a device's later rows."""

import numpy as np
import pytest

from stream.batches.alerts import Cause
from stream.investigation.incident_labels import build_incident_label
from tests.detection.harness import DetectorHarness, make_noise
from tests.fixtures.models import make_waves

NORMAL_ROW_COUNT = 150


def create_harness(channel_count=3, history=None, step="1m"):
    settings = {
        "step": step,
        "channels": [f"c{index}" for index in range(channel_count)],
        "forecast": {"members": ["seasonal"], "lookback": 8, "horizon": 2},
    }
    return DetectorHarness(
        make_noise(1000, 0, channel_count) if history is None else history, settings
    )


def score_fault(harness, offsets, row_count=12, normal_row_count=NORMAL_ROW_COUNT):
    values = make_noise(row_count + normal_row_count, harness.time, len(offsets))
    values[:row_count] += offsets
    return harness.score_values(values)


def label_incident(harness, result, verdict):
    """Label the incident of `result` as the CLI does, and return the alerts that this causes."""
    scores, names = result.scores, harness.config.channel_names
    columns = (
        scores.channel,
        scores.share,
        scores.actual,
        scores.expected,
        scores.lower,
        scores.upper,
    )
    rows = [
        [
            Cause(names[index], *values)
            for index, *values in zip(*(column[row].tolist() for column in columns), strict=True)
        ]
        for row in np.flatnonzero(scores.score >= 1)
    ]
    alerts = result.alerts[0], result.alerts[-1]
    label = build_incident_label(harness.config, alerts, rows, verdict)
    return harness.apply_command("label", "pump", label=label)


@pytest.mark.parametrize(
    ("offsets", "row_count", "is_reported"),
    [
        ([15, 0, 0], 12, False),
        ([20, 0, 0], 20, False),
        ([60, 0, 0], 12, True),
        ([-15, 0, 0], 12, True),
        ([0, 15, 0], 12, True),
        ([15, 10, 0], 12, True),
        ([15, 0, 0], 200, True),
    ],
)
def test_false_alarm_suppresses_only_its_pattern(offsets, row_count, is_reported):
    harness = create_harness()
    assert label_incident(harness, score_fault(harness, [15, 0, 0]), "false-alarm") == []
    harness.restart_pipeline()
    result = score_fault(harness, offsets, row_count)
    assert result.score.max() > 1
    assert bool(result.alerts) == is_reported


def test_false_alarm_covers_more_channels_than_an_alert_names():
    harness, offsets = create_harness(6), [60, -50, 40, 15, -12, 10]
    label_incident(harness, score_fault(harness, offsets), "false-alarm")
    assert score_fault(harness, offsets).alerts == []
    assert score_fault(harness, [0, 0, 0, 15, 0, 0]).alerts


def test_false_alarm_covers_the_channels_whose_predictions_it_misleads(small_model):
    harness = DetectorHarness()
    harness.pipeline.activate_version(small_model)
    values = make_waves(700).select("temp", "rpm", "flow").to_numpy(writable=True)
    values[np.r_[500:512, 610:622], 0] += 20
    label_incident(harness, harness.score_values(values[:600]), "false-alarm")
    assert harness.score_values(values[600:]).alerts == []


def test_false_alarm_resolves_an_open_incident_that_would_become_lasting():
    harness = create_harness()
    result = score_fault(harness, [15, 0, 0], 20, 0)
    (resolved,) = label_incident(harness, result, "false-alarm")
    assert (resolved.id, resolved.event) == (result.alerts[0].id, "resolved")
    assert score_fault(harness, [15, 0, 0], 900).alerts == []
    assert score_fault(harness, [0, 15, 0]).alerts


def test_stuck_value_and_shift_are_different_patterns():
    def score_stuck_channel(harness):
        values = make_noise(40 + NORMAL_ROW_COUNT, harness.time)
        values[:40, 0] = 0.5
        return harness.score_values(values)

    harness = create_harness()
    label_incident(harness, score_fault(harness, [15, 0, 0]), "false-alarm")
    label_incident(harness, score_stuck_channel(harness), "false-alarm")
    assert score_stuck_channel(harness).alerts == []
    assert score_fault(harness, [-15, 0, 0]).alerts


def test_later_label_of_an_incident_wins():
    harness = create_harness()
    result = score_fault(harness, [15, 0, 0])
    for verdict in "false-alarm", "confirmed", "false-alarm":
        label_incident(harness, result, verdict)
        assert bool(score_fault(harness, [15, 0, 0]).alerts) == (verdict == "confirmed")


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_confirmed_shift_does_not_become_the_baseline(is_confirmed):
    harness = create_harness()
    result = score_fault(harness, [15, 0, 0], 20, 0)
    if is_confirmed:
        assert label_incident(harness, result, "confirmed") == []
    scores = score_fault(harness, [15, 0, 0], 1500, 0).scores
    assert (scores.score[-100:] >= 1).all() == is_confirmed
    assert scores.learnable.any() != is_confirmed
    harness.apply_command("accept")
    assert score_fault(harness, [15, 0, 0], 200, 0).alerts == []


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_confirmed_fault_does_not_become_a_daily_routine(is_confirmed):
    harness, rows_per_day = create_harness(step="5m"), 288
    result = score_fault(harness, [15, 0, 0], 12, rows_per_day - 12)
    if is_confirmed:
        label_incident(harness, result, "confirmed")
    days = [score_fault(harness, [15, 0, 0], 12, rows_per_day - 12) for _ in range(12)]
    assert all(("anomaly", "opened") in day.events for day in days) == is_confirmed
