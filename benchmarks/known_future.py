"""The gain from `known_future` channels: wind for a turbine, and weather for water demand.

python -m benchmarks.known_future --data DIR

Measured values stand in for forecasts of the wind and the weather, so the gains are upper bounds.
"""

import numpy as np

from benchmarks.foundation_model import build_frame, read_values
from benchmarks.protocols import create_argument_parser
from stream import api

#: A prime, so that the origins cover every time of day.
FORECAST_INTERVAL = 13


def compute_target_error(targets, covariates, step_ms, train_rows, setting):
    """Return the targets' mean MAE, in standard deviations, with `setting` on each covariate."""
    frame = build_frame(np.hstack([targets, covariates]), step_ms)
    names, target_count = frame.columns[1:], targets.shape[1]
    channels = {name: {setting: index >= target_count} for index, name in enumerate(names)}
    config = {"channels": channels, "forecast": {"every": FORECAST_INTERVAL}}
    forecasts = api.backtest(frame, config, train_rows=train_rows).forecasts
    values = forecasts["value"].to_numpy().reshape(-1, len(names), 24)[:, :target_count]
    origins = np.searchsorted(frame["time"], forecasts["origin"].dt.epoch("ms").unique().sort())
    is_complete = origins + 24 < len(targets)
    actual = targets[origins[is_complete, None] + np.arange(1, 25)].transpose(0, 2, 1)
    errors = np.abs(values[is_complete] - actual) / np.nanstd(targets, axis=0)[:, None]
    return np.nanmean(errors)


def print_gain(name, *arguments):
    without, known = (
        compute_target_error(*arguments, setting) for setting in ("input_only", "known_future")
    )
    print(f"{name}: MAE {without:.4f} without, {known:.4f} with: {known / without:.1%}", flush=True)


if __name__ == "__main__":
    directory = create_argument_parser(__doc__).parse_args().data
    turbine, step_ms = read_values(directory / "labelled/turbine/T1.parquet")
    print_gain("turbine power, from wind", turbine[:, :1], turbine[:, 1:2], step_ms, 1400)
    inflow, step_ms = read_values(directory / "water/inflow.xlsx")
    weather, _ = read_values(directory / "water/weather.xlsx")
    # From March to August 2022. Watering gardens makes the summer the season that weather decides.
    rows = slice(10_176, 14_592)
    print_gain("water demand, from weather", inflow[rows], weather[rows], step_ms, 1464)
