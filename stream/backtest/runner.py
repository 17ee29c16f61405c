"""Streams a table through the pipeline and the learner that `run` uses, in event time."""

import logging
from collections.abc import Iterator

import numpy as np

from stream import warm_start
from stream.backtest.learning_pipeline import LearningPipeline
from stream.batches.base import IntArray
from stream.batches.forecasts import Forecasts
from stream.batches.readings import Labels
from stream.batches.results import PipelineResults
from stream.errors import UserError
from stream.models.version import ModelVersion
from stream.process.progress_bars import create_progress_bar
from stream.sources.table import ReadingTable

_log = logging.getLogger(__name__)


class BacktestRunner:
    """Call `process_history`, then iterate over `stream_rows`."""

    def __init__(
        self, table: ReadingTable, version: ModelVersion | None, train_rows: int | None
    ) -> None:
        self.table, self.config = table, table.config
        self._pipeline = LearningPipeline(self.config, version)
        self.rows, self.input_statistics = warm_start.resample_table(self._pipeline, table)
        row_numbers = warm_start.compute_row_numbers(self.rows)
        train_rows = warm_start.resolve_train_rows(train_rows, 0)
        if row_numbers.max() < train_rows:
            raise UserError(
                f"--train-rows {train_rows} leaves nothing to stream: "
                f"the longest device has {row_numbers.max() + 1:,} rows."
            )
        #: By row of `rows`.
        self.is_history = row_numbers < train_rows
        self._is_last_history_row = row_numbers == train_rows - 1
        self.drift_events = self._pipeline.drift_events
        self.learning_events = self._pipeline.learning_events

    @property
    def serving_version(self) -> ModelVersion | None:
        return self._pipeline.version

    def get_device_labels(self, devices: list[str]) -> list[Labels]:
        return self._pipeline.get_device_labels(self._pipeline.find_slots(devices))

    def get_version(self, version_id: str | None) -> ModelVersion | None:
        """Return the version that scored a batch of the results that were yielded last."""
        return self._pipeline.recent_versions[version_id]

    def find_slots(self, forecasts: Forecasts) -> IntArray:
        """Return the slot that each forecast's device has in `rows`."""
        return self._pipeline.find_slots(forecasts.device.tolist())

    def process_history(self) -> list[Forecasts]:
        """Train and calibrate. Return the forecasts made at each device's last row of history."""
        if not self.is_history.any():
            return []
        last_rows = self.rows[self._is_last_history_row]
        last_times, last_forecasts = np.zeros(self.rows.slot.max() + 1, np.int64), []
        last_times[last_rows.slot] = last_rows.time
        for batch in self._pipeline.process_history(self.rows[self.is_history], len(self.rows)):
            is_last = batch.forecasts.origin == last_times[self.find_slots(batch.forecasts)]
            last_forecasts.append(batch.forecasts[is_last])
        return [forecasts for forecasts in last_forecasts if len(forecasts)]

    def stream_rows(self) -> Iterator[PipelineResults]:
        """Yield the results of the rows after the history."""
        rows = self.rows[~self.is_history]
        version = self.serving_version
        self._pipeline.prepare_for_rows(version, len(rows))
        if version and rows.time[0] <= version.metadata.time:
            _log.warning(
                "The model's training data overlaps the streamed rows in time. If they are "
                "the same rows, the metrics are optimistic: see --train-rows."
            )
        with create_progress_bar("Streaming", len(rows)) as progress:
            for batch in warm_start.split_batches(rows, self.config):
                yield self._pipeline.score_rows(batch, PipelineResults())
                progress.update(len(batch))
