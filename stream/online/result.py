"""The result of one `OnlinePipeline` call."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgspec
import polars as pl

from stream.backtest.arrow_tables import (
    FORECAST_SCHEMA,
    SCORE_SCHEMA,
    build_forecast_table,
    build_score_table,
    concatenate_tables,
)
from stream.backtest.grouped_backtest import add_counts
from stream.backtest.learning_pipeline import LearningPipeline
from stream.batches.alerts import Alert
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.models.group_models import collect_models


class OnlineResult:
    """Has the attributes of `api.Result`. The frames are built when they are first read."""

    def __init__(
        self,
        config: Config,
        pipelines: Mapping[str | None, LearningPipeline],
        results: Mapping[str | None, PipelineResults],
        unmatched_counts: Mapping[str, int],
    ) -> None:
        self._batches = [
            (batch, pipelines[name].config)
            for name, each in results.items()
            for batch in each.scored_batches
        ]
        self.alerts: list[Alert] = [alert for each in results.values() for alert in each.alerts]
        self.model = collect_models(
            config, {name: each.version for name, each in pipelines.items()}
        )
        counts = [each.input_statistics.reading_counts for each in results.values()]
        #: The outcomes of readings, the drifts and the learners' decisions during the call.
        self.summary: dict[str, Any] = {
            "readings": add_counts([*counts, unmatched_counts]),
            "drift": [],
            "learning": [],
        }
        for name, each in pipelines.items():
            for key, events in (("drift", each.drift_events), ("learning", each.learning_events)):
                group = {"group": name} if name else {}
                self.summary[key] += [event | group for event in msgspec.to_builtins(events)]

    @cached_property
    def scores(self) -> pl.DataFrame:
        tables = [build_score_table(batch, config) for batch, config in self._batches]
        return concatenate_tables(SCORE_SCHEMA, tables)

    @cached_property
    def forecasts(self) -> pl.DataFrame:
        tables = [build_forecast_table(batch.forecasts, config) for batch, config in self._batches]
        return concatenate_tables(FORECAST_SCHEMA, tables)
