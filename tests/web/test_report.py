import re

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

from stream.backtest.detection_metrics import evaluate_detection
from stream.backtest.html_report import HtmlReport
from stream.backtest.labelled_spans import find_labelled_spans
from stream.batches.results import PipelineResults
from testkit.batches import START_TIME, STEP_MS, make_alert, make_config, make_scored_batch
from tests.web.browser_helpers import (
    CHANNEL_NAMES,
    DEVICE_NAMES,
    PHONE_OPTIONS,
    assert_names_render_as_text,
    make_markup_results,
)

pytestmark = pytest.mark.service


@pytest.fixture(scope="module")
def labelled_report_url(tmp_path_factory):
    """A report in which the labelled fault of d0 is caught, and both of d1 are missed."""
    score, label = np.full((100, 3), 0.2), np.zeros((100, 3))
    score[20:30, 0] = 3
    label[20:30, 0] = label[40:45, 1] = label[70:80, 1] = 1
    batch, started = make_scored_batch(np.ones((100, 3, 2)), score=score), START_TIME + 20 * STEP_MS
    alerts = [
        make_alert("d0", event, started=started, time=started + step_count * STEP_MS)
        for event, step_count in (("opened", 2), ("resolved", 15))
    ]
    device, time, score, label = batch.rows.device, batch.rows.time, score.ravel(), label.ravel()
    scores = pl.DataFrame(
        {
            "device": device.tolist(),
            "time": pl.Series(time, dtype=pl.Datetime("ms")),
            "score": score,
        }
    )
    report, path = HtmlReport(make_config()), tmp_path_factory.mktemp("report") / "report.html"
    report.observe_results(PipelineResults([batch], alerts))
    report.set_labelled_spans(find_labelled_spans(scores, label, alerts, STEP_MS))
    errors = {f"error_statistic_{index}": 1234.5 for index in range(8)}
    summary = {
        "errors": {"forecast": errors, "last_value": errors},
        "sensitivities": [
            {
                "sensitivity": 1,
                "incidents": 1,
                "incidents_caught": 1,
                "false_incidents": 0,
                "recall": 1 / 3,
            },
            {
                "sensitivity": 2,
                "incidents": 7,
                "incidents_caught": 3,
                "false_incidents": 4,
                "recall": 1,
            },
        ],
        "file": {"path": "directory/" * 12},
        "detection": evaluate_detection(device, time, score, label, alerts, STEP_MS),
    }
    report.write_file(path, summary)
    return path.as_uri()


def test_report_is_self_contained_and_uses_the_configured_timezone(browser_page, tmp_path):
    report, path = (
        HtmlReport(make_config(CHANNEL_NAMES, timezone="Europe/Berlin")),
        tmp_path / "report.html",
    )
    report.observe_results(make_markup_results())
    report.write_file(path, {"left_out": {DEVICE_NAMES[1]: DEVICE_NAMES[0]}})
    browser_page.goto(path.as_uri())
    expect(browser_page.locator("h1")).to_have_text("1 incident on 1 of 6 devices")
    expect(browser_page.locator("#incidents")).to_contain_text("since 2026-01-05 01:00")
    expect(browser_page.locator("#plots .xtick").first).to_contain_text("01:00")
    expect(browser_page.locator("#summary")).to_contain_text(DEVICE_NAMES[1])
    assert_names_render_as_text(browser_page)
    assert browser_page.requested_urls == [path.as_uri()]


def test_report_states_and_draws_caught_and_missed_faults(browser_page, labelled_report_url):
    def get_span_minutes(color_name):
        """Return the start and end of each span in the first shape of that color."""
        path = browser_page.evaluate(
            "name => plots.layout.shapes.find(shape => shape.fillcolor === COLORS[name])?.path",
            color_name,
        )
        times = [
            np.datetime64(text.replace("_", "T")) for text in re.findall(r"\d{4}-[^,]+", path or "")
        ]
        minutes = [round((time.astype(int) - START_TIME) / STEP_MS) for time in times]
        return list(zip(minutes[::4], minutes[1::4], strict=True))

    browser_page.goto(labelled_report_url)
    expect(browser_page.locator("h1")).to_have_text("Caught 1 of 3 labelled faults, missed 2")
    expect(browser_page.locator("#detail")).to_have_text(
        "1 incident opened, with 0 false alarms. The median delay of a caught fault is 2m."
    )
    expect(browser_page.locator("#ranking .state")).to_have_text(
        ["missed 2 of 2 labelled faults", "anomaly in temp", "normal"]
    )
    expect(browser_page.locator("#sensitivities td")).to_have_text(
        ["1 (this run)", "1", "33% (1)", "0", "2", "7", "100% (3)", "4"]
    )
    assert (get_span_minutes("missed"), get_span_minutes("caught")) == ([(40, 44), (70, 79)], [])
    browser_page.click("#ranking [value=d0]")
    expect(browser_page.locator("#device")).to_have_text("d0")
    assert (get_span_minutes("caught"), get_span_minutes("incident")) == ([(20, 29)], [(20, 35)])
    browser_page.reload()
    expect(browser_page.locator("#device")).to_have_text("d0")
    browser_page.go_back()
    expect(browser_page.locator("#device")).to_have_text("d1")


@pytest.mark.parametrize("browser_page", [PHONE_OPTIONS], indirect=True, ids=["phone"])
def test_summary_values_fit_on_a_phone(browser_page, labelled_report_url):
    browser_page.goto(labelled_report_url)
    browser_page.tap("#summary summary")
    cells = browser_page.locator("#summary td")
    assert cells.count() > 30
    assert cells.evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")
    right_edges = cells.evaluate_all("cells => cells.map(c => c.getBoundingClientRect().right)")
    assert max(right_edges) <= PHONE_OPTIONS["viewport"]["width"]
