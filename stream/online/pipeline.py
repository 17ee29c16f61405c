"""Scores and forecasts readings as the caller supplies them, without Kafka."""

from pathlib import Path
from typing import Any, Self

import msgspec

from stream import warm_start
from stream.api_arguments import ConfigSource, ModelSource, resolve_config_and_model
from stream.backtest.learning_pipeline import LearningPipeline
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.config.group_completion import name_group_in_errors
from stream.models.group_models import collect_models
from stream.models.version import ModelVersion
from stream.online.pipeline_file import read_pipeline_file, write_pipeline_file
from stream.online.result import OnlineResult
from stream.online.row_decoder import RowDecoder
from stream.process.thread_limits import temporarily_limit_threads
from stream.sources.files.reader import read_group_tables
from stream.state.record_layout import RecordLayout

#: Settings that the engine does not use, and that can contain secrets.
_UNSAVED_SETTINGS: dict[str, Any] = {
    "kafka": True,
    "metrics": True,
    "input": {"registry", "format"},
}


class OnlinePipeline:
    """The engine and the learning loop of `backtest`, for a loop or a notebook of your own.

    `history`, a data frame or a path, warms the devices and trains a model unless `model` is
    given. `step` and `channels` must come from `config`, `model` or `history`.
    """

    def __init__(
        self, config: ConfigSource = None, model: ModelSource = None, history: Any = None
    ) -> None:
        config, versions = resolve_config_and_model(config, model)
        with temporarily_limit_threads():
            tables = None if history is None else read_group_tables(history, config)
            self._config = config = tables.config if tables else config
            self._pipelines: dict[str | None, LearningPipeline] = {}
            for name, group_config in config.resolve_groups().items():
                with name_group_in_errors(name):
                    pipeline = LearningPipeline(group_config, versions.get(name))
                    if tables and name in tables:
                        rows, _ = warm_start.resample_table(pipeline, tables[name])
                        for _batch in pipeline.process_history(rows, len(rows)):
                            pass
                self._pipelines[name] = pipeline
            self._decoder = RowDecoder(config)

    def update(self, readings: Any) -> OnlineResult:
        """Add a dict, a list of dicts or a data frame. Return the results of the closed rows."""
        decoded, unmatched_counts = self._decoder.decode_rows(readings)
        with temporarily_limit_threads():
            results = {n: self._pipelines[n].process_readings(each) for n, each in decoded.items()}
        return self._build_result(results, unmatched_counts)

    def flush(self) -> OnlineResult:
        """Close the open rows, and return their results. Readings for them are then late."""
        with temporarily_limit_threads():
            results = {name: each.flush_open_rows() for name, each in self._pipelines.items()}
        return self._build_result(results, {})

    def save(self, path: str | Path) -> None:
        """Write the config, the models, every device's state and the learners' to one file."""
        settings = self._config.model_dump(
            mode="json", exclude_unset=True, exclude=_UNSAVED_SETTINGS
        )
        groups = [
            {"model": each.version and each.version.to_bytes(), "state": each.export_state()}
            for each in self._pipelines.values()
        ]
        write_pipeline_file(Path(path), {"config": settings, "groups": groups})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return a pipeline that continues exactly where the saved one stopped."""
        document = read_pipeline_file(Path(path))
        config = Config.from_settings(document["config"])
        groups = dict(zip(config.resolve_groups(), document["groups"], strict=True))
        versions = {
            name: group["model"] and ModelVersion.from_bytes(group["model"], str(path))
            for name, group in groups.items()
        }
        pipeline = cls(config, collect_models(config, versions))
        for name, group in groups.items():
            state = group["state"]
            state["layout"] = msgspec.convert(state["layout"], RecordLayout)
            pipeline._pipelines[name].restore_state(state)
        return pipeline

    def _build_result(
        self, results: dict[str | None, PipelineResults], unmatched_counts: dict[str, int]
    ) -> OnlineResult:
        result = OnlineResult(self._config, self._pipelines, results, unmatched_counts)
        for pipeline in self._pipelines.values():
            pipeline.drift_events.clear()
            pipeline.learning_events.clear()
        return result
