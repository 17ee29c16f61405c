"""The Python API: a data frame in, scores and forecasts out."""

from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from stream.api_arguments import ConfigSource, ModelSource, resolve_config_and_model
from stream.backtest.arrow_tables import FORECAST_SCHEMA, concatenate_tables
from stream.backtest.grouped_backtest import GroupedBacktest
from stream.batches.alerts import Alert
from stream.config.group_completion import name_group_in_errors
from stream.errors import UserError
from stream.models.group_models import GroupModels, collect_models
from stream.models.version import ModelVersion
from stream.online.pipeline import OnlinePipeline
from stream.process.thread_limits import temporarily_limit_threads
from stream.sources.files.reader import read_group_tables
from stream.warm_start import fit_table

__all__ = [
    "GroupModels",
    "ModelVersion",
    "OnlinePipeline",
    "Result",
    "UserError",
    "backtest",
    "fit",
]


@dataclass(frozen=True)
class Result:
    """The output of `backtest`. The frames have the columns of the command's Parquet files."""

    scores: pl.DataFrame
    forecasts: pl.DataFrame
    alerts: list[Alert]
    summary: dict[str, Any]
    #: The version that served last, or None if there were too few rows to train one. With
    #: `groups`, one for each group.
    model: ModelVersion | GroupModels | None


def fit(
    data: Any, config: ConfigSource = None, *, train_rows: int | None = None
) -> ModelVersion | GroupModels:
    """Return a model trained on `data`: a polars or pandas data frame, or the path of a file.

    `config` is a mapping of settings or the path of a YAML file. With `train_rows`, only that many
    rows of each device are used. With `groups`, the result has a model for each group in `data`.
    """
    config, _ = resolve_config_and_model(config)
    versions = {}
    with temporarily_limit_threads():
        for name, table in read_group_tables(data, config).items():
            with name_group_in_errors(name):
                versions[name] = fit_table(table, train_rows)
    models = collect_models(config, versions)
    assert models
    return models


def backtest(
    data: Any,
    config: ConfigSource = None,
    model: ModelSource = None,
    train_rows: int | None = None,
    *,
    label: str | None = None,
    forecasts: bool = True,
) -> Result:
    """Stream `data` through the live engine, as the `backtest` command does.

    `Result.forecasts` has one row per origin, channel and lead. With `forecasts=False` it is
    empty, but the summary still evaluates the forecasts.
    """
    config, versions = resolve_config_and_model(config, model)
    forecast_tables: list[pa.Table] = []
    with temporarily_limit_threads():
        tables = read_group_tables(data, config, None if label is None else str(label))
        runner = GroupedBacktest(tables, versions, train_rows)
        output = runner.run_groups(forecast_tables.append if forecasts else None)
    frame = concatenate_tables(FORECAST_SCHEMA, forecast_tables)
    return Result(output.scores, frame, output.alerts, output.summary, runner.serving_models)
