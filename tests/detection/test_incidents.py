"""Sensor incidents, operator commands, and restarts."""

import numpy as np
import pytest

from stream.batches.scores import ScoreStatus
from stream.config.base import MINUTE
from stream.errors import UserError
from tests.detection.harness import MONDAY, DetectorHarness, detect_anomalies, make_noise


def make_shifted_noise(row_count, seed):
    return make_noise(row_count, seed) + np.array([25, 0, 0])


def test_incident_uses_event_times():
    opened = DetectorHarness(make_noise(500)).score_values(make_shifted_noise(50, 1)).alerts[0]
    assert opened.started == MONDAY + 500 * MINUTE <= opened.time <= opened.started + 3 * MINUTE


def test_single_moderate_spike_is_flagged_without_incident():
    values = make_noise(600)
    values[550, 0] = 8
    result = DetectorHarness(values[:500]).score_values(values[500:])
    assert result.score[50] >= 1 and result.alerts == []


def test_evidence_threshold_rises_with_routine_transients_and_decays():
    def count_incidents(row_count, seed):
        values = make_noise(row_count, seed)
        values[-50:-47, 0] += 12
        return sum(alert.event == "opened" for alert in harness.score_values(values).alerts)

    harness = DetectorHarness(make_noise(3000))
    incident_counts = [count_incidents(700, seed) for seed in range(1, 7)]
    assert incident_counts[0] == 1 and incident_counts[-1] == 0
    assert count_incidents(20_000, 7) == 1


def test_sensitivity_multiplies_score():
    default_score, sensitive_score = (
        DetectorHarness(make_noise(500), {"detection": {"sensitivity": value}})
        .score_values(make_shifted_noise(1, 1))
        .score
        for value in (1, 2)
    )
    assert sensitive_score == pytest.approx(2 * default_score, rel=0.01)


def test_out_of_range_value_is_sensor_fault_not_anomaly():
    values = 4 + 0.1 * make_noise(600)
    values[510, 0], values[512, 0] = 85, -127
    limits = {"channels": {"temp": {"range": [-40, 60]}}}
    result = DetectorHarness(values[:500], limits).score_values(values[500:])
    assert result.events == [("sensor_fault", "opened"), ("sensor_fault", "resolved")]
    assert (
        result.alerts[0].id == result.alerts[1].id
        and result.alerts[0].channels[0].channel == "temp"
    )
    assert (result.score < 1).all()


def test_silence_opens_once_survives_restart_and_resolves_on_reading():
    harness = DetectorHarness()
    harness.score_values(make_noise(3))
    alerts_by_time = [harness.advance_clock(minutes) for minutes in (0, 9, 10, 20)]
    assert [len(alerts) for alerts in alerts_by_time] == [0, 0, 1, 0]
    assert (alerts_by_time[2][0].kind, alerts_by_time[2][0].summary) == (
        "silence",
        "No reading for 10m.",
    )
    assert harness.restart_pipeline() == alerts_by_time[2]
    harness.time += 30 * MINUTE
    (resolved,) = harness.score_values(make_noise(2)).alerts
    assert (resolved.id, resolved.event) == (alerts_by_time[2][0].id, "resolved")
    assert harness.advance_clock(0) == []


def test_mute_resolves_incident_and_suspends_learning():
    harness = DetectorHarness(make_noise(500))
    (opened,) = harness.score_values(make_shifted_noise(20, 1)).alerts
    (resolved,) = harness.apply_command("mute", until=harness.time + 1000 * MINUTE)
    assert (resolved.id, resolved.event) == (opened.id, "resolved")
    assert harness.restart_pipeline() == []
    result = harness.score_values(make_shifted_noise(1020, 2))
    assert (result.scores.status[:1000] == ScoreStatus.MUTED).all() and np.isnan(
        result.score[:1000]
    ).all()
    assert not result.scores.learnable.any() and (result.score[1000:] >= 1).all()
    assert result.events == [("anomaly", "opened")] and result.alerts[0].id != opened.id


def test_expired_mute_still_covers_its_own_late_rows_but_no_earlier_ones():
    harness = DetectorHarness(make_noise(500))
    harness.time += 10 * MINUTE
    harness.apply_command("mute", until=harness.time + 10 * MINUTE)
    harness.time += 5 * MINUTE
    harness.apply_command("mute", until=harness.time + 15 * MINUTE)
    harness.advance_clock(16)
    harness.time -= 15 * MINUTE
    statuses = harness.score_values(make_noise(40, 1)).scores.status
    assert np.flatnonzero(statuses == ScoreStatus.MUTED).tolist() == list(range(10, 30))


def test_fault_that_ends_with_the_history_opens_no_incident():
    values = make_noise(600)
    values[498:500, 0] += 12
    assert DetectorHarness(values[:500]).score_values(values[500:]).alerts == []


def test_silence_is_not_reported_until_unmute():
    harness = DetectorHarness(make_noise(200))
    harness.apply_command("mute")
    assert [harness.advance_clock(minutes) for minutes in (0, 60)] == [[], []]
    harness.apply_command("unmute")
    assert [alert.kind for alert in harness.advance_clock(61)] == ["silence"]


@pytest.mark.parametrize("row_count", [20, 1000])
def test_accept_makes_new_level_the_baseline(row_count):
    harness = DetectorHarness(make_noise(1000))
    opened = harness.score_values(make_shifted_noise(row_count, 1)).alerts[0]
    assert [alert.id for alert in harness.restart_pipeline()] == [opened.id]
    assert [(alert.id, alert.event) for alert in harness.apply_command("accept")] == [
        (opened.id, "resolved")
    ]
    assert harness.restart_pipeline() == []
    assert harness.score_values(make_shifted_noise(300, 2)).score.max() < 1
    assert (harness.score_values(make_noise(100, 3)).score >= 1).all()


def test_accept_makes_stuck_value_idle():
    harness, stuck_values = DetectorHarness(make_noise(500)), make_noise(200, 1)
    stuck_values[:, 0] = 0.5
    assert "stuck" in harness.score_values(stuck_values[:100]).alerts[0].summary
    harness.apply_command("accept")
    assert harness.score_values(stuck_values[100:]).alerts == []


def test_reset_restarts_warm_up():
    harness = DetectorHarness(make_noise(500))
    harness.score_values(make_shifted_noise(20, 1))
    assert [alert.event for alert in harness.apply_command("reset")] == ["resolved"]
    assert (
        harness.score_values(make_shifted_noise(20, 2)).scores.status == ScoreStatus.WARMING_UP
    ).all()


def test_unknown_running_channel_is_rejected():
    with pytest.raises(UserError, match=r"detection\.running\.channel"):
        DetectorHarness(settings={"detection": {"running": {"channel": "on"}}})


def test_lasting_shift_reopens_under_a_new_id_after_a_mute():
    harness = DetectorHarness(make_noise(1000))
    opened, updated = harness.score_values(make_shifted_noise(800, 1)).alerts
    assert updated.lasting
    harness.apply_command("mute", until=harness.time + 10 * MINUTE)
    (reopened,) = harness.score_values(make_shifted_noise(50, 2)).alerts
    assert (reopened.event, reopened.lasting) == ("opened", True)
    assert reopened.id != opened.id and reopened.peak > 1


def test_expected_value_and_normal_range_do_not_follow_a_fault():
    result = DetectorHarness(make_noise(1000)).score_values(make_shifted_noise(500, 1))
    assert np.abs(result.scores.channel_expected[:, 0]).max() < 1.5
    assert result.scores.channel_tolerance[:, 0] == pytest.approx(4, abs=1)
    cause = result.alerts[0].channels[0]
    assert cause.lower < cause.expected < cause.upper < 7 < cause.actual


def test_incident_stays_open_while_its_channel_is_outside_the_normal_range():
    harness = DetectorHarness(make_noise(1000), {"detection": {"sensitivity": 0.3}})
    values = make_noise(400, 1)
    values[:50, 0] += 100
    values[50:300, 0] = 5.5 + 0.1 * values[50:300, 0]
    result = harness.score_values(values)
    assert result.events == [("anomaly", "opened"), ("anomaly", "resolved")]
    assert result.scores.in_incident[20:300].all()


def test_single_extreme_row_opens_an_incident_unless_an_earlier_one_was_much_larger():
    values = make_noise(2000)
    values[[1200, 1500, 1800], 0] = 40, 15, 400
    assert detect_anomalies(values, history_count=1000).opened_rows == [1200, 1800]
