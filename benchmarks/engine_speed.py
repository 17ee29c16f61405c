"""`backtest`, `fit` and the Python API on simulated fleets, varying one axis at a time.

python -m benchmarks.engine_speed [--only NAME]

Every row is scored, and forecast 96 ahead. Each figure is rows per CPU second of the whole call,
file I/O included, over the plain baseline's forward rate at the same channel count.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.card_speed import measure_plain_rate
from stream import api
from stream.backtest.grouped_backtest import GroupedBacktest
from stream.backtest.output_files import write_backtest
from stream.config import Config
from stream.models.base import Architecture
from stream.models.predictor import get_predictor
from stream.process.memory import retain_freed_memory
from stream.process.thread_limits import limit_to_one_thread
from stream.sources.files.reader import read_group_tables

HORIZON = 96
#: Devices, channels, context and rows.
CASES = {
    "default": (1000, 7, 96, 150_000),
    "one-device": (1, 7, 96, 100_000),
    "many-devices": (100_000, 7, 96, 400_000),
    "1-channel": (1000, 1, 96, 200_000),
    "50-channels": (100, 50, 96, 20_000),
    "300-channels": (20, 300, 96, 4_000),
    "long-context": (1, 7, 8192, 16_000),
}


def make_fleet_frame(devices, channels, rows):
    random, (step, device) = np.random.default_rng(0), np.divmod(np.arange(rows), devices)
    phase = random.uniform(0, 2 * np.pi, (devices, channels))[device]
    values = 50 + 10 * np.sin(step[:, None] / 8 + phase) + random.normal(size=phase.shape)
    return pl.DataFrame(values).with_columns(
        time=1_767_225_600_000 + 60_000 * step, device=pl.Series(device).cast(str)
    )


def measure_cpu_seconds(call):
    start_time = time.process_time()
    call()
    return time.process_time() - start_time


def measure_case(name, output_directory):
    devices, channels, context, rows = CASES[name]
    config = {
        "model": {"context": context},
        "forecast": {"horizon": HORIZON},
        "learning": {"enabled": False, "effort": 0.01},
    }
    model = api.fit(make_fleet_frame(1, channels, context + 1000), config)
    frame, file = make_fleet_frame(devices, channels, rows), output_directory / "fleet.parquet"
    frame.write_parquet(file)

    def run_command(forecasts):
        tables = read_group_tables(file, model.complete_config(Config.from_settings(config)))
        write_backtest(
            GroupedBacktest(tables, {None: model}, None),
            output_directory,
            write_forecasts=forecasts,
        )

    warm_up_result = api.backtest(make_fleet_frame(1, channels, 200), config, model)
    for architecture in warm_up_result.model.metadata.architectures.values():
        get_predictor(architecture, Config.from_settings(config).model).compile_network(wait=True)
    calls = {
        "backtest": lambda: run_command(forecasts=False),
        "API": lambda: api.backtest(frame, config, model, forecasts=False),
    }
    if name == "default":
        calls["backtest --forecasts"] = lambda: run_command(forecasts=True)
    plain_rate = measure_plain_rate(Architecture(channels=channels, context=96, horizon=HORIZON))
    ratios = (
        f"{entry_point} {rows / measure_cpu_seconds(call) / plain_rate:.2f}x"
        for entry_point, call in calls.items()
    )
    print(f"{name}: {', '.join(ratios)} (plain: {plain_rate:,.0f} a second)", flush=True)


def measure_small_inputs():
    frame = make_fleet_frame(1, 7, 1000)
    model = api.fit(frame)
    plain_rate = measure_plain_rate(Architecture(channels=7, context=96, horizon=24))
    calls = {
        "fit": lambda: api.fit(frame),
        "backtest with a model": lambda: api.backtest(frame, model=model),
        "backtest from a cold start": lambda: api.backtest(frame),
    }
    for entry_point, call in calls.items():
        seconds = measure_cpu_seconds(call)
        print(
            f"1,000 rows, {entry_point}: {seconds:.2f} s, "
            f"as {seconds * plain_rate:,.0f} plain windows",
            flush=True,
        )


if __name__ == "__main__":
    limit_to_one_thread()
    retain_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*CASES, "small"], nargs="*", default=[*CASES, "small"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in parser.parse_args().only:
            measure_small_inputs() if case == "small" else measure_case(
                case, Path(temporary_directory)
            )
