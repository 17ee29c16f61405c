"""`overrides`, a channel's `sensitivity`, `open_after`, `resolve_after` and channel mutes."""

from dataclasses import replace

import numpy as np
import pytest

from stream.batches.readings import Readings
from stream.batches.scores import Scores
from stream.config import Config
from stream.config.base import MINUTE
from stream.config.root import merge_settings
from stream.errors import UserError
from stream.pipeline import Pipeline
from tests.detection.harness import MONDAY, DetectorHarness, make_noise

BASE_SETTINGS = {
    "step": "1m",
    "channels": ["temp", "rpm", "flow"],
    "input": {"labels": ["site"]},
    "forecast": {"members": ["seasonal"], "lookback": 8, "horizon": 2},
}
SITES = {"north/1": "north", "south/1": "south", "south/2": "south"}
HISTORY_ROW_COUNT = 600


def create_pipeline(**settings):
    return Pipeline(Config.from_settings(merge_settings(BASE_SETTINGS, settings)))


def create_harness(**settings):
    settings = merge_settings(BASE_SETTINGS, settings)
    return DetectorHarness(make_noise(HISTORY_ROW_COUNT), settings)


def make_fault(row_count, offsets, seed=1):
    """Return `row_count` rows with `offsets`, and then 100 normal rows."""
    values = make_noise(row_count + 100, seed)
    values[:row_count] += offsets
    return values


def run_fleet(pipeline, values, sites=SITES, start_row=0):
    """Send `values` from each device of `sites`. Return the scores by device, and the alerts."""
    times = np.repeat(MONDAY + MINUTE * (start_row + np.arange(len(values))), len(sites))
    readings = Readings.from_table(
        list(sites),
        np.tile(np.arange(len(sites)), len(values)),
        times,
        values.repeat(len(sites), 0),
    )
    readings = replace(readings, device_labels=[{"site": site} for site in sites.values()])
    results = pipeline.process_readings(readings), pipeline.flush_open_rows()
    batches = [batch for result in results for batch in result.scored_batches]
    devices = np.concatenate([batch.rows.device for batch in batches])
    scores = Scores.concatenate([batch.scores for batch in batches]).score
    alerts = [alert for result in results for alert in result.alerts]
    return {device: scores[devices == device] for device in sites}, alerts


def test_each_device_is_scored_as_with_its_merged_settings():
    values = np.concatenate([make_noise(HISTORY_ROW_COUNT), make_fault(10, [20, 0, 0])])
    south = {"detection": {"sensitivity": 0.7}, "channels": {"temp": {"min_deviation": 30}}}
    last = {"channels": {"temp": {"min_deviation": 5, "sensitivity": 2}}}
    overrides = [{"match": {"site": "south"}, **south}, {"match": {"device": "*/2"}, **last}]
    scores, alerts = run_fleet(create_pipeline(overrides=overrides), values)
    assert {alert.device for alert in alerts} == {"north/1", "south/2"}
    for device, settings in zip(SITES, [{}, south, merge_settings(south, last)], strict=True):
        expected_scores, _ = run_fleet(create_pipeline(**settings), values)
        np.testing.assert_array_equal(scores[device], expected_scores[device])


def test_changed_settings_keep_the_state_and_follow_a_changed_label():
    previous = create_pipeline()
    run_fleet(previous, make_noise(HISTORY_ROW_COUNT))
    pipeline = create_pipeline(
        overrides=[{"match": {"site": "south"}, "detection": {"sensitivity": 0.01}}],
        detection={"open_after": "2m", "resolve_after": "5m"},
        channels={"rpm": {"sensitivity": 0.5}},
    )
    assert pipeline.store.get_layout() == previous.store.get_layout()
    records = previous.store.export_records(previous.find_slots(list(SITES)))
    pipeline.store.restore_records(list(SITES), records)
    fault = make_fault(10, [20, 0, 0])
    _, alerts = run_fleet(pipeline, fault, start_row=HISTORY_ROW_COUNT)
    assert {alert.device for alert in alerts} == {"north/1"}
    sites = SITES | {"north/1": "south", "south/2": "north"}
    _, alerts = run_fleet(pipeline, fault, sites, HISTORY_ROW_COUNT + len(fault))
    assert {alert.device for alert in alerts} == {"south/2"}


def test_limits_and_silence_are_overridden():
    override = {
        "match": {"device": "south/1"},
        "detection": {"silence": "2h"},
        "channels": {"temp": {"limits": [None, 50]}},
    }
    pipeline = create_pipeline(overrides=[override])
    _, alerts = run_fleet(pipeline, make_noise(20) + 100)
    assert [(alert.kind, alert.device) for alert in alerts] == [("forecast_limit", "south/1")]
    assert "rise above 50" in alerts[0].summary
    pipeline.advance_clock(MONDAY + 20 * MINUTE)
    alerts = pipeline.advance_clock(MONDAY + 80 * MINUTE).alerts
    assert {alert.device for alert in alerts} == {"north/1", "south/2"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"step": "5m"}, "`step` cannot be overridden"),
        ({"channels": {"temp": {"kind": "counter"}}}, "channels.temp.kind cannot be overridden"),
        ({"channels": {"tmep": {"sensitivity": 2}}}, "'tmep' is not one of `channels`"),
        ({"detection": {"sensitivty": 2}}, r"unknown key \(valid keys: sensitivity, open_after"),
        ({"detection": {"running": {"channel": "oil"}}}, "running.channel 'oil'"),
        ({"match": {"plant": "a"}}, "'plant' is neither"),
        ({"match": {"topic": "a"}}, "only a group matches `topic`"),
    ],
)
def test_invalid_override_is_rejected_at_startup(override, message):
    with pytest.raises(UserError, match=message):
        create_pipeline(overrides=[{"match": {"device": "*"}} | override])


def test_override_applies_to_the_groups_that_have_its_channel():
    groups = {"fans": {"channels": ["rpm"]}, "kilns": {"channels": ["gas"]}}
    settings = BASE_SETTINGS | {"groups": groups}
    override = {"match": {"device": "*"}, "channels": {"gas": {"sensitivity": 2}}}
    configs = Config.from_settings(settings | {"overrides": [override]}).resolve_groups()
    assert [Pipeline(each).store.channel_names for each in configs.values()] == [["rpm"], ["gas"]]
    with pytest.raises(UserError, match="'oil' is not one of `channels`"):
        Config.from_settings(settings | {"overrides": [override | {"channels": {"oil": {}}}]})


def test_channel_sensitivity_scales_only_that_channel():
    def get_peak_score(offsets, **settings):
        return create_harness(**settings).score_values(make_fault(10, offsets)).score.max()

    for offsets, expected_ratio in ([20, 0, 0], 0.25), ([0, 20, 0], 1):
        score = get_peak_score(offsets, channels={"temp": {"sensitivity": 0.25}})
        assert score / get_peak_score(offsets) == pytest.approx(expected_ratio, rel=0.15)


def test_open_after_and_resolve_after_set_the_delays():
    harness = create_harness(detection={"open_after": "10m", "resolve_after": "45m"})
    assert harness.score_values(make_fault(5, [30, 0, 0])).alerts == []
    start_time = harness.time
    opened, resolved = harness.score_values(make_fault(20, [30, 0, 0], seed=2)).alerts
    assert (opened.started, opened.time) == (start_time, start_time + 10 * MINUTE)
    assert 65 <= (resolved.time - start_time) // MINUTE <= 72


def test_channel_mute_covers_one_channel_until_it_ends():
    harness = create_harness(channels={"temp": {"range": [-100, 100], "limits": [None, 15]}})
    result = harness.score_values(make_fault(10, [30, 0, 0])[:10])
    assert {alert.kind for alert in result.alerts} == {"anomaly", "forecast_limit"}
    resolved = harness.apply_command("mute", channel="temp", until=harness.time + 330 * MINUTE)
    assert {alert.id for alert in resolved} == {alert.id for alert in result.alerts}
    assert harness.restart_pipeline() == []
    for offset in 30, 1000:
        result = harness.score_values(make_fault(10, [offset, 0, 0]))
        assert result.alerts == []
        assert np.isfinite(result.score).all()
    opened, _ = harness.score_values(make_fault(10, [30, 30, 0])).alerts
    assert opened.channels[0].channel == "rpm"
    assert ("anomaly", "opened") in harness.score_values(make_fault(10, [-30, 0, 0])).events


@pytest.mark.parametrize("channel", ["temp", None])
def test_unmute_ends_a_channel_mute(channel):
    harness = create_harness()
    harness.apply_command("mute", channel="temp")
    harness.apply_command("unmute", channel=channel)
    assert ("anomaly", "opened") in harness.score_values(make_fault(10, [30, 0, 0])).events
