from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from stream import api
from tests.fixtures.models import SETTINGS, START, make_waves

LEARNING_SETTINGS = SETTINGS | {"learning": {"effort": 0.02, "every": 100}}
PLAIN_SETTINGS = {"step": "1m", "channels": ["temp", "rpm"], "model": {"compile": False}}


def make_faulty_frame():
    """Two devices with a spike, and a lasting change of scale that drift detection finds."""
    frame, row = make_waves(900, device_count=2), pl.int_range(pl.len()) // 2
    noise = np.random.default_rng(1).standard_normal(len(frame))
    return frame.with_columns(
        pl.col("temp") + 8 * row.is_between(400, 420),
        pl.col("rpm") + pl.Series(10 * noise) * (row >= 600),
    )


def assert_results_equal(results, expected):
    assert_frame_equal(
        pl.concat(each.scores for each in results), expected.scores, check_exact=True
    )
    forecasts = pl.concat(each.forecasts for each in results)
    expected_forecasts = expected.forecasts.filter(pl.col("origin") >= forecasts["origin"].min())
    assert_frame_equal(forecasts, expected_forecasts, check_exact=True)
    assert [alert for each in results for alert in each.alerts] == expected.alerts
    for key in ("learning", "drift"):
        assert [event for each in results for event in each.summary[key]] == expected.summary[key]


def test_rows_one_by_one_equal_a_backtest_across_save_and_load(tmp_path):
    frame = make_faulty_frame()
    expected = api.backtest(frame, LEARNING_SETTINGS)
    assert expected.alerts and expected.summary["drift"] and len(expected.summary["learning"]) > 3
    pipeline, results = api.OnlinePipeline(LEARNING_SETTINGS), []
    for index, row in enumerate(frame.iter_rows(named=True)):
        results.append(pipeline.update(row))
        if index % 337 == 0:
            pipeline.save(tmp_path / "pipeline")
            pipeline = api.OnlinePipeline.load(tmp_path / "pipeline")
    assert_results_equal([*results, pipeline.flush()], expected)


def test_frames_after_history_equal_a_backtest_with_train_rows(small_model):
    frame = make_faulty_frame()[:1000]
    pipeline = api.OnlinePipeline(SETTINGS, small_model, history=frame[:600])
    results = [pipeline.update(frame[600:701].to_pandas()), pipeline.update(frame[701:])]
    expected = api.backtest(frame, SETTINGS, small_model, train_rows=300)
    assert_results_equal([*results, pipeline.flush()], expected)


@pytest.mark.parametrize(
    "time",
    [START, "2026-01-01T00:00:00Z", datetime(2026, 1, 1), np.datetime64("2026-01-01T00:00", "ns")],
)
def test_time_field_is_found_and_the_device_is_optional(time):
    pipeline = api.OnlinePipeline(PLAIN_SETTINGS)
    assert pipeline.update([]).scores.is_empty()
    pipeline.update({"timestamp": time, "temp": np.float32(1), "rpm": None})
    assert pipeline.flush().scores["device", "time"].rows() == [
        ("device", datetime(2026, 1, 1, tzinfo=UTC))
    ]


@pytest.mark.parametrize(
    ("readings", "message"),
    [
        ({"temp": 1}, "No time among the fields"),
        ([{"time": START, "temp": 1}, {"time": "soon", "temp": 2}], r"row 1 \(bad_time\)"),
        ({"time": START, "Temperature": 1}, "none of the configured channels"),
        ({"time": START, "temp": object()}, "type object"),
        ([1, 2], "expected a dict"),
        ("readings.csv", "got str"),
    ],
)
def test_invalid_readings_are_refused_and_change_nothing(readings, message):
    pipeline = api.OnlinePipeline(PLAIN_SETTINGS)
    with pytest.raises(api.UserError, match=message):
        pipeline.update(readings)
    assert pipeline.flush().scores.is_empty()


def test_first_row_without_a_device_does_not_merge_later_devices():
    pipeline = api.OnlinePipeline(PLAIN_SETTINGS)
    pipeline.update({"time": START, "temp": 1})
    pipeline.update([{"time": START, "device": name, "temp": 1} for name in "ab"])
    assert sorted(pipeline.flush().scores["device"]) == ["a", "b", "device"]
    with pytest.raises(api.UserError, match="No device among"):
        pipeline.update({"time": START, "rpm": 1})


def test_saved_file_has_no_secret_and_is_refused_if_corrupt(tmp_path):
    kafka = {"security_protocol": "SASL_SSL", "username": "reader", "password": "Hunter2x"}
    path = tmp_path / "pipeline"
    api.OnlinePipeline(PLAIN_SETTINGS | {"kafka": kafka}).save(path)
    assert b"Hunter2x" not in path.read_bytes()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(api.UserError, match="corrupt"):
        api.OnlinePipeline.load(path)
