import html
import json
import re

import numpy as np

from stream.backtest import html_report
from stream.backtest.html_report import _MAX_POINTS_PER_DEVICE, HtmlReport
from stream.batches.results import PipelineResults
from testkit.batches import START_TIME, STEP_MS, make_alert, make_config, make_scored_batch


def write_and_parse(report, output_directory):
    report.write_file(output_directory / "report.html", {})
    text = (output_directory / "report.html").read_text("utf-8")
    return json.loads(html.unescape(re.search(r'data-report="([^"]*)"', text)[1]))


def test_short_file_is_not_downsampled(tmp_path):
    report = HtmlReport(make_config())
    report.observe_results(
        PipelineResults([make_scored_batch(np.arange(200.0).reshape(100, 1, 2))])
    )
    [plot] = write_and_parse(report, tmp_path)["plots"]
    assert plot["channels"][0]["history"]["value"] == list(range(0, 200, 2))


def test_long_file_is_downsampled_in_bounded_memory_and_keeps_the_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(html_report, "_MAX_RESERVE_VALUES", 40_000)
    report, max_row_count = HtmlReport(make_config()), 0
    for first_step in range(0, 10_000, 100):
        score = np.full((100, 60), 0.2)
        score[57, 41] = 9 if first_step == 8000 else 0.2
        values = np.ones((100, 60, 2)) * score[..., None]
        report.observe_results(
            PipelineResults(
                [
                    make_scored_batch(
                        values, score=score, first_step=first_step, with_forecasts=False
                    )
                ]
            )
        )
        max_row_count = max(max_row_count, sum(map(len, report._row_chunks)))
    assert (
        max_row_count
        <= 2 * (report._max_plotted_devices * _MAX_POINTS_PER_DEVICE + report._max_reserve_rows)
        < 50_000
    )
    plot = write_and_parse(report, tmp_path)["plots"][0]
    assert (plot["name"], plot["row_count"]) == ("d41", 10_000)
    assert plot["times"][0] == START_TIME
    assert plot["times"][-1] == START_TIME + 9999 * STEP_MS
    assert len(plot["times"]) <= _MAX_POINTS_PER_DEVICE
    assert plot["times"][np.argmax(plot["scores"])] == START_TIME + 8057 * STEP_MS
    assert max(plot["channels"][0]["history"]["value"]) == 9


def test_omitted_incidents_are_counted(tmp_path):
    report = HtmlReport(make_config())
    alerts = [
        make_alert("d0", event, started=START_TIME + offset)
        for offset in range(1200)
        for event in ("opened", "resolved")
    ]
    report.observe_results(PipelineResults([make_scored_batch(np.ones((3, 1, 2)))], alerts))
    view = write_and_parse(report, tmp_path)
    assert view["incident_count"] == 1200
    [plot] = view["plots"]
    assert (len(plot["incidents"]), plot["omitted_incident_count"]) == (1000, 200)
    assert plot["incidents"][0]["started"] == START_TIME + 1199


def test_report_is_written_without_streamed_rows(tmp_path):
    assert write_and_parse(HtmlReport(make_config()), tmp_path)["plots"] == []


def test_alerting_device_is_plotted_despite_a_low_score(tmp_path):
    report = HtmlReport(make_config())
    batch = make_scored_batch(np.ones((3, 60, 2)), score=np.linspace(0.1, 0.9, 60))
    report.observe_results(PipelineResults([batch], [make_alert("d0", kind="sensor_fault")]))
    view = write_and_parse(report, tmp_path)
    assert [plot["name"] for plot in view["plots"][:2]] == ["d0", "d59"]
    assert len(view["plots"]) == report._max_plotted_devices
