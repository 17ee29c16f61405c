import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from stream.batches.alerts import Cause
from stream.batches.readings import InputStatistics, Rejection
from stream.batches.results import PipelineResults
from stream.batches.training import LearningEvent
from stream.config.base import HOUR, MINUTE, WEEK
from stream.monitor import Monitor
from stream.monitor.incident_tracker import MAX_SERIES_PER_KIND
from stream.monitor.prometheus import create_registry
from testkit.batches import START_TIME, make_alert, make_config, make_scored_batch
from tests.fixtures.monitoring import find_executable

UNESCAPED_NAME = 'a"b\\c\n</script>=cmd()'


class MonitorHarness:
    """A monitor whose clock returns `now`, which the test advances."""

    def __init__(self, channels=("temp", "rpm"), **settings):
        self.now = START_TIME
        self.monitor = Monitor(make_config(channels, **settings), lambda: self.now)

    def observe_rows(self, device_count, step_count=3, **options):
        values = np.full((step_count, device_count, len(self.monitor.config.channels)), 5.0)
        self.monitor.groups[None].observe_results(
            PipelineResults([make_scored_batch(values, **options)])
        )

    def observe_alerts(self, *alerts, **options):
        self.monitor.groups[None].observe_results(PipelineResults(alerts=list(alerts)), **options)

    def scrape_text(self):
        with self.monitor.track_delivery():
            return generate_latest(create_registry(self.monitor)).decode()

    def scrape_metric(self, name, label, **expected_labels):
        """Return the values of metric `name`, by `label`, of the series with `expected_labels`."""
        return {
            sample.labels[label]: sample.value
            for family in text_string_to_metric_families(self.scrape_text())
            for sample in family.samples
            if sample.name == f"sensorcast_{name}"
            and expected_labels.items() <= sample.labels.items()
        }

    def scrape_incident_devices(self):
        return set(self.scrape_metric("incident", "device"))


@pytest.fixture
def harness():
    return MonitorHarness()


@pytest.fixture
def populated_harness(harness):
    harness.observe_rows(2, device_names=[UNESCAPED_NAME, "plain"])
    harness.observe_alerts(make_alert(UNESCAPED_NAME))
    harness.monitor.record_latency(0.2)
    harness.monitor.record_input_statistics(
        InputStatistics(Counter(used=9, late=2), [Rejection(0, "late")])
    )
    harness.monitor.groups[None].record_model_version(
        {"id": "v1", "network": "card", "validation_loss": 0.3}
    )
    harness.monitor.groups[None].record_learning_event(
        LearningEvent(action="promoted", time=START_TIME, model="v1")
    )
    return harness


@pytest.mark.service
def test_metrics_pass_promtool_check(populated_harness):
    command = [find_executable("promtool"), "check", "metrics"]
    result = subprocess.run(
        command, input=populated_harness.scrape_text(), capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_docs_list_exactly_the_exported_metrics(populated_harness):
    docs = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    documented = set(re.findall(r"^\| `(\w+)` \| (?:gauge|counter|histogram)", docs, re.M))
    assert documented == set(
        re.findall(r"# TYPE sensorcast_(\w+)", populated_harness.scrape_text())
    )


def test_worker_events_are_exported(populated_harness):
    assert populated_harness.scrape_incident_devices() == {UNESCAPED_NAME}
    assert populated_harness.scrape_metric("readings_total", "outcome") == {"used": 9, "late": 2}
    assert populated_harness.scrape_metric("dead_letters_total", "reason") == {"late": 1}
    assert populated_harness.scrape_metric("learning_decisions_total", "action")["promoted"] == 1
    assert populated_harness.scrape_metric("model_info", "model") == {"v1": 1}
    buckets = populated_harness.scrape_metric("latency_seconds_bucket", "le")
    assert (buckets["0.1"], buckets["0.25"], buckets["+Inf"]) == (0, 1, 1)


def test_errors_are_summed_by_channel(harness):
    harness.observe_rows(2, step_count=2, errors=np.array([[[0.5, 3]], [[-1.5, np.nan]]]))
    expected = {
        "targets_total": {"temp": 4, "rpm": 2},
        "mae": {"temp": 1, "rpm": 3},
        "rmse": {"temp": 1.25**0.5, "rpm": 3},
        "skill": {"temp": 0.5, "rpm": -0.5},
        "coverage": {"temp": 0.5, "rpm": 0},
    }
    for name, values in expected.items():
        assert harness.scrape_metric(f"forecast_{name}", "channel", lead="24") == pytest.approx(
            values
        )


def test_highest_forecast_errors_are_exported_within_the_device_limit():
    harness = MonitorHarness(metrics={"devices": 3})
    errors = np.full((40, 50, 2), 0.1)
    errors[:, 30], errors[:, 40, 0], errors[:, 40, 1], errors[0, 45, 0] = 2, 3, np.nan, 1e200
    harness.observe_rows(50, step_count=40, errors=errors)
    assert harness.scrape_metric("device_forecast_error", "device") == pytest.approx(
        {"d40": 3, "d30": 2, "d45": (20 + 7.9) / 80}, rel=0.05
    )
    assert set(harness.scrape_metric("anomaly_score", "device")) == {"d40", "d30", "d45"}
    harness.observe_alerts(make_alert("d40", kind="silence"))
    assert "d40" not in harness.scrape_metric("device_forecast_error", "device")


def test_incident_values_follow_its_alerts_with_fixed_labels(harness):
    def scrape_values():
        names = "incident_value", "incident_expected", "incident_score"
        return [harness.scrape_metric(name, "channel") for name in names]

    harness.observe_alerts(make_alert("d0"))
    assert scrape_values() == [{"temp": 9}, {"temp": 5}, {"temp": 3}]
    causes = Cause("rpm", 0.6, 100, 50), Cause("temp", 0.4, 12, 6)
    harness.observe_alerts(
        replace(make_alert("d0", "updated"), channels=causes, peak=8),
    )
    assert scrape_values() == [{"temp": 12}, {"temp": 6}, {"temp": 8}]


def test_unknown_score_has_no_series(harness):
    harness.observe_rows(2, score=np.array([np.nan, 0.5]))
    assert harness.scrape_metric("anomaly_score", "device") == {"d1": 0.5}
    assert harness.scrape_metric("devices", "status")["warming_up"] == 1


def test_circular_channel_is_exported_within_one_period():
    harness = MonitorHarness()
    harness.monitor = Monitor(
        make_config().with_overrides({"channels": {"rpm": {"kind": "circular"}}}), int
    )
    harness.monitor.groups[None].observe_results(
        PipelineResults([make_scored_batch(np.full((1, 1, 2), 725.0))])
    )
    assert harness.scrape_metric("device_value", "channel") == {"temp": 725, "rpm": 5}
    assert harness.scrape_metric("device_forecast", "channel") == {"temp": 724.5, "rpm": 4.5}
    names = "device_normal_lower", "device_expected", "device_normal_upper"
    assert [harness.scrape_metric(name, "channel")["rpm"] for name in names] == [4, 5, 6]


def test_alerting_devices_have_priority_under_the_device_limit():
    harness = MonitorHarness(metrics={"devices": 3})
    harness.observe_rows(50)
    harness.observe_alerts(make_alert("d40"), make_alert("d41"))
    harness.observe_rows(50, first_step=3)
    exported = set(harness.scrape_metric("anomaly_score", "device"))
    assert len(exported) == 3
    assert exported > {"d40", "d41"}
    harness.observe_alerts(make_alert("d42"), make_alert("d43"))
    assert harness.scrape_incident_devices() == {"d40", "d41", "d42", "d43"}


@pytest.mark.parametrize(("device_count", "channel_count"), [(20_000, 7), (20, 1000)])
def test_series_count_is_bounded(device_count, channel_count):
    harness = MonitorHarness([f"c{index}" for index in range(channel_count)])
    harness.observe_rows(device_count, step_count=1)
    assert harness.scrape_text().count("\n") < 8500
    assert sum(harness.scrape_metric("devices", "status").values()) == device_count
    assert (
        sum(harness.scrape_metric("forecast_targets_total", "channel", lead="1").values())
        == device_count * channel_count
    )


def test_unscored_devices_with_one_row_get_no_series(harness):
    harness.observe_rows(500, step_count=1, score=np.nan)
    for step in range(2):
        harness.observe_rows(2, step_count=1, first_step=step, first_slot=500, score=np.nan)
    assert set(harness.scrape_metric("device_value", "device")) == {"d500", "d501"}


def test_model_timestamp_is_that_of_its_training_data(harness):
    harness.monitor.groups[None].record_model_version(
        {"id": "v1", "network": "card", "time": START_TIME - WEEK}
    )
    assert harness.scrape_metric("model_timestamp_seconds", "pipeline") == {
        "pumps": (START_TIME - WEEK) / 1000
    }


def test_repeated_brief_incidents_of_a_device_count_once(harness):
    events = ("opened", "resolved")
    harness.observe_alerts(
        *(
            make_alert("d0", event, started=START_TIME + offset)
            for offset in range(300)
            for event in events
        )
    )
    harness.observe_alerts(make_alert("d1"), make_alert("d1", "resolved"))
    assert harness.scrape_incident_devices() == {"d0", "d1"}
    assert harness.scrape_metric("incidents_unlisted", "kind")["anomaly"] == 0


def test_series_limit_applies_per_kind_and_excess_is_counted(harness):
    harness.observe_alerts(
        *(make_alert(f"d{index}", kind="silence") for index in range(2000)), make_alert("anomalous")
    )
    assert "anomalous" in harness.scrape_incident_devices()
    assert harness.scrape_metric("incidents_open", "kind")["silence"] == 2000
    assert (
        harness.scrape_metric("incidents_unlisted", "kind")["silence"] == 2000 - MAX_SERIES_PER_KIND
    )


def test_brief_incident_is_held_from_its_first_scrape(harness):
    harness.observe_alerts(make_alert("d0"), make_alert("d0", "resolved"))
    harness.now += 20 * MINUTE
    assert harness.scrape_incident_devices() == {"d0"}
    harness.now += 2 * MINUTE
    assert harness.scrape_incident_devices() == {"d0"}
    assert harness.scrape_metric("incidents_open", "kind")["anomaly"] == 0
    harness.now += 2 * MINUTE
    assert harness.scrape_incident_devices() == set()


def test_undelivered_brief_incident_expires(harness):
    harness.observe_alerts(make_alert("d0"), make_alert("d0", "resolved"))
    harness.now += 2 * HOUR
    assert harness.scrape_incident_devices() == set()


def test_long_incident_keeps_its_labels_and_is_not_held(harness):
    harness.observe_alerts(make_alert("d0"))
    harness.scrape_incident_devices()
    harness.now += 10 * MINUTE
    harness.observe_alerts(make_alert("d0", "updated", channel="rpm"))
    assert harness.scrape_metric("incident", "channel") == {"temp": 1}
    harness.observe_alerts(make_alert("d0", "resolved"))
    assert harness.scrape_incident_devices() == set()


def test_incidents_with_equal_labels_share_one_series(harness):
    harness.observe_alerts(
        make_alert("d0"),
        make_alert("d0", "resolved"),
        make_alert("d0", started=START_TIME + MINUTE),
    )
    assert harness.scrape_text().count("sensorcast_incident{") == 1


def test_historical_incidents_are_exported_only_if_open_after_the_backlog(harness):
    week_ago = {"started": START_TIME - WEEK}
    harness.monitor.record_heartbeat(is_caught_up=False)
    harness.observe_alerts(
        make_alert("closed", **week_ago), make_alert("open", **week_ago), make_alert("recent")
    )
    assert harness.scrape_incident_devices() == {"recent"}
    harness.observe_alerts(make_alert("closed", "resolved", **week_ago))
    harness.monitor.record_heartbeat(is_caught_up=True)
    assert harness.scrape_incident_devices() == {"recent", "open"}


def test_old_incidents_are_exported_outside_a_backlog(harness):
    harness.observe_alerts(
        make_alert("d0", started=START_TIME - WEEK),
        make_alert("d0", "resolved", started=START_TIME - WEEK),
    )
    assert harness.scrape_incident_devices() == {"d0"}


def test_silent_device_has_no_gauges_until_its_next_row(harness):
    last_row = make_scored_batch(np.ones((1, 2, 2)))
    harness.monitor.groups[None].observe_results(
        PipelineResults([last_row], [make_alert("d0", kind="silence")])
    )
    assert set(harness.scrape_metric("device_value", "device")) == {"d1"}
    assert harness.scrape_metric("devices", "status")["silent"] == 1
    harness.observe_alerts(make_alert("d0", "resolved", kind="silence"))
    harness.observe_rows(2, first_step=50)
    assert set(harness.scrape_metric("device_value", "device")) == {"d0", "d1"}
    assert harness.scrape_metric("devices", "status")["silent"] == 0


def test_series_move_with_a_device_to_its_next_worker(harness):
    harness.observe_rows(3)
    harness.observe_alerts(make_alert("d0"))
    harness.monitor.groups[None].release_devices(["d0"])
    harness.monitor.groups[None].observe_results(PipelineResults(evicted_devices=["d1"]))
    assert set(re.findall(r'device="(\w+)"', harness.scrape_text())) == {"d2"}
    assert sum(harness.scrape_metric("devices", "status").values()) == 1

    next_worker = MonitorHarness()
    next_worker.monitor.record_heartbeat(is_caught_up=False)
    next_worker.monitor.groups[None].restore_devices(
        ["d0"], [make_alert("d0", started=START_TIME - WEEK)]
    )
    assert next_worker.scrape_incident_devices() == {"d0"}
    assert next_worker.scrape_metric("incidents_opened_total", "kind")["anomaly"] == 0


def test_drift_is_exported(harness):
    errors = np.random.default_rng(0).normal(size=(1500, 1, 2))
    errors[1000:, :, 1] *= 3
    harness.observe_rows(1, step_count=1500, errors=errors)
    assert harness.scrape_metric("drifts_total", "channel", signal="error") == {"temp": 0, "rpm": 1}
    assert harness.scrape_metric("drifting", "channel", signal="error") == {"temp": 0, "rpm": 1}
