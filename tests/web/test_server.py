import json
import logging
import socket
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.request import Request

import numpy as np
import pytest
from prometheus_client import generate_latest

from stream.batches.results import PipelineResults
from stream.config.base import HOUR, MINUTE
from stream.errors import UserError
from stream.monitor import pushgateway
from stream.web.server import run_http_server
from testkit.batches import START_TIME, STEP_MS, make_alert, make_config, make_scored_batch
from testkit.broker import find_free_ports
from testkit.waiting import wait_until
from tests.fixtures.monitoring import fetch_url
from tests.monitor.test_groups import GROUP_SETTINGS, KILN_LABELS, populate_groups


@pytest.fixture
def server():
    with run_http_server(make_config(http={"port": 0}, metrics={"devices": 2})) as http_server:
        yield http_server


def get_status(request):
    try:
        fetch_url(request)
    except HTTPError as error:
        with error:
            return error.code
    return 200


def test_server_listens_on_loopback_and_is_read_only(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert get_status(Request(server.url + "/api/fleet", b"{}")) == 501
    assert get_status(server.url + "/api/device?name=nobody") == 404
    assert get_status(server.url + "/page.html") == 404


def test_loopback_server_rejects_a_foreign_host_header(server):
    assert get_status(Request(server.url, headers={"Host": "localhost:9464"})) == 200
    assert get_status(Request(server.url, headers={"Host": "example.com"})) == 403


def test_probes_reflect_readiness_and_heartbeat(server):
    def get_probe_statuses():
        return get_status(server.url + "/healthz"), get_status(server.url + "/readyz")

    assert get_probe_statuses() == (200, 503)
    server.monitor.record_heartbeat(is_ready=True)
    assert get_probe_statuses() == (200, 200)
    server.monitor.health.heartbeat_time -= HOUR
    assert get_probe_statuses() == (503, 503)


@pytest.mark.parametrize("connection_count", [64, 300])
def test_probes_respond_while_slow_clients_hold_connections(server, connection_count):
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            for _ in range(connection_count)
        ]
        for connection in connections[-64:]:
            connection.sendall(b"GET /hea")
        assert get_status(server.url + "/healthz") == 200
        connections[-1].sendall(b"lthz HTTP/1.0\r\n\r\n")
        assert connections[-1].recv(12) == b"HTTP/1.0 200"
        if connection_count > 256:
            assert connections[0].recv(1) == b""


def test_port_in_use_error_names_the_setting(server):
    conflicting_config = make_config(http={"port": server.port})
    with (
        pytest.raises(UserError, match=rf"Port {server.port} .* is already in use.*http\.port"),
        run_http_server(conflicting_config),
    ):
        pass


def test_device_outside_the_limit_is_backfilled_at_the_next_heartbeat(server):
    def fetch_channels():
        return json.loads(fetch_url(server.url + "/api/device?name=d4"))["channels"]

    def get_recent_rows(device):
        return START_TIME + STEP_MS * np.arange(3), np.full((3, 2), float(device[1:]))

    server.monitor.groups[None].observe_results(
        PipelineResults([make_scored_batch(np.zeros((3, 5, 2)))])
    )
    assert fetch_channels() == []
    server.monitor.groups[None].observe_results(
        PipelineResults([make_scored_batch(np.full((1, 5, 2), 9), first_step=3)])
    )
    server.monitor.groups[None].get_recent_rows = get_recent_rows
    server.monitor.record_heartbeat()
    history = fetch_channels()[0]["history"]
    assert (history["value"], history["forecast"]) == ([4, 4, 4, 9], [None, None, None, 8.5])
    assert b'device="d4"' not in fetch_url(server.url + "/metrics")


@pytest.mark.service
def test_pushed_incidents_page_and_the_group_is_deleted_at_exit(monitoring_stack):
    gateway = monitoring_stack.start_pushgateway()
    monitoring_stack.start_prometheus([gateway], honor_labels=True)
    metrics_settings = {"pushgateway": f"http://{gateway}", "push_every": "1s"}
    config = make_config(http={"port": 0}, metrics=metrics_settings, **GROUP_SETTINGS)
    with run_http_server(config) as server:
        server.monitor.record_heartbeat(is_ready=True)
        populate_groups(server.monitor)
        expected_labels = {"alertname": "DeviceAnomalous", "group": "kilns", "site": "north-east"}
        page, *_ = wait_until(lambda: monitoring_stack.find_notifications(**expected_labels))
        assert page["labels"]["asset_tag"] == KILN_LABELS[0]["asset tag"]
        [(labels, row_count)] = monitoring_stack.run_query('sensorcast_rows_total{group="fans"}')
        assert (labels["instance"].rpartition(":")[2], row_count) == (str(server.port), 6)
    assert b"sensorcast" not in fetch_url(f"http://{gateway}/metrics")


def test_unreachable_gateway_does_not_stop_the_server_or_leak_its_password(caplog):
    address = f"http://user:hunter2@127.0.0.1:{find_free_ports(1)[0]}"
    config = make_config(http={"port": 0}, metrics={"pushgateway": address})
    with caplog.at_level(logging.DEBUG), run_http_server(config) as server:
        wait_until(lambda: "Cannot push" in caplog.text)
        assert get_status(server.url + "/metrics") == 200
    assert "hunter2" not in caplog.text + repr(config)


def test_gateway_must_be_an_http_url():
    with pytest.raises(UserError, match=r"metrics\.pushgateway: must be a URL"):
        make_config(metrics={"pushgateway": "gateway:9091"})


def test_failed_push_does_not_count_towards_the_hold_time(monkeypatch):
    def fail_push(registry, **options):
        generate_latest(registry)
        attempts.append(now[0])
        now[0] += MINUTE
        raise ConnectionRefusedError

    now, attempts = [START_TIME], []
    monkeypatch.setattr("stream.web.server.get_wall_clock_ms", lambda: now[0])
    monkeypatch.setattr(pushgateway, "push_to_gateway", fail_push)
    monkeypatch.setattr(pushgateway, "SECOND", 100_000)
    address = f"http://127.0.0.1:{find_free_ports(1)[0]}"
    config = make_config(http={"port": 0}, metrics={"pushgateway": address, "push_every": "1s"})
    with run_http_server(config) as server:
        server.monitor.groups[None].observe_results(
            PipelineResults(alerts=[make_alert("d0"), make_alert("d0", "resolved")])
        )
        attempts.clear()
        wait_until(lambda: len(attempts) > 5)
        assert b'device="d0"' in fetch_url(server.url + "/metrics")


def test_search_ranks_an_exact_match_first(server):
    names = [f"Pump{number}" for number in range(1, 2000)]
    batch = make_scored_batch(
        np.ones((1, len(names), 2)), score=np.linspace(0, 0.9, len(names)), device_names=names
    )
    server.monitor.groups[None].observe_results(PipelineResults([batch]))
    ranking = json.loads(fetch_url(server.url + "/api/fleet?search=Pump1"))["ranking"]
    assert ranking[0]["name"] == "Pump1"
