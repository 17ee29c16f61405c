import dataclasses
import re
import subprocess

import numpy as np
import pytest
import yaml
from msgspec.structs import replace

from stream.batches.readings import InputStatistics, Rejection
from stream.batches.results import PipelineResults
from stream.config.base import MINUTE
from stream.monitor.metric_labels import RESERVED_LABEL_NAMES, map_label_names
from stream.web.live_api import get_device_view, get_fleet_view, get_model_view
from testkit.batches import make_alert, make_scored_batch
from tests.fixtures.monitoring import DEPLOY_DIRECTORY, find_executable
from tests.monitor.test_prometheus import UNESCAPED_NAME, MonitorHarness

GROUP_SETTINGS = {
    "input": {"labels": ["site", "kind", "asset tag"]},
    "groups": {
        "fans": {"match": {"kind": "fan"}, "step": "10s"},
        "kilns": {"match": {"kind": "kiln"}, "channels": ["temp", "gas", "draft"]},
    },
}
FAN_LABELS = [{"site": "north", "kind": "fan"}, {"site": "south", "kind": "fan"}]
KILN_LABELS = [{"site": "north-east", "kind": "kiln", "asset tag": UNESCAPED_NAME}]


def observe_labelled_rows(group, labels, step_count=3, **options):
    """Observe rows of one device for each entry of `labels`."""
    values = np.full((step_count, len(labels), len(group.config.channels)), 5.0)
    batch = dataclasses.replace(make_scored_batch(values, **options), labels=labels * step_count)
    group.observe_results(PipelineResults([batch]))


def observe_alert(group, device, labels, event="opened"):
    alert = replace(make_alert(device, event), labels=labels)
    group.observe_results(PipelineResults(alerts=[alert]))


def populate_groups(monitor):
    """Add the fans d0 and d1, and a kiln that is also named d0 and has an incident."""
    observe_labelled_rows(monitor.groups["fans"], FAN_LABELS)
    observe_labelled_rows(monitor.groups["kilns"], KILN_LABELS, score=3, errors=2)
    observe_alert(monitor.groups["kilns"], "d0", KILN_LABELS[0])
    monitor.groups["kilns"].record_model_version({"id": "v2", "network": "card"})


@pytest.fixture
def harness():
    harness = MonitorHarness(**GROUP_SETTINGS)
    populate_groups(harness.monitor)
    return harness


def test_each_group_has_its_own_channels_errors_and_model(harness):
    assert harness.scrape_metric("rows_total", "group") == {"fans": 6, "kilns": 3}
    assert harness.scrape_metric("forecast_mae", "group", channel="temp") == {
        "fans": 0.5,
        "kilns": 2,
    }
    assert set(harness.scrape_metric("drifting", "channel", group="fans")) == {"temp", "rpm"}
    assert harness.scrape_metric("model_info", "group") == {"kilns": 1}
    assert harness.scrape_metric("incidents_open", "group", kind="anomaly") == {
        "fans": 0,
        "kilns": 1,
    }
    assert 'sensorcast_ready{pipeline="pumps"}' in harness.scrape_text()
    assert not harness.monitor.has_network


@pytest.mark.parametrize("name", ["incident", "incident_value", "anomaly_score", "device_value"])
def test_device_series_have_the_group_and_labels(harness, name):
    labels = {"group": "kilns", "device": "d0", "site": "north-east", "label_kind": "kiln"}
    assert set(harness.scrape_metric(name, "asset_tag", **labels)) == {UNESCAPED_NAME}


def test_config_without_groups_or_labels_exports_neither():
    harness = MonitorHarness()
    observe_labelled_rows(harness.monitor.groups[None], FAN_LABELS)
    observe_alert(harness.monitor.groups[None], "d0", FAN_LABELS[0])
    assert harness.scrape_incident_devices() == {"d0"}
    assert not re.search(r"group=|site=|label_", harness.scrape_text())


@pytest.mark.service
def test_grouped_metrics_pass_promtool_check(harness):
    command = [find_executable("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=harness.scrape_text(), capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_incident_keeps_its_labels_after_they_change_and_after_eviction(harness):
    kilns, moved_labels = harness.monitor.groups["kilns"], {"site": "west", "kind": "kiln"}
    observe_labelled_rows(kilns, [moved_labels], first_step=3)
    observe_alert(kilns, "d0", moved_labels, "updated")
    assert set(harness.scrape_metric("anomaly_score", "site", group="kilns")) == {"west"}
    observe_alert(kilns, "d0", {}, "resolved")
    kilns.release_devices(["d0"])
    assert harness.scrape_metric("incident", "site") == {"north-east": 1}
    harness.now += 4 * MINUTE
    assert harness.scrape_incident_devices() == set()


def test_rejections_of_a_restored_device_have_its_labels(harness):
    harness.monitor.groups["fans"].restore_devices(["d7"], [], [FAN_LABELS[1]])
    rejections = [Rejection(0, "malformed", device=device) for device in ("d7", "unknown")] * 3
    harness.monitor.record_input_statistics(InputStatistics(rejections=rejections))
    assert harness.scrape_metric("device_rejections", "device") == {"d7": 3, "unknown": 3}
    assert harness.scrape_metric("device_rejections", "device", group="fans", site="south") == {
        "d7": 3
    }


def test_groups_share_the_device_limit_and_labels_add_no_series():
    harness = MonitorHarness(**GROUP_SETTINGS, metrics={"devices": 10})
    for group in harness.monitor.groups.values():
        observe_labelled_rows(group, [{"site": f"site-{index}"} for index in range(500)])
    assert harness.scrape_text().count("sensorcast_anomaly_score{") == 10
    assert len(set(re.findall(r'site="[^"]*"', harness.scrape_text()))) == 5


def test_label_names_are_valid_distinct_and_unreserved():
    expected = {
        "site": "site",
        "meta_site": "meta_site",
        "meta.site": "meta_site_2",
        "label_kind": "label_kind",
        "kind": "label_kind_2",
        "job": "label_job",
        "__name__": "label___name__",
        "exported_site": "label_exported_site",
        "3rd": "label_3rd",
        "größe": "gr__e",
        'a"}\n': "a___",
    }
    assert map_label_names(expected) == map_label_names(reversed(expected)) == expected


def test_reserved_names_are_documented_and_cover_the_rules():
    docs = (DEPLOY_DIRECTORY.parent / "docs/metrics.md").read_text()
    reserved_text = re.search(r"The reserved names are (.*?)\.\n", docs, re.S)[1]
    assert set(re.findall(r"`(\w+)`", reserved_text)) == RESERVED_LABEL_NAMES
    for name in ("alerts.yml", "recording.yml"):
        for rule_group in yaml.safe_load((DEPLOY_DIRECTORY / "prometheus" / name).read_text())[
            "groups"
        ]:
            for rule in rule_group["rules"]:
                dropped = re.findall(r"max without \((.*?)\)", rule["expr"])
                names = {*rule.get("labels", ()), *re.findall(r"\w+", " ".join(dropped))}
                assert names <= RESERVED_LABEL_NAMES


@pytest.mark.parametrize(
    ("search", "expected_ids"),
    [
        ("", ["kilns:d0", "d0", "d1"]),
        ("North", ["kilns:d0", "d0"]),
        ("site=north", ["d0"]),
        ("group=fans d1", ["d1"]),
        ("kiln south", []),
        ("site", []),
    ],
)
def test_search_matches_names_groups_and_labels(harness, search, expected_ids):
    ranking = get_fleet_view(harness.monitor, search)["ranking"]
    assert [entry["name"] for entry in ranking] == expected_ids


def test_views_describe_the_group_of_the_device(harness):
    fleet = get_fleet_view(harness.monitor)
    assert (fleet["device_count"], fleet["alerting_device_count"], fleet["row_count"]) == (3, 1, 9)
    for device_id, group, step, channel_count in (
        ("d0", "fans", "10s", 2),
        ("kilns:d0", "kilns", "1m", 3),
    ):
        model, device = (
            get_model_view(harness.monitor, device_id),
            get_device_view(harness.monitor, device_id),
        )
        assert (model["group"], model["step"], len(device["channels"])) == (
            group,
            step,
            channel_count,
        )
    assert get_device_view(harness.monitor, "kilns:d1") is None
