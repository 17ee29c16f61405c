import json
import re
import runpy
import subprocess
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
import yaml
from msgspec.structs import replace

from stream.batches.alerts import Cause
from stream.batches.results import PipelineResults
from stream.config import load_config
from stream.config.base import parse_duration
from stream.web.server import run_http_server
from testkit.batches import make_alert, make_config, make_scored_batch
from testkit.waiting import wait_until
from tests.fixtures.monitoring import DEPLOY_DIRECTORY, find_executable

RULE_TEST_FILES = "prometheus/tests.yml", "prometheus/tests-hours.yml"


def load_yaml(name):
    return yaml.safe_load((DEPLOY_DIRECTORY / name).read_text())


def load_rules(name):
    return [rule for group in load_yaml(f"prometheus/{name}")["groups"] for rule in group["rules"]]


def run_command(*command):
    result = subprocess.run(command, cwd=DEPLOY_DIRECTORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.service
def test_configs_are_valid_and_rule_tests_pass():
    assert "SUCCESS" in run_command(
        find_executable("promtool"), "check", "config", "prometheus/prometheus.yml"
    )
    assert "SUCCESS" in run_command(find_executable("promtool"), "test", "rules", *RULE_TEST_FILES)
    assert "SUCCESS" in run_command(
        find_executable("amtool"), "check-config", "alertmanager/alertmanager.yml"
    )


def test_every_rule_has_a_test_case():
    cases = [case for name in RULE_TEST_FILES for case in load_yaml(name)["tests"]]
    alerts = [check for case in cases for check in case["alert_rule_test"] if check["exp_alerts"]]
    queries = {check["expr"] for case in cases for check in case.get("promql_expr_test", [])}
    assert {check["alertname"] for check in alerts} == {
        rule["alert"] for rule in load_rules("alerts.yml")
    }
    assert queries >= {rule["record"] for rule in load_rules("recording.yml")}


@pytest.mark.parametrize("rule", load_rules("alerts.yml"), ids=lambda rule: rule["alert"])
def test_alert_has_severity_annotations_and_runbook(rule):
    assert rule["labels"]["severity"] in ("page", "ticket")
    assert set(rule["annotations"]) - {"dashboard"} == {"summary", "description", "runbook"}
    runbook = json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/runbook.json").read_text())
    [panel_id] = [panel["id"] for panel in runbook["panels"] if panel["title"] == rule["alert"]]
    assert rule["annotations"]["runbook"].endswith(f"/d/{runbook['uid']}?viewPanel={panel_id}")
    assert f"\n## {rule['alert']}\n" in (DEPLOY_DIRECTORY.parent / "docs/runbook.md").read_text()
    pending_ms = parse_duration(rule["for"])
    assert rule["labels"].get("scope") != "device" or pending_ms < make_config().metrics.hold


@pytest.mark.service
def test_fleet_incident_pages_once_and_inhibits_only_its_kind(monitoring_stack):
    with run_http_server(make_config(http={"port": 0}, metrics={"hold": "6s"})) as server:
        server.monitor.record_heartbeat(is_ready=True)
        server.monitor.groups[None].observe_results(
            PipelineResults([make_scored_batch(np.ones((1, 3000, 2)))])
        )
        monitoring_stack.start_prometheus([f"127.0.0.1:{server.port}"])
        anomalous_devices = [f"d{number}" for number in range(2000)]
        alerts = [make_alert(device) for device in anomalous_devices] + [
            make_alert("d2999", kind="silence")
        ]
        server.monitor.groups[None].observe_results(PipelineResults(alerts=alerts))
        wait_until(lambda: monitoring_stack.find_notifications(alertname="DeviceSilent"))
        assert monitoring_stack.run_query(
            'ALERTS{alertname="DeviceAnomalous", alertstate="firing"}'
        )
        server.monitor.groups[None].observe_results(
            PipelineResults(alerts=[make_alert(device, "resolved") for device in anomalous_devices])
        )
        wait_until(
            lambda: monitoring_stack.find_notifications("resolved", alertname="FleetIncident")
        )
    alert_names = {alert["labels"]["alertname"] for alert in monitoring_stack.notifications}
    assert alert_names - {"WorkerAbsent"} == {"FleetIncident", "DeviceSilent"}


@pytest.mark.service
def test_page_has_values_and_links_and_keeps_its_identity_when_values_change(monitoring_stack):
    device = 'north/pump "1" & \\ 50%'
    alert = make_alert(device)
    with run_http_server(make_config(http={"port": 0}, metrics={"hold": "6s"})) as server:
        server.monitor.record_heartbeat(is_ready=True)
        server.monitor.groups[None].observe_results(PipelineResults(alerts=[alert]))
        monitoring_stack.start_prometheus([f"127.0.0.1:{server.port}"])
        page, *_ = wait_until(lambda: monitoring_stack.find_notifications(device=device))
        assert page["annotations"]["description"].startswith(
            "temp read 9, expected 5, with a score of 3.00."
        )
        assert "grafana_url" not in page["labels"]
        link = urlsplit(page["annotations"]["dashboard"])
        assert link[:3] == ("http", "localhost:3000", "/d/sensorcast-device")
        assert parse_qs(link.query) == {"var-pipeline": ["pumps"], "var-device": [device]}
        assert page["annotations"]["runbook"].startswith("http://localhost:3000/d/")

        update = replace(alert, event="updated", peak=8, channels=(Cause("temp", 1, 12, 6),))
        server.monitor.groups[None].observe_results(PipelineResults(alerts=[update]))
        wait_until(lambda: monitoring_stack.run_query("sensorcast_incident_value == 12"))
        server.monitor.groups[None].observe_results(
            PipelineResults(alerts=[replace(update, event="resolved")])
        )
        resolved, *_ = wait_until(
            lambda: monitoring_stack.find_notifications("resolved", device=device)
        )
    assert resolved["annotations"]["description"].startswith("temp read 12, expected 6")
    assert resolved["fingerprint"] == page["fingerprint"]


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_committed_dashboards_are_current():
    generated = runpy.run_path(str(DEPLOY_DIRECTORY / "grafana/generate.py"))[
        "generate_dashboards"
    ]()
    committed = {
        file.name: file.read_text() for file in (DEPLOY_DIRECTORY / "grafana/dashboards").iterdir()
    }
    assert committed == generated, "run python deploy/grafana/generate.py"
    for text in committed.values():
        dashboard = json.loads(text)
        variables = {variable["name"] for variable in dashboard["templating"].get("list", [])}
        assert set(re.findall(r"\$([a-z]+)", text)) <= variables
        assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])


@pytest.mark.service
def test_compose_file_is_valid_and_publishes_on_loopback_only():
    text = run_command(
        find_executable("docker-compose"), "-f", "compose.yaml", "config", "--format", "json"
    )
    services = json.loads(text)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {
        "127.0.0.1"
    }
    mounts = [mount for service in services for mount in service.get("volumes", [])]
    assert all(
        (DEPLOY_DIRECTORY / mount["source"]).exists() for mount in mounts if mount["type"] == "bind"
    )


def test_kubernetes_manifests_match_their_config():
    config = load_config(DEPLOY_DIRECTORY / "kubernetes/config.yaml")
    deployment = next(
        yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes/workers.yaml").read_text())
    )
    [worker] = deployment["spec"]["template"]["spec"]["containers"]
    scaling = load_yaml("kubernetes/scaling.yaml")["spec"]
    assert worker["ports"][0]["containerPort"] == config.http.port
    assert scaling["triggers"][0]["metadata"]["consumerGroup"] == config.name
    assert scaling["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
