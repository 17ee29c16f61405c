"""The `fit` and `backtest` commands, and their Python API."""

import json
import subprocess
import sys

import polars as pl
import pytest
import yaml
from click.testing import CliRunner
from polars.testing import assert_frame_equal

from stream import api
from stream.cli.commands import sensorcast
from tests.fixtures.models import SETTINGS, START, make_waves


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fault = pl.col("time").is_between(START + 450 * 60_000, START + 469 * 60_000)
    frame = make_waves(500, device_count=2).with_columns(
        pl.col("temp") + 10 * fault, broken=fault.cast(int)
    )
    frame.write_csv("pumps.csv")
    (tmp_path / "pumps.yaml").write_text(yaml.safe_dump(SETTINGS))
    return tmp_path


def invoke_command(command):
    return CliRunner().invoke(sensorcast, command.split(), catch_exceptions=False).output


def test_fit_and_backtest_write_documented_files(working_directory):
    assert "card on 800 rows" in invoke_command(
        "fit pumps.csv --out m --config pumps.yaml --train-rows 400"
    )
    options = "--model m --train-rows 400 --label broken --forecasts --set model.compile=false"
    assert "2 of 2 incidents caught" in invoke_command(f"backtest pumps.csv --out out {options}")

    scores, forecasts = (pl.read_parquet(f"out/{name}.parquet") for name in ("scores", "forecasts"))
    assert scores.columns[:6] == ["device", "time", "score", "anomalous", "status", "top_channel"]
    assert scores["time"].dtype == forecasts["origin"].dtype == pl.Datetime("ms", "UTC")
    assert scores["time"].dt.epoch("ms").min() == START + 400 * 60_000
    assert scores.filter("anomalous")["top_channel"].mode().to_list() == ["temp"]
    assert forecasts.columns == [
        "device",
        "origin",
        "lead",
        "time",
        "channel",
        "value",
        "lower",
        "upper",
        "group",
    ]
    assert (len(scores), len(forecasts)) == (200, 202 * 3 * 8)
    assert (forecasts["time"] - forecasts["origin"]).dt.total_minutes().equals(forecasts["lead"])
    assert forecasts["value"].is_between(forecasts["lower"], forecasts["upper"]).all()
    summary = json.loads((working_directory / "out/summary.json").read_text())
    assert (summary["rows"]["read"], summary["step"]) == (1000, "1m")
    assert "pump-1" in (working_directory / "out/report.html").read_text()

    result = api.backtest(pl.read_csv("pumps.csv"), {"model": {"compile": False}}, "m", 400)
    assert_frame_equal(result.scores, scores)
    assert_frame_equal(result.forecasts, forecasts)


def test_summary_errors_match_forecasts(small_model):
    frame = make_waves(200).filter(pl.int_range(200) % 17 != 3)
    result = api.backtest(frame, SETTINGS, small_model, 100)
    actual = frame.select("temp", time=pl.col("time").cast(pl.Datetime("ms", "UTC")))
    last = actual.rename({"time": "origin", "temp": "last"})
    joined = result.forecasts.filter(channel="temp").join(actual, on="time").join(last, on="origin")
    errors = result.summary["errors_by_channel"]["temp"]
    for name, column in (("forecast", "value"), ("last_value", "last")):
        assert errors[name]["mae"] == pytest.approx((joined[column] - joined["temp"]).abs().mean())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("backtest pumps.csv --out o --set forcast.horizon=3", "forcast: unknown key"),
        ("backtest pumps.csv --out o --set step=10", "expected a number with a unit"),
        ("backtest pumps.csv --out o --model pumps.yaml", "not a sensorcast model"),
    ],
)
def test_user_error_exits_with_status_2_and_one_line(working_directory, command, message):
    process = subprocess.run(
        [sys.executable, "-m", "stream", *command.split()], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert message in process.stderr


@pytest.mark.parametrize(
    ("train_rows", "message"),
    [(3, "Insufficient training history"), (500, "leaves nothing to stream"), (-1, "1 or more")],
)
def test_invalid_train_rows_is_reported(train_rows, message):
    with pytest.raises(api.UserError, match=message):
        api.backtest(make_waves(500), SETTINGS, train_rows=train_rows)


def test_help_defers_slow_imports():
    code = "import sys, stream.cli.commands; print({'torch', 'numba', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
