"""Scores for each kind of fault, tested through the whole pipeline."""

import numpy as np
import pytest

from stream import api
from stream.batches.scores import ScoreStatus
from stream.config.base import DAY, HOUR, MINUTE, WEEK
from tests.detection.harness import MONDAY, DetectorHarness, make_noise
from tests.fixtures.models import SETTINGS, make_waves

OPENED, UPDATED, RESOLVED = (("anomaly", event) for event in ("opened", "updated", "resolved"))


@pytest.fixture(scope="module")
def noise_model():
    return DetectorHarness(make_noise(1000, seed=7), train_model=True).pipeline.version


@pytest.fixture(params=["with CARD", "with no network"])
def make_warm_harness(request, noise_model):
    """Return a harness factory. The head uses each device's units, so one fits any noise."""

    def build_harness(history, settings=None):
        harness = DetectorHarness(history[:-250], settings)
        if request.param == "with CARD":
            harness.pipeline.activate_version(noise_model)
        harness.score_values(history[-250:], is_history=True)
        return harness

    return build_harness


def test_persistent_shift_is_one_incident_and_becomes_baseline(make_warm_harness):
    values = 50 + 2 * make_noise(3300)
    values[1000:3000, 0] += 50
    values[2500, 0] += 20
    harness = make_warm_harness(values[:1000])
    shifted = harness.score_values(values[1000:3000])
    assert (shifted.score[:500] >= 1).all()
    assert np.flatnonzero(shifted.score[800:] >= 1)[0] == 700
    assert not shifted.scores.learnable[:500].any() and shifted.scores.learnable[800:1400].all()
    assert shifted.scores.in_incident[5:].all()
    assert shifted.events[:2] == [OPENED, UPDATED] and RESOLVED not in shifted.events
    assert [alert.lasting for alert in shifted.alerts[:2]] == [False, True]
    cause = shifted.alerts[1].channels[0]
    assert (cause.channel, round(cause.expected, -1)) == ("temp", 50) and cause.actual > 90

    reverted = harness.score_values(values[3000:])
    assert reverted.events == [RESOLVED]
    assert {alert.id for alert in shifted.alerts + reverted.alerts} == {shifted.alerts[0].id}
    assert (reverted.score[10:] < 1).all()


def test_persistent_shift_is_one_incident_across_fine_tunes():
    values = 50 + 2 * make_noise(3000)
    values[1000:, 0] += 50
    values[2700, 0] += 20
    settings = SETTINGS | {"learning": {"effort": 0.1, "every": 300}}
    result = api.backtest(
        DetectorHarness().make_frame(values), settings, train_rows=1000, forecasts=False
    )
    flagged = result.scores["anomalous"].to_numpy()
    assert len(result.summary["learning"]) > 1
    assert flagged[:500].all() and not flagged[800:1700].any() and flagged[1700]
    assert result.summary["incidents"] == {"anomaly": 1} and result.alerts[-1].lasting


def test_large_spike_does_not_mask_later_spike(make_warm_harness):
    values = make_noise(1070)
    values[1030, 1], values[1050, 1] = 100, 8
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert set(np.flatnonzero(result.score >= 1)) - {*range(31, 40), *range(51, 60)} == {30, 50}
    assert result.scores.channel[[30, 50], 0].tolist() == [1, 1]
    assert result.scores.actual[50, 0] == 8 and abs(result.scores.expected[50, 0]) < 2


def test_large_spike_on_short_cycle_decays_and_does_not_mask_later_spike(small_model):
    values = make_waves(1100, seed=8).select(SETTINGS["channels"]).to_numpy().copy()
    values[1030, 0] += 10
    values[1050, 0] += 3
    harness = DetectorHarness()
    harness.pipeline.activate_version(small_model)
    harness.score_values(values[:1000], is_history=True)
    flagged = np.flatnonzero(harness.score_values(values[1000:]).score >= 1)
    assert set(flagged) - {*range(31, 40), *range(51, 60)} == {30, 50}


def test_small_change_of_constant_channel_is_normal(make_warm_harness):
    values = make_noise(1100)
    values[:, 0] = np.repeat([5, 5.001, 9], [1000, 99, 1])
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert np.isfinite(result.score).all()
    assert np.flatnonzero(result.score >= 1).tolist() == [99]


def test_stuck_channel_is_reported_and_does_not_mask_others(make_warm_harness):
    values = 20 + make_noise(2300)
    values[1000:2200, 2] = 20.1
    values[2000, 0] += 10
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert (result.score[30:500] >= 1).all() and (result.scores.channel[30:500, 0] == 2).all()
    assert result.alerts[0].summary == "flow is stuck at 20.1."
    assert result.score[999] < 1 <= result.score[1000] and result.scores.channel[1000, 0] == 0
    assert result.events.count(OPENED) == 1 and result.events[-1] == RESOLVED
    assert result.alerts[-1].time >= MONDAY + 2200 * MINUTE


@pytest.mark.parametrize("is_slow", [False, True])
def test_broken_correlation_is_attributed_to_both_channels(make_warm_harness, is_slow):
    common = np.sin(np.arange(1200) / 15) if is_slow else make_noise(1200, seed=1)[:, 0].clip(-2, 2)
    values = make_noise(1200) * [0.05, 0.05, 1]
    values[:, 0] += common
    values[:, 1] += np.where(np.arange(1200) < 1050, common, -common)
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert (result.score[:50] < 1).all() and (result.score[60:] >= 1).mean() > 0.6
    assert {cause.channel for cause in result.alerts[0].channels[:2]} == {"temp", "rpm"}


def test_tripled_spread_is_anomalous(make_warm_harness):
    values = make_noise(1400)
    values[1000:, 1] *= 3
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert (result.score[50:] >= 1).mean() > 0.8
    assert result.events == [OPENED] and result.alerts[0].channels[0].channel == "rpm"


def test_persistent_spread_keeps_incident_open_until_it_reverts(make_warm_harness):
    values = make_noise(3000)
    values[1000:2500, 1] *= 6
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert (result.score[900:] >= 1).mean() < 0.01
    assert result.events == [OPENED, UPDATED, RESOLVED]
    assert result.alerts[-1].time > MONDAY + 2500 * MINUTE


def test_sustained_anomaly_ranks_above_an_isolated_one():
    values = make_noise(2300)
    values[1100:1110, 0] += 8
    values[2000:, 0] += 8
    score = DetectorHarness(values[:1000]).score_values(values[1000:]).score
    assert 1 < 1.3 * score[100:110].max() < score[-20:].mean()


def test_only_configured_direction_is_anomalous(make_warm_harness):
    values = 50 + make_noise(2100)
    values[1000:2000, 0], values[2050:, 0] = 0, values[2050:, 0] + 10
    result = make_warm_harness(
        values[:1000], {"channels": {"temp": {"direction": "up"}}}
    ).score_values(values[1000:])
    assert (result.score[:1050] < 1).all() and (result.score[1052:] >= 1).all()


def test_deviation_below_min_deviation_is_normal(make_warm_harness):
    values = make_noise(1200, seed=2)
    values[1020, 0], values[1050:1100, 0], values[1150, 0] = 15, values[1050:1100, 0] + 12, 30
    result = make_warm_harness(
        values[:1000], {"channels": {"temp": {"min_deviation": 20}}}
    ).score_values(values[1000:])
    assert np.flatnonzero(result.score >= 1)[0] == 150


def test_score_oscillating_around_threshold_is_one_incident(make_warm_harness):
    values = make_noise(1600)
    values[1000:1400, 0] += np.resize(np.repeat([3, 0], 10), 400)
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert np.diff(result.score >= 1).sum() > 10
    assert result.events == [OPENED, RESOLVED]


def test_rows_are_not_scored_or_learned_while_off_or_settling(make_warm_harness):
    def make_work_shift(seed):
        amps = np.concatenate([np.zeros(60), [30, 12], np.full(238, 8)])
        return np.stack([amps, amps > 0, amps / 4], 1) + make_noise(300, seed) * [0.1, 0, 0.1]

    running = {"detection": {"running": {"channel": "rpm", "settling": "3m"}}}
    harness = make_warm_harness(np.vstack([make_work_shift(seed) for seed in range(4)]), running)
    scores = harness.score_values(make_work_shift(9)).scores
    assert (
        scores.status.tolist()
        == [ScoreStatus.OFF] * 60 + [ScoreStatus.SETTLING] * 3 + [ScoreStatus.OK] * 237
    )
    assert np.isnan(scores.score[:63]).all() and (scores.score[63:] < 1).all()
    assert not scores.learnable[:63].any() and len(set(scores.history[:63])) == 1


@pytest.mark.parametrize("spikes", [[130, 410, 690, 900], [0, 500], [5, 60, 500]])
def test_spikes_in_history_do_not_mask_faults(make_warm_harness, spikes):
    values = make_noise(1300)
    values[spikes, 0] = 200
    values[1050, 0], values[1200:, 0] = 10, values[1200:, 0] + 5
    result = make_warm_harness(values[:1000]).score_values(values[1000:])
    assert result.score[50] >= 1 and (result.score[215:] >= 1).all()


def test_frequent_idle_value_is_not_stuck():
    wind = np.sin(np.arange(4000) / 50) + 0.05 * make_noise(4000)[:, 0]
    wind[3000:3400], wind[3600:] = 2, -2
    values = make_noise(4000, seed=1)
    values[:, 0] = 100 + 1500 * (wind.clip(-0.7, 0.7) + 0.7)
    result = DetectorHarness(values[:2000]).score_values(values[2000:])
    assert not [alert for alert in result.alerts if "stuck" in alert.summary]
    assert (result.score[1100:1400] < 1).all() and (result.score[1700:] < 1).all()


@pytest.mark.parametrize(("step", "train_model"), [(10, True), (60, False), (2, False)])
def test_weekday_start_is_normal_in_local_time_but_anomalous_on_sunday(step, train_model):
    # In Berlin, daylight saving time starts at the end of the fourth week.
    start, change = MONDAY + 8 * WEEK - HOUR, MONDAY + 12 * WEEK - 23 * HOUR
    time = np.arange(start, start + 5 * WEEK - HOUR, step * MINUTE)
    local = time - MONDAY + HOUR * (1 + (time >= change))
    day, hour = local // DAY % 7, local // HOUR % 24
    sunday = local // DAY == 13 * 7 - 1
    working = (hour >= 6) & (hour < 22) & ((day < 5) | sunday)
    values = make_noise(len(time)) + np.outer(working, [60, 30, 0])
    history_count = (local < 12 * WEEK).sum()
    settings = {"step": f"{step}m", "timezone": "Europe/Berlin"}
    result = DetectorHarness(values[:history_count], settings, train_model, start).score_values(
        values[history_count:]
    )
    assert (result.score[~sunday[history_count:]] < 1).all()
    assert (result.score[(sunday & working)[history_count:]] >= 1).mean() > 0.8
    assert result.events.count(OPENED) == 1


@pytest.mark.parametrize("rated", [14, 100])
def test_input_only_channel_shifts_expectation_and_never_alerts(rated):
    row = np.arange(3400)
    wind = 8 + 3 * np.sin(row / 37) + 2 * np.sin(row / 11) + 0.7 * make_noise(3400, seed=3)[:, 0]
    wind[3000:3100] += 20 * np.sin(np.linspace(0, np.pi, 100))
    wind[3300:] = 10 + 0.7 * make_noise(100, seed=4)[:, 0]
    values = make_noise(3400) * [0, 15, 1]
    values[:, 0], values[:3300, 1] = wind, values[:3300, 1] + wind[:3300].clip(0, rated) ** 3
    harness = DetectorHarness(
        values[:2900], {"channels": {"temp": {"input_only": True}}}, train_model=True
    )
    result = harness.score_values(values[2900:])
    assert (result.score[:400] < 1).all() and (result.score[402:] >= 1).all()
    assert 0 not in result.scores.channel
    assert result.events == [OPENED] and result.alerts[0].channels[0].expected > 500


def test_full_rotation_of_circular_channel_is_normal():
    values = make_noise(1300)
    values[:, 0] *= 5
    values[500:560, 0] += np.linspace(0, 360, 60)
    values[1250:, 0] += 120
    values[:, 0] %= 360
    result = DetectorHarness(
        values[:400], {"channels": {"temp": {"kind": "circular"}}}
    ).score_values(values[400:])
    assert (result.score[250:850] < 1).all() and (result.score[852:] >= 1).all()
    assert abs(result.scores.expected[870, 0] - 180) > 160


def test_reconstruction_score_flags_a_broken_nonlinear_relation(small_model):
    values = make_waves(1200, seed=5).select(SETTINGS["channels"]).to_numpy().copy()
    values[1100:, 2] = 3 + np.random.default_rng(0).permutation(values[1100:, 2] - 3)
    scores_by_model = {}
    for version in (None, small_model):
        harness = DetectorHarness()
        if version:
            harness.pipeline.activate_version(version)
        harness.score_values(values[:1000], is_history=True)
        scores_by_model[bool(version)] = harness.score_values(values[1000:]).scores
    assert np.isnan(scores_by_model[False].reconstruction).all()
    assert (
        0
        < scores_by_model[True].reconstruction[:100].max()
        < 1
        <= scores_by_model[True].reconstruction[100:].max()
    )
    assert scores_by_model[True].score[100:].mean() > scores_by_model[False].score[100:].mean() > 1


def test_score_stays_normal_when_network_is_activated_or_replaced(small_model, noise_model):
    values = make_waves(1500, seed=6).select(SETTINGS["channels"]).to_numpy()
    harness = DetectorHarness()
    warm_up_scores = harness.score_values(values[:500]).scores
    assert (warm_up_scores.status[:100] == ScoreStatus.WARMING_UP).all() and np.isnan(
        warm_up_scores.score[:100]
    ).all()
    assert warm_up_scores.progress[49] == 0.5 and warm_up_scores.history[-1] == 500
    for version, segment in ((noise_model, values[500:1000]), (small_model, values[1000:])):
        harness.pipeline.activate_version(version)
        score = harness.score_values(segment).score
        assert (score > 0).all() and (score < 1).all()
