"""End-to-end tests from Kafka to the pager and the dashboard queries, without mocks."""

import json
import re
import sys
from contextlib import ExitStack
from string import Template
from subprocess import Popen

import polars as pl
import pytest
import yaml

from stream.clock import get_wall_clock_ms
from stream.config import load_config
from stream.config.base import MINUTE
from stream.sources.simulator import CHANNELS
from testkit.broker import find_free_ports
from testkit.plant import SITES, add_fault, encode_plant_messages, make_plant_frame
from testkit.waiting import wait_until
from testkit.workers import CliProcess, ForkedCliProcess, invoke_cli, write_config_file
from tests.fixtures.models import SETTINGS, make_waves
from tests.fixtures.monitoring import DEPLOY_DIRECTORY

pytestmark = pytest.mark.service

DEVICE_COUNT, FAULT_STEPS, STEP_COUNT = 12, range(500, 512), 600
#: After `STEP_COUNT`, the same fault recurs, and then another channel has one.
REPEATED_FAULT_STEPS, OTHER_FAULT_STEPS = range(610, 622), range(680, 692)


def make_faulty_fleet():
    def is_faulty(steps):
        row = pl.int_range(pl.len()) // DEVICE_COUNT
        return (pl.col("device") == "pump-1") & row.is_in(list(steps))

    return make_waves(OTHER_FAULT_STEPS.stop, DEVICE_COUNT).with_columns(
        pl.col("temp") + 20 * is_faulty([*FAULT_STEPS, *REPEATED_FAULT_STEPS]),
        pl.col("flow") + 2 * is_faulty(OTHER_FAULT_STEPS),
    )


def iter_panel_queries(pipeline, **selection):
    """Yield the title and queries of each panel and variable, with variables substituted."""
    variables = {"pipeline": pipeline, "device": "pump-1", "channel": "temp", "lead": "1"}
    variables |= {"window": "10m", "__rate_interval": "10m"}
    variables |= {"group": ".*", "label": "device", "value": ".*"} | selection
    for name in ("device", "fleet", "model"):
        dashboard = json.loads((DEPLOY_DIRECTORY / f"grafana/dashboards/{name}.json").read_text())
        for panel in dashboard["panels"]:
            queries = [
                Template(target["expr"]).substitute(variables) for target in panel["targets"]
            ]
            yield Template(panel["title"]).substitute(variables), queries
        for variable in dashboard["templating"]["list"]:
            query = Template(variable["query"]).substitute(variables)
            if match := re.fullmatch(r"label_values\((.*), (\w+)\)", query):
                yield variable["name"], [f"count by ({match[2]}) ({match[1]})"]


def assert_dashboards_have_data(monitoring_stack, broker, config):
    results = {}
    for title, queries in iter_panel_queries(config.name):
        results[title] = [monitoring_stack.run_query(query) for query in queries]
        assert all(results[title]), f"{title} has no data"
        assert all(value == value for result in results[title] for _, value in result), title

    def get_panel_value(title):
        [(_, value)] = results[title][0]
        return value

    assert (
        get_panel_value("Workers"),
        get_panel_value("Devices"),
        get_panel_value("Open incidents"),
    ) == (2, DEVICE_COUNT, 1)
    assert len(results["Highest scores (1 or more is anomalous)"][0]) == DEVICE_COUNT
    latest_value = make_faulty_fleet().filter(device="pump-1")["temp"][FAULT_STEPS.stop - 1]
    assert get_panel_value("temp: measured, expected and normal range") == pytest.approx(
        latest_value
    )

    # The dashboard's error must equal that of the forecasts that both workers published.
    actual = {
        (device, time): temp
        for device, time, temp in make_faulty_fleet()[: DEVICE_COUNT * FAULT_STEPS.stop, :3].rows()
    }
    errors = [
        abs(actual[target] - forecast["channels"]["temp"]["value"][0])
        for forecast in broker.read_json(f"{config.name}.forecasts")
        if (target := (forecast["device"], forecast["origin"] + config.step_ms)) in actual
    ]
    mae = {labels["channel"]: value for labels, value in results["Mean absolute error, 1 ahead"][0]}
    assert mae["temp"] == pytest.approx(sum(errors) / len(errors), rel=0.05)


def test_fault_pages_appears_on_every_dashboard_resolves_and_takes_a_label(
    broker, monitoring_stack, small_model_file, tmp_path
):
    config = broker.make_config(
        **SETTINGS, grid={"close_when_complete": True}, metrics={"hold": "6s"}
    )
    topic, ports, frame = config.input.topics[0], find_free_ports(2), make_faulty_fleet()
    broker.create_topic(topic, 3)

    def sum_metric(metric):
        return sum(value for _, value in monitoring_stack.run_query(f"sensorcast_{metric}"))

    def send_steps(start_step, end_step):
        rows = frame[start_step * DEVICE_COUNT : end_step * DEVICE_COUNT].to_dicts()
        broker.send_messages(topic, [(row["device"], row) for row in rows])
        wait_until(lambda: sum_metric("rows_total") == end_step * DEVICE_COUNT)

    workers, config_file = [], write_config_file(config, tmp_path)
    with ExitStack() as exit_stack:
        for port in ports:
            arguments = config_file, "--model", small_model_file
            log_file = tmp_path / f"worker-{port}.log"
            workers.append(CliProcess(log_file, "run", *arguments, "--set", f"http.port={port}"))
            exit_stack.enter_context(workers[-1])
        wait_until(
            lambda: all(worker.find_log_entries("Assigned shards") for worker in workers), 180
        )
        monitoring_stack.start_prometheus([f"127.0.0.1:{port}" for port in ports])
        wait_until(lambda: len(monitoring_stack.run_query("sensorcast_partitions == 3")) == 2)
        send_steps(0, FAULT_STEPS.start)
        assert len(monitoring_stack.run_query("sensorcast_rows_total > 0")) == 2

        send_steps(FAULT_STEPS.start, FAULT_STEPS.stop)
        notification, *_ = wait_until(
            lambda: monitoring_stack.find_notifications(alertname="DeviceAnomalous")
        )
        assert notification["annotations"]["summary"] == "pump-1 is anomalous in temp"
        assert_dashboards_have_data(monitoring_stack, broker, config)

        send_steps(FAULT_STEPS.stop, STEP_COUNT)
        wait_until(
            lambda: monitoring_stack.find_notifications("resolved", device="pump-1", channel="temp")
        )

        def list_incidents():
            lines = invoke_cli("incidents", "list", config_file, "--json").splitlines()
            return [json.loads(line) for line in lines]

        (incident,), page_file = list_incidents(), tmp_path / "incident.html"
        invoke_cli("incidents", "show", config_file, incident["id"], "--out", page_file)
        assert "pump-1" in page_file.read_text()
        output = invoke_cli("incidents", "label", config_file, incident["id"], "false-alarm")
        assert "temp +2" in output
        wait_until(lambda: all(worker.find_log_entries("Applied label") for worker in workers))

        send_steps(STEP_COUNT, OTHER_FAULT_STEPS.stop)
        wait_until(lambda: monitoring_stack.find_notifications(device="pump-1", channel="flow"))
        assert [each["channels"][0]["channel"] for each in list_incidents()] == ["temp", "flow"]
    assert {alert["labels"].get("device") for alert in monitoring_stack.notifications} - {None} == {
        "pump-1"
    }


def load_documented_routing():
    docs = (DEPLOY_DIRECTORY.parent / "docs/metrics.md").read_text()
    return yaml.safe_load(re.search(r"### Routing by site\n.*?```yaml\n(.*?)```", docs, re.S)[1])


def test_plant_runs_from_init_and_each_fault_pages_its_site(broker, monitoring_stack, tmp_path):
    name, (port,) = broker.make_config().name, find_free_ports(1)
    topic, minute_count = f"{name}-in", 240
    end_time = get_wall_clock_ms() // MINUTE * MINUTE
    frame = make_plant_frame(minute_count, start_ms=end_time - minute_count * MINUTE)
    frame = add_fault(frame, "north/pump-1", "vibration", end_time - 5 * MINUTE, 3)
    frame = add_fault(frame, "south/oven-1", "temp", end_time - 12 * MINUTE, 100)
    values, keys, _ = encode_plant_messages(frame)
    broker.create_topic(topic, 2)
    broker.send_messages(topic, zip(keys, values, strict=True))

    config_file = tmp_path / "plant.yaml"
    config_file.write_text(
        invoke_cli("init", "--brokers", broker.address, "--topic", topic, "--set", f"name={name}")
    )
    arguments = "run", config_file, "--no-trainer", "--set", f"http.port={port}"
    with ForkedCliProcess(tmp_path / "worker.log", *arguments) as worker:
        wait_until(lambda: worker.find_log_entries("Assigned shards"), 180)
        monitoring_stack.start_prometheus([f"127.0.0.1:{port}"], load_documented_routing())

        def find_pages():
            return {
                (alert["receiver"], *map(alert["labels"].get, ("group", "device", "channel")))
                for alert in monitoring_stack.find_notifications(alertname="DeviceAnomalous")
            }

        wait_until(lambda: len(find_pages()) >= len(SITES), 180)
        assert find_pages() == {
            ("north", "pump", "north/pump-1", "vibration"),
            ("south", "oven", "south/oven-1", "temp"),
        }

        def find_devices(title, **selection):
            [query] = dict(iter_panel_queries(name, **selection))[title]
            return {labels["device"] for labels, _ in monitoring_stack.run_query(query)}

        assert find_devices("device", label="site", value="south") == {
            "south/pump-1",
            "south/oven-1",
        }
        assert find_devices("Open and recent incidents", group="oven") == {"south/oven-1"}

    # The pipeline's own alerts have no site, and reach every receiver.
    def find_receivers():
        alerts = monitoring_stack.find_notifications(alertname="WorkerAbsent")
        return {alert["receiver"] for alert in alerts}

    wait_until(lambda: find_receivers() == {*SITES, "pager"})


def test_compose_feed_matches_its_config(broker, tmp_path):
    config = load_config(DEPLOY_DIRECTORY / "compose/config.yaml").with_overrides(
        broker.make_config().get_explicit_settings()
    )
    topic = config.input.topics[0]
    broker.create_topic(topic, 2)
    with Popen(
        [sys.executable, DEPLOY_DIRECTORY / "compose/feed.py", write_config_file(config, tmp_path)]
    ) as feed:
        try:
            message, *_ = wait_until(lambda: broker.read_json(topic))
        finally:
            feed.kill()
    assert list(message) == [config.input.device, config.input.time, *config.channel_names]
    assert config.channel_names == list(CHANNELS)
    assert message["time"] % config.step_ms == 0
