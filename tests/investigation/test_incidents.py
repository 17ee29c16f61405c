import json

import pytest
from playwright.sync_api import expect

from stream.errors import UserError
from testkit.workers import invoke_cli, write_config_file

pytestmark = pytest.mark.service


def read_json_lines(*arguments):
    return [json.loads(line) for line in invoke_cli(*arguments, "--json").splitlines()]


def test_list_has_one_line_for_each_incident(broker, config, config_file):
    alerts = broker.read_json(f"{config.name}.alerts")
    incidents = read_json_lines("incidents", "list", config_file, "--since", "3d")
    assert sorted(each["id"] for each in incidents) == sorted({each["id"] for each in alerts})
    opened, *_, resolved = (alert for alert in alerts if alert["device"] == "pump-02")
    (incident,) = read_json_lines("incidents", "list", config_file, "--device", "*-02")
    assert (incident["kind"], incident["summary"]) == ("anomaly", opened["summary"])
    assert (incident["ended"], incident["peak"]) == (resolved["time"], resolved["peak"])
    assert opened["id"] in invoke_cli("incidents", "list", config_file)


def test_list_omits_incidents_before_since(config_file):
    assert invoke_cli("incidents", "list", config_file, "--since", "1ms") == "No incidents.\n"


def test_list_names_a_missing_topic(broker, tmp_path):
    with pytest.raises(UserError, match=r"\.alerts does not exist"):
        invoke_cli("incidents", "list", write_config_file(broker.make_config(), tmp_path))


def test_show_plots_the_readings_and_the_published_range(
    broker, fleet, config, config_file, browser_page, tmp_path
):
    opened = next(
        each for each in broker.read_json(f"{config.name}.alerts") if each["device"] == "pump-02"
    )
    page_file = tmp_path / "incident.html"
    invoke_cli("incidents", "show", config_file, opened["id"], "--out", page_file)
    browser_page.goto(page_file.as_uri())
    expect(browser_page.locator("#detail")).to_have_text(opened["summary"])
    expect(browser_page.locator("#plots .xtick").first).to_be_visible()
    assert browser_page.requested_urls == [page_file.as_uri()]

    device = browser_page.evaluate("device")
    row, history = device["times"].index(opened["time"]), device["channels"][0]["history"]
    assert device["times"][0] == opened["started"] - 200 * fleet.step_ms
    assert all(None not in channel["history"]["value"] for channel in device["channels"])
    assert device["channels"][0]["name"] == "vibration" and device["scores"][row] >= 1
    assert history["normal_lower"][row] < history["expected"][row] < history["normal_upper"][row]
    assert history["value"][row] > history["normal_upper"][row]
    with pytest.raises(UserError, match="has no incident 'nonesuch'"):
        invoke_cli("incidents", "show", config_file, "nonesuch", "--out", page_file)
