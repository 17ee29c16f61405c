"""Informer's accuracy through the backtest: against its paper on ETT, and on simulated long cycles.

python -m benchmarks.informer --data DIR [--only paper|cycles|week]

For speed, networks run eagerly and get a small fraction of the default training.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import yaml
from scipy.signal import lfilter

from benchmarks.protocols import NETWORK_ONLY, PAPER_PROTOCOL, evaluate_ett, run_sections
from stream.api import backtest
from stream.autoconfig import generate_file_config
from stream.config import Config
from stream.config.base import DAY, MINUTE, WEEK

PUBLISHED = {
    "ETTh1": {24: 0.577, 168: 0.931, 720: 1.215},
    "ETTh2": {24: 0.720, 168: 3.489, 720: 3.467},
}
QUICK_TRAINING = {"learning": {"effort": 0.1}, "model": {"compile": False}}
CYCLE_ROWS = 2500
#: Forecasts are evaluated this many rows apart: a prime, to cover every phase of a cycle.
FORECAST_EVERY_ROWS = 37


def print_paper_comparison(data_directory):
    informer = {"model": {"kind": "informer", "context": 336}, "learning": {"effort": 0.02}}
    for name, published in PUBLISHED.items():
        for horizon, mse in published.items():
            result = evaluate_ett(
                data_directory,
                name,
                PAPER_PROTOCOL,
                horizon,
                NETWORK_ONLY,
                QUICK_TRAINING,
                informer,
            )
            change = result.mse / mse - 1
            print(
                f"{name} {horizon:3}: {result}, published MSE {mse:.3f} ({change:+.0%})", flush=True
            )


def make_autoregressive_noise(rng, rows, time_constant):
    """Return AR(1) noise of unit variance, with a time constant of `time_constant` rows."""
    coefficient = 1 - 1 / time_constant
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], rng.normal(size=rows))


def make_minute_frame(values):
    start = np.datetime64("2026-01-05", "ms")
    return pl.DataFrame({"time": start + MINUTE * np.arange(len(values)), "x": values})


def compute_errors(values, config, train_rows, period):
    """Return the MSE of the backtest's forecasts and of the seasonal naive forecast."""
    frame = make_minute_frame(values)
    config = config.with_overrides({"forecast": {"every": FORECAST_EVERY_ROWS}}).with_overrides(
        QUICK_TRAINING
    )
    forecasts = backtest(frame, config, train_rows=train_rows).forecasts
    rows = (forecasts["time"].dt.epoch("ms") - frame["time"].dt.epoch("ms")[0]).to_numpy() // MINUTE
    has_target = rows < len(values)
    rows, forecast = rows[has_target], forecasts["value"].to_numpy()[has_target]
    return [np.square(x - values[rows]).mean() for x in (forecast, values[rows - period])]


def print_long_cycle_errors(_):
    rng, rows = np.random.default_rng(5), 50_000
    angle = 2 * np.pi * np.arange(rows) / CYCLE_ROWS
    shapes = {
        "two sines": np.sin(angle) + 0.5 * np.sin(5 * angle + 1),
        "a batch recipe of 12 levels": np.resize(
            rng.normal(size=12)[np.arange(CYCLE_ROWS) * 12 // CYCLE_ROWS], rows
        ),
        "an irregular profile": np.resize(make_autoregressive_noise(rng, CYCLE_ROWS, 30), rows),
    }
    for name, shape in shapes.items():
        values = shape / shape.std() + 0.2 * rng.normal(size=rows)
        (short, _), (long, last_cycle) = (
            compute_errors(values, make_network_only_config(context), 40_000, CYCLE_ROWS)
            for context in (96, 8192)
        )
        print(
            f"{name}: MSE {short:.3f} at context 96, {long:.3f} at 8,192 ({long / short:.2f}x); "
            f"last cycle {last_cycle:.3f}, noise 0.040",
            flush=True,
        )


def make_network_only_config(context):
    settings = {"model": {"context": context}, "forecast": {"horizon": 96}}
    return Config.from_settings(settings).with_overrides(NETWORK_ONLY)


def print_weekly_errors(_):
    day_rows, week_rows = DAY // MINUTE, WEEK // MINUTE
    rng, row = np.random.default_rng(5), np.arange(6 * week_rows)
    hour, weekday = row % day_rows / 60, row // day_rows % 7
    is_working_time = (hour >= 7) & (hour < 18) & (weekday < 5)
    values = np.sin(2 * np.pi * hour / 24) + 2 * is_working_time
    values += 0.2 * make_autoregressive_noise(rng, len(row), 200) + 0.15 * rng.normal(size=len(row))
    train_rows = 4 * week_rows
    with tempfile.TemporaryDirectory() as temporary_directory:
        make_minute_frame(values[:train_rows]).write_parquet(
            file := Path(temporary_directory) / "week.parquet"
        )
        proposed = Config.from_settings(yaml.safe_load(generate_file_config(file, Config())))
    print(f"init proposes context {proposed.model.context}, horizon {proposed.forecast.horizon}")
    for name, config in ("as proposed", proposed), ("alone", proposed.with_overrides(NETWORK_ONLY)):
        result, last_week = compute_errors(values, config, train_rows, week_rows)
        print(
            f"a week, {name}: MSE {result:.3f}, the same time last week {last_week:.3f}", flush=True
        )


if __name__ == "__main__":
    SECTIONS = {
        "paper": print_paper_comparison,
        "cycles": print_long_cycle_errors,
        "week": print_weekly_errors,
    }
    run_sections(__doc__, SECTIONS)
