"""The default forecast beside Chronos-2, on the same origins of fourteen real data sets.

python -m benchmarks.foundation_model --data DIR [--cache DIR]

It needs the `chronos` extra. Chronos-2's forecasts take about 12 CPU-minutes, and are cached.
"""

import hashlib
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import platformdirs
import polars as pl

from benchmarks.protocols import create_argument_parser
from stream import api
from stream.config import Config
from stream.config.base import HOUR
from stream.forecasting.ensemble import Ensemble
from stream.sources.files.reader import read_table

DATA_SETS = {
    "ETTh1": "ett/ETTh1.csv",
    "ETTh2": "ett/ETTh2.csv",
    "Tetouan": "as-saved/tetouan.csv",
    "air quality": "as-saved/air-quality.csv",
    "Beijing": "as-saved/beijing.csv",
    "machine temperature": "as-saved/machine-temperature.csv",
    "turbine": "labelled/turbine/T1.parquet",
    "water": "water/inflow.xlsx",
    "ASD": "servers/asd-omi-1.parquet",
    "SMD": "servers/smd-machine-1-6.parquet",
    "taxi": "labelled/nab/realKnownCause.nyc_taxi.parquet",
    "office temperature": "labelled/nab/realKnownCause.ambient_temperature_system_failure.parquet",
    "tweets": "labelled/nab/realTweets.Twitter_volume_IBM.parquet",
    "oil well": "labelled/3w/2-WELL-00013_20170329020229.parquet",
}
MEMBERS = ("network", "linear", "seasonal", "last_value")
HORIZON, ROW_COUNT, MAX_CHANNELS, CHRONOS_CONTEXT = 24, 6024, 7, 1024
#: Prime strides, so that the origins cover every time of day and every age of a network pass.
ORIGINS = np.concatenate([np.arange(136, 1000, 37), np.arange(3000, 6000, 73)])
IS_COLD = ORIGINS < 1000
START_TIME = 1_767_225_600_000


def read_values(path):
    """Return a file's values [row, channel], with one line taken as one step, and the step."""
    if path.suffix == ".xlsx":
        frame = pl.read_excel(path, infer_schema_length=0)[:, 1:]
        return frame.cast(pl.Float64, strict=False).to_numpy(), HOUR
    if path.suffix == ".parquet":
        frame = pl.read_parquet(path)
        step_ms = int(frame["time"].diff().median().total_seconds() * 1000)
        return frame.drop("time", "anomaly").cast(pl.Float64).to_numpy(), step_ms
    table = read_table(path, Config.from_settings({}))
    # The air quality set marks a missing value by -200.
    return np.where(table.values == -200, np.nan, table.values), table.config.step_ms


def read_data_set(path):
    """Return the first rows of the first channels that vary and are mostly present."""
    values, step_ms = read_values(path)
    values = values[:ROW_COUNT]
    is_usable = (np.isnan(values).mean(axis=0) < 0.25) & (np.nanstd(values, axis=0) > 0)
    return np.ascontiguousarray(values[:, is_usable][:, :MAX_CHANNELS]), step_ms


def build_frame(values, step_ms):
    columns = {f"c{index}": column for index, column in enumerate(values.T)}
    return pl.DataFrame({"time": START_TIME + step_ms * np.arange(len(values)), **columns})


@cache
def load_chronos():
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")


def get_cache_path(values, cache_directory):
    key = hashlib.sha256(np.nan_to_num(values, nan=np.inf).tobytes() + ORIGINS.tobytes())
    return cache_directory / f"{key.hexdigest()[:16]}.npy"


def forecast_with_chronos(values, cache_directory):
    """Return the 5%, 50% and 95% quantiles as [origin, channel, lead, quantile]."""
    path = get_cache_path(values, cache_directory)
    if not path.exists():
        forecasts = [
            load_chronos().predict_quantiles(
                [values[: origin + 1][-CHRONOS_CONTEXT:].T],
                prediction_length=HORIZON,
                quantile_levels=[0.05, 0.5, 0.95],
            )[0][0]
            for origin in ORIGINS
        ]
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(path, np.stack(forecasts))
    return np.load(path)


def forecast_with_backtest(values, step_ms):
    """Return the quantiles of a default backtest without history, by member and for the blend.

    A member has only its median. Where it has no forecast yet, that is the last value.
    """
    shape = len(ORIGINS), values.shape[1], HORIZON, 3
    quantiles = {name: np.full(shape, np.nan) for name in ("blend", *MEMBERS)}
    blend_forecasts = Ensemble.blend_forecasts

    def blend_and_record(ensemble, rows, windows, members, *arguments):
        blended, aligned = blend_forecasts(ensemble, rows, windows, members, *arguments)
        _, origins, indices = np.intersect1d(
            START_TIME + step_ms * ORIGINS, rows.time, return_indices=True
        )
        published = np.stack([blended.lower, blended.value, blended.upper], axis=-1)
        quantiles["blend"][origins] = published[indices]
        for name in MEMBERS:
            offsets = np.nan_to_num(members[name][indices]) if name in members else 0
            quantiles[name][origins, ..., 1] = windows.level[indices, :, None] + offsets
        return blended, aligned

    with patch.object(Ensemble, "blend_forecasts", blend_and_record):
        api.backtest(build_frame(values, step_ms), forecasts=False)
    return quantiles


def compute_scores(quantiles, values, is_evaluated):
    """Return [MAE, interval score, coverage][cold, warm], in each channel's standard deviation."""
    targets = np.stack([values[origin + 1 : origin + 1 + HORIZON].T for origin in ORIGINS])
    lower, median, upper = np.moveaxis(quantiles, -1, 0)
    miss = np.maximum(lower - targets, 0) + np.maximum(targets - upper, 0)
    unit, is_evaluated = np.nanstd(values, axis=0)[:, None], is_evaluated & np.isfinite(targets)
    measures = np.abs(targets - median) / unit, (upper - lower + 20 * miss) / unit, miss == 0
    periods = [is_evaluated & period[:, None, None] for period in (IS_COLD, ~IS_COLD)]
    return np.array([[measure[period].mean() for period in periods] for measure in measures])


def format_row(name, figures):
    pairs = np.reshape(figures, (-1, 2))
    return f"{name:20}" + "".join(f"{cold:8.3f}/{warm:.3f}" for cold, warm in pairs)


def print_comparison(data_directory, cache_directory):
    print("Cold/warm. All but the coverage are divided by Chronos-2's. Members: their MAE.")
    print(" " * 20 + "".join(f"{name:>14}" for name in ("MAE", "interval", "coverage", *MEMBERS)))
    results = []
    for name, path in DATA_SETS.items():
        values, step_ms = read_data_set(data_directory / path)
        quantiles = forecast_with_backtest(values, step_ms)
        # An origin without any reading has no row, and so no forecast.
        is_evaluated = np.isfinite(quantiles["blend"][..., 1])
        reference = forecast_with_chronos(values, cache_directory)
        theirs, ours, *members = (
            compute_scores(each, values, is_evaluated) for each in (reference, *quantiles.values())
        )
        results.append(
            [*ours[:2] / theirs[:2], ours[2], *(each[0] / theirs[0] for each in members)]
        )
        print(format_row(name, results[-1]), flush=True)
    print(format_row("geometric mean", np.exp(np.log(results).mean(axis=0))))


if __name__ == "__main__":
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--cache", type=Path, default=platformdirs.user_cache_path("sensorcast") / "chronos-2"
    )
    arguments = parser.parse_args()
    print_comparison(arguments.data, arguments.cache)
