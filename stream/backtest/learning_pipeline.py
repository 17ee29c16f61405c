"""A pipeline that runs its own learner in event time, for backtests and `OnlinePipeline`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from stream import warm_start
from stream.batches.readings import Rows
from stream.batches.results import PipelineResults, ScoredBatch
from stream.batches.training import LearningEvent, TrainingRows
from stream.config import Config
from stream.learning.learner import Learner
from stream.models.version import ModelVersion
from stream.monitor.drift.detector import DriftDetector, DriftEvent
from stream.pipeline import Pipeline

LEARNING_INTERVAL_STEPS = 64


class LearningPipeline(Pipeline):
    """The learner takes a step before the first row of each interval of event time."""

    def __init__(self, config: Config, version: ModelVersion | None) -> None:
        super().__init__(config)
        self._learner, self._drift_detector = Learner(config, version), DriftDetector(config)
        if version:
            self.activate_version(version)
        #: By id, the versions that served during the last call of `score_rows`.
        self.recent_versions: dict[str | None, ModelVersion | None] = {}
        #: The caller may clear both.
        self.drift_events: list[DriftEvent] = []
        self.learning_events: list[LearningEvent] = []
        #: The time at which the current interval ends, or None before the first row.
        self._interval_end: int | None = None
        #: The rows of the current interval, and whether a drift started in them.
        self._training_rows: list[TrainingRows] = []
        self._has_drifted = False

    def process_history(self, rows: Rows, total_row_count: int) -> Iterator[ScoredBatch]:
        """Train on `rows` unless a version serves, calibrate on them, and yield their results.

        `total_row_count` includes the rows that will follow, and decides whether to compile.
        """
        learner = self._learner
        if needs_training := not learner.version:
            self.learning_events.append(warm_start.train_first_version(learner, self, rows))
        assert learner.version
        self.prepare_for_rows(learner.version, total_row_count)
        for results in warm_start.score_history(
            self, rows, learner.version, is_training_data=needs_training
        ):
            for batch in results.scored_batches:
                self._drift_detector.observe_batch(batch)
                if not needs_training and learner.is_active:
                    learner.add_examples([batch.to_training_rows()])
                yield batch
        learner.mark_rows_consumed()

    def score_rows(
        self, rows: Rows, results: PipelineResults, is_history: bool = False
    ) -> PipelineResults:
        if is_history or not len(rows):
            return super().score_rows(rows, results, is_history)
        rows = rows[np.lexsort((rows.slot, rows.time))]
        self.recent_versions = {self.version_id: self.version}
        interval_ms = LEARNING_INTERVAL_STEPS * self.config.step_ms
        if self._interval_end is None:
            self._interval_end = int(rows.time[0]) + interval_ms
        # The current interval is 0. It also takes the rows of a device that is behind the others.
        intervals = np.maximum((rows.time - self._interval_end) // interval_ms + 1, 0)
        starts = np.flatnonzero(np.diff(intervals, prepend=-1) * self._learner.is_active)
        self._interval_end += int(intervals[-1]) * interval_ms
        for start, end in pairwise([0, *starts[1:].tolist(), len(rows)]):
            if intervals[start]:
                self._step_learner()
                self.recent_versions[self.version_id] = self.version
            batch_count = len(results.scored_batches)
            for batch in super().score_rows(rows[start:end], results).scored_batches[batch_count:]:
                drift_events = self._drift_detector.observe_batch(batch)
                self.drift_events += drift_events
                self._has_drifted |= bool(drift_events)
                if self._learner.is_active:
                    self._training_rows.append(batch.to_training_rows())
        return results

    def export_state(self) -> dict[str, Any]:
        """Return all that later results depend on, except the config and the serving version."""
        slots = self.store.get_occupied_slots()
        return {
            "devices": self.store.device_names[slots].tolist(),
            "records": self.store.export_records(slots),
            "layout": self.store.get_layout(),
            "learner": self._learner.export_state(),
            "drift": self._drift_detector.export_state(),
            "interval_end": self._interval_end,
            "training_rows": [rows.get_columns() for rows in self._training_rows],
            "has_drifted": self._has_drifted,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Continue from the result of `export_state`."""
        self.store.restore_records(state["devices"], state["records"], state["layout"])
        self._learner.restore_state(state["learner"])
        self._drift_detector.restore_state(state["drift"])
        self._interval_end, self._has_drifted = state["interval_end"], state["has_drifted"]
        self._training_rows = [TrainingRows(**columns) for columns in state["training_rows"]]

    def _step_learner(self) -> None:
        if not self._training_rows:
            return
        rows, has_drifted = TrainingRows.concatenate(self._training_rows), self._has_drifted
        self._training_rows, self._has_drifted = [], False
        for event, version in self._learner.step([rows], drift_detected=has_drifted):
            self.learning_events.append(event)
            if version:
                self.activate_version(version)
