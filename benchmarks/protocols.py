"""The published protocols for ETT, run through the backtest."""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream.backtest.runner import BacktestRunner
from stream.backtest.summary import run_backtest
from stream.config import Config
from stream.process.thread_limits import limit_to_one_thread
from stream.sources.files.reader import read_table

ETT_ROW_COUNT = 14_400
NETWORK_ONLY = {"forecast": {"members": ["network"]}, "learning": {"enabled": False}}


class EvaluationProtocol(NamedTuple):
    train_rows: int
    #: Errors are in units of the standard deviation of the first `scale_rows` rows.
    scale_rows: int


PAPER_PROTOCOL, ONLINE_PROTOCOL = (
    EvaluationProtocol(11_520, 8_640),
    EvaluationProtocol(3_600, 2_880),
)


class EttResult(NamedTuple):
    mse: float
    mae: float
    #: CPU seconds of fitting and calibration, excluding the compiler's subprocess.
    fit_seconds: float
    summary: dict

    def __str__(self):
        return f"{self.mse:.3f}/{self.mae:.3f}"


def create_argument_parser(description):
    """Limit the process to one thread, and return a parser with the `--data` option."""
    limit_to_one_thread()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, required=True, help="the directory of public data sets"
    )
    return parser


def run_sections(description, sections):
    """Call each of `sections` with the `--data` directory, or the one that `--only` names."""
    parser = create_argument_parser(description)
    parser.add_argument("--only", choices=sections)
    arguments = parser.parse_args()
    for name, section in sections.items():
        if arguments.only in (None, name):
            section(arguments.data)


def evaluate_ett(data_directory, name, protocol, horizon, *settings):
    """Return the errors over every window whose targets all lie in the test rows."""
    config = Config.from_settings({"forecast": {"horizon": horizon}})
    for overrides in settings:
        config = config.with_overrides(overrides)
    table = read_table(data_directory / "ett" / f"{name}.csv", config)[:ETT_ROW_COUNT]
    truth = table.values / table.values[: protocol.scale_rows].std(axis=0)
    unit = table.values[: protocol.scale_rows].std(axis=0)[:, None]
    errors, start_time, callback_times = [], time.process_time(), []

    def record_errors(forecasts):
        callback_times.append(time.process_time())
        shape = (-1, truth.shape[1], horizon)
        origins = forecasts["origin"].cast("int64").to_numpy().reshape(shape)[:, 0, 0]
        rows, values = (
            np.searchsorted(table.time, origins),
            forecasts["value"].to_numpy().reshape(shape),
        )
        is_complete = rows + horizon < ETT_ROW_COUNT
        targets = truth[rows[is_complete, None] + np.arange(1, horizon + 1)].transpose(0, 2, 1)
        error = values[is_complete] / unit - targets
        errors.append(np.stack([np.square(error).mean((1, 2)), np.abs(error).mean((1, 2))], axis=1))

    summary = run_backtest(BacktestRunner(table, None, protocol.train_rows), record_errors).summary
    window_errors = np.concatenate(errors)
    assert len(window_errors) == ETT_ROW_COUNT - protocol.train_rows - horizon + 1
    return EttResult(*window_errors.mean(axis=0), callback_times[0] - start_time, summary)
