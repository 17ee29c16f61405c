from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from stream.batches.results import PipelineResults
from stream.config.base import HOUR, MINUTE, SECOND
from stream.web.server import run_http_server
from testkit.batches import START_TIME, STEP_MS, make_alert, make_config, make_scored_batch
from testkit.waiting import wait_until
from tests.monitor.test_groups import GROUP_SETTINGS, KILN_LABELS, populate_groups
from tests.web.browser_helpers import (
    CHANNEL_NAMES,
    DEVICE_NAMES,
    PHONE_OPTIONS,
    assert_names_render_as_text,
    get_x_range,
    make_markup_results,
    swipe_up,
)

pytestmark = pytest.mark.service


class LivePageHarness:
    """A server whose clock returns `now`, which the test advances, and a page that displays it."""

    def __init__(self, server, page):
        self.server, self.page, self.now, self.step_count = server, page, START_TIME, 0
        server.monitor.clock = lambda: self.now
        server.monitor.record_heartbeat(is_ready=True)

    def observe_rows(self, scores, *alerts, step_count=1, value=1.0, device_names=None):
        batch = make_scored_batch(
            np.full((step_count, len(scores), 2), value), score=np.array(scores),
            first_step=self.step_count, device_names=device_names,
        )  # fmt: skip
        self.step_count += step_count
        self.server.monitor.groups[None].observe_results(PipelineResults([batch], list(alerts)))

    def open_page(self, fragment=""):
        self.page.goto(self.server.url + fragment)
        self.page.wait_for_selector("#device-card")

    def refresh_and_expect(self, selector):
        self.page.evaluate("refreshPage()")
        return expect(self.page.locator(selector))


@pytest.fixture
def harness(browser_page):
    with run_http_server(make_config(http={"port": 0})) as server:
        yield LivePageHarness(server, browser_page)


def test_live_page_renders_markup_in_names_as_text_and_reports_staleness(browser_page):
    with run_http_server(make_config(CHANNEL_NAMES, http={"port": 0})) as server:
        server.monitor.clock = lambda: server.monitor.health.heartbeat_time
        browser_page.goto(server.url)
        expect(browser_page.locator("h1")).to_have_text("Waiting for readings")
        server.monitor.record_heartbeat(is_ready=True)
        server.monitor.groups[None].observe_results(make_markup_results())
        expect(browser_page.locator("h1")).to_have_text("1 of 6 devices needs attention")
        assert_names_render_as_text(browser_page)
        browser_page.go_back()
        browser_page.go_back()
        browser_page.go_back()
        expect(browser_page.locator("#device")).to_have_text(DEVICE_NAMES[2])
    expect(browser_page.locator("h1")).to_have_text("No answer from sensorcast")
    assert all(url.startswith(server.url) for url in browser_page.requested_urls)


def test_search_finds_and_plots_any_of_100000_devices(browser_page):
    def make_step_results(first_step):
        return PipelineResults(
            [
                make_scored_batch(
                    np.ones((1, 100_000, 2)), first_step=first_step, with_forecasts=False
                )
            ]
        )

    with run_http_server(make_config(http={"port": 0})) as server:
        server.monitor.record_heartbeat(is_ready=True)
        server.monitor.groups[None].observe_results(make_step_results(0))
        server.monitor.groups[None].observe_results(PipelineResults(alerts=[make_alert("d77777")]))
        browser_page.goto(server.url)
        expect(browser_page.locator("#device")).to_have_text("d77777")
        expect(browser_page.locator("#ranking-note")).to_have_text("50 of 100,000 devices")
        browser_page.fill("#search", "D54321 ")
        expect(browser_page.locator("#device")).to_have_text("d54321")
        server.monitor.groups[None].observe_results(make_step_results(1))
        expect(browser_page.locator("#plots .annotation-text").nth(1)).to_have_text("temp")


def test_search_by_label_shows_the_device_and_the_model_of_its_group(browser_page):
    with run_http_server(make_config(http={"port": 0}, **GROUP_SETTINGS)) as server:
        populate_groups(server.monitor)
        browser_page.goto(server.url)
        expect(browser_page.locator("#device")).to_have_text("kilns:d0")
        expect(browser_page.locator("#labels")).to_contain_text(KILN_LABELS[0]["asset tag"])
        expect(browser_page.locator("#model")).to_contain_text("CARD is serving, version v2.")
        browser_page.fill("#search", "site=south")
        expect(browser_page.locator("#device")).to_have_text("d1")
        expect(browser_page.locator("#labels")).to_have_text("group=fans · site=south · kind=fan")
        expect(browser_page.locator("#model-group")).to_have_text("group fans")
        expect(browser_page.locator("#model")).to_contain_text("No network is trained")


def test_live_page_switches_to_the_most_urgent_device(harness):
    harness.observe_rows([3, 0.2], make_alert("d0"))
    harness.open_page()
    harness.refresh_and_expect("#device").to_have_text("d0")
    harness.observe_rows([0.8, 3], make_alert("d1"))
    harness.refresh_and_expect("#device").to_have_text("d1")
    harness.refresh_and_expect("h1").to_have_text("2 of 2 devices need attention")


def test_url_restores_the_device_and_back_returns_to_the_fleet(harness, browser_page):
    harness.observe_rows([0.9, 0.2])
    harness.open_page()
    browser_page.click("#ranking [value=d1]")
    browser_page.reload()
    harness.refresh_and_expect("#device").to_have_text("d1")
    assert browser_page.url == f"{harness.server.url}/#device=d1"
    browser_page.go_back()
    harness.refresh_and_expect("#device").to_have_text("d0")
    expect(browser_page.locator("#show-fleet")).to_be_hidden()
    harness.open_page("/#device=elsewhere")
    harness.refresh_and_expect("#device").to_have_text("elsewhere")
    harness.refresh_and_expect("#plots-note").to_contain_text("This worker has no such device")


def test_open_incidents_show_current_values_and_durations(harness, browser_page):
    harness.observe_rows([3, 0.2], make_alert("d0"), value=9)
    silence = make_alert("d1", kind="silence", time=START_TIME + 10 * MINUTE)
    harness.observe_rows([7.5], silence, step_count=90, value=12.25)
    harness.open_page()
    harness.refresh_and_expect("#incidents").to_contain_text(
        "Latest row: temp 12.25, expected 12.25 (normal: 11.25 to 13.25), score 7.50."
    )
    harness.refresh_and_expect("#incidents").to_contain_text("open for 1h 30m")
    harness.now += 2 * HOUR + 5 * MINUTE
    browser_page.click("#ranking [value=d1]")
    harness.refresh_and_expect("#incidents").to_contain_text("No reading for 2h 5m.")


def test_plot_draws_the_normal_range_instead_of_the_band_of_past_forecasts(harness, browser_page):
    batch = make_scored_batch(np.full((2, 1, 2), 9.0), score=3)
    scores = replace(batch.scores, channel_expected=np.full((2, 2), 5.0))
    harness.server.monitor.groups[None].observe_results(
        PipelineResults([replace(batch, scores=scores)])
    )
    harness.open_page()
    traces = browser_page.evaluate("plots.data.filter(trace => trace.yaxis === 'y2')")
    assert [trace["y"] for trace in traces if trace.get("name") == "expected"] == [[5, 5]]
    past_bands = [trace for trace in traces if "fill" in trace and "T00:00" in trace["x"][0]]
    assert [band["y"] for band in past_bands] == [[6, 6, 4, 4, None]]


def test_past_incidents_are_listed_newest_first_and_all_reachable(harness, browser_page):
    alerts = [
        make_alert("d0", event, started=START_TIME + step * STEP_MS)
        for step in range(60)
        for event in ("opened", "resolved")
    ]
    harness.observe_rows([0.2], *alerts, step_count=60)
    harness.open_page()
    harness.refresh_and_expect("#incidents li >> nth=0").to_contain_text("00:59 to")
    browser_page.get_by_text("57 earlier incidents").click()
    harness.refresh_and_expect("#incidents li:visible").to_have_count(60)
    harness.refresh_and_expect("#incidents li >> nth=-1").to_contain_text("00:00 to")


def test_zoom_pauses_the_plot_until_it_is_reset(harness, browser_page):
    harness.observe_rows([0.2], step_count=50)
    harness.open_page()
    full_range = get_x_range(browser_page)
    box = browser_page.locator("#plots .nsewdrag").first.bounding_box()
    browser_page.mouse.move(box["x"] + 100, box["y"] + 30)
    browser_page.mouse.down()
    browser_page.mouse.move(box["x"] + 300, box["y"] + 30, steps=3)
    browser_page.mouse.up()
    expect(browser_page.locator("#zoom-notice")).to_be_visible()
    zoomed_range = get_x_range(browser_page)
    harness.observe_rows([0.2], step_count=50)
    harness.refresh_and_expect("#zoom-notice").to_contain_text("paused")
    assert get_x_range(browser_page) == zoomed_range != full_range
    browser_page.click("#reset-zoom")
    harness.refresh_and_expect("#zoom-notice").to_be_hidden()
    assert get_x_range(browser_page)[1] > full_range[1]


def test_stalled_loop_is_reported_with_the_age_of_the_data(harness):
    harness.observe_rows([0.2])
    harness.open_page()
    harness.refresh_and_expect("h1").to_have_text("No open incident")
    harness.now += 40 * SECOND
    harness.refresh_and_expect("h1").to_have_text("This worker is not scoring")
    harness.refresh_and_expect("#detail").to_contain_text("no heartbeat for 40s")
    harness.refresh_and_expect("#context").to_contain_text("received 40s ago")
    harness.server.monitor.record_heartbeat(is_ready=False)
    harness.refresh_and_expect("#detail").to_contain_text("not consuming")


@pytest.mark.parametrize("browser_page", [PHONE_OPTIONS], indirect=True, ids=["phone"])
def test_tap_shows_the_device_and_swipe_scrolls_on_a_phone(harness, browser_page):
    harness.observe_rows(np.linspace(0.9, 0.1, 20), step_count=50)
    harness.open_page()
    expect(browser_page.locator("#device")).not_to_be_in_viewport()
    browser_page.tap("#ranking [value=d1]")
    expect(browser_page.locator("#device")).to_have_text("d1")
    expect(browser_page.locator("#device")).to_be_in_viewport()
    browser_page.evaluate("scrollBy(0, -200)")
    x_range, scroll_offset = get_x_range(browser_page), browser_page.evaluate("scrollY")
    box = browser_page.locator("#plots .nsewdrag").first.bounding_box()
    swipe_up(browser_page, box["x"] + 50, box["y"] + 40)
    wait_until(lambda: browser_page.evaluate("scrollY") > scroll_offset + 100)
    assert get_x_range(browser_page) == x_range


def test_long_ids_are_displayed_in_full(harness, browser_page):
    names = [
        f"europe/germany/plant-north/hall-12/line-4/cooling/pump-{index}/motor" for index in "ab"
    ]
    harness.observe_rows([0.3, 0.2], device_names=names)
    harness.open_page()
    assert browser_page.locator("#ranking .label").evaluate_all(
        "labels => labels.map(label => label.scrollWidth <= label.clientWidth)"
    ) == [True, True]
    assert browser_page.locator("#ranking .name").all_inner_texts() == names


def test_keyboard_focus_stays_on_its_device_when_the_ranking_changes(harness, browser_page):
    harness.observe_rows(np.linspace(0.9, 0.1, 60))
    harness.open_page()
    browser_page.focus("#ranking [value=d1]")
    harness.observe_rows([0.2, 0.1, 0.9, *[0.05] * 57])
    harness.refresh_and_expect("#ranking button >> nth=2").to_be_focused()
    harness.observe_rows(np.linspace(0.1, 0.9, 60))
    harness.refresh_and_expect("#ranking :focus .name").to_have_text("d1")
    browser_page.keyboard.press("Enter")
    harness.refresh_and_expect("#device").to_have_text("d1")
