"""The series of the detection benchmark, and a replay of `backtest` without its forecasters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from stream import warm_start
from stream.backtest.learning_pipeline import LEARNING_INTERVAL_STEPS
from stream.backtest.summary import align_labels
from stream.batches.alerts import Alert
from stream.batches.base import FloatArray, IntArray
from stream.batches.readings import Rows
from stream.batches.scores import Scores
from stream.batches.training import TrainingRows
from stream.config import Config
from stream.detection.detector import AnomalyDetector
from stream.detection.terms.registry import TERMS
from stream.models.reconstruction.head import ReconstructionHead
from stream.models.reconstruction.learner import HeadLearner
from stream.pipeline import Pipeline
from stream.sources.files.reader import read_table
from stream.state.store import StateStore

LABEL_COLUMN = "anomaly"
#: By row index: the head that serves from that row on.
type HeadSchedule = dict[int, ReconstructionHead | None]


@dataclass(frozen=True)
class DetectionCase:
    family: str
    path: Path
    history_count: int
    settings: dict[str, Any] = field(default_factory=dict)
    label: str | None = LABEL_COLUMN


def iter_panel_cases(data: Path) -> Iterator[DetectionCase]:
    for family, path, history_count in pl.read_csv(data / "detection-panel.csv").iter_rows():
        settings = {"input": {"ignore": ["changepoint"]}} if family == "SKAB" else {}
        yield DetectionCase(family, data / path, history_count, settings)


class DetectionOutput(NamedTuple):
    """The results of all rows, including the history."""

    scores: Scores
    #: The row of each `opened` or `updated` event.
    alert_rows: IntArray


@dataclass(frozen=True)
class Series:
    """One device's rows on the grid."""

    case: DetectionCase
    config: Config
    rows: Rows
    #: NaN where a row has no label.
    labels: FloatArray

    @classmethod
    def load(cls, case: DetectionCase) -> Series:
        table = read_table(case.path, Config.from_settings(case.settings), case.label)
        rows, _ = warm_start.resample_table(Pipeline(table.config), table)
        times = pl.Series(rows.time).cast(pl.Datetime("ms", "UTC"))
        keys = pl.DataFrame({"device": rows.device.tolist(), "time": times})
        labels = align_labels(table, keys) if case.label else np.zeros(len(rows))
        return cls(case, table.config, rows, labels)

    @property
    def first_counted_row(self) -> int:
        """The history's length or, with no history, NAB's probationary period."""
        return self.case.history_count or min(len(self.rows) * 15 // 100, 750)

    def replay_backtest(self) -> tuple[DetectionOutput, HeadSchedule]:
        """Score and train as `backtest` does. Scores do not depend on the forecasters."""
        history_count, learner = self.case.history_count, HeadLearner(self.config, None)
        history = self.rows[:history_count]

        def train_on_rows(rows: Rows, scores: Scores) -> ReconstructionHead | None:
            learner.add_rows(TrainingRows(rows.device, rows.time, rows.values, scores.learnable))
            learner.train_if_due()
            return learner.head

        history_scores, _ = self._create_detector({}).score_rows(history, is_history=True)
        schedule = {0: train_on_rows(history, history_scores)}
        detector = self._create_detector({})
        detector.activate_head(learner.head)
        results = [detector.score_rows(history, is_history=True)]
        elapsed = self.rows.time[history_count:] - self.rows.time[history_count]
        intervals = elapsed // (LEARNING_INTERVAL_STEPS * self.config.step_ms)
        starts = (history_count + np.flatnonzero(np.diff(intervals, prepend=-1))).tolist()
        for start, end in zip(starts, [*starts[1:], len(self.rows)], strict=True):
            results.append(detector.score_rows(self.rows[start:end]))
            previous_head = learner.head
            if train_on_rows(self.rows[start:end], results[-1][0]) is not previous_head:
                schedule[end] = learner.head
                detector.activate_head(learner.head)
        return self._join_results(results), schedule

    def rescore_rows(self, schedule: HeadSchedule, factors: Mapping[str, float]) -> DetectionOutput:
        """Score with the heads of `schedule`, and with terms' weights multiplied by `factors`."""
        detector, results = self._create_detector(factors), []
        starts = sorted({0, self.case.history_count, *schedule})
        for start, end in zip(starts, [*starts[1:], len(self.rows)], strict=True):
            if start in schedule:
                detector.activate_head(schedule[start])
            is_history = start < self.case.history_count
            results.append(detector.score_rows(self.rows[start:end], is_history=is_history))
        return self._join_results(results)

    def _create_detector(self, factors: Mapping[str, float]) -> AnomalyDetector:
        store = StateStore(self.config)
        detector = AnomalyDetector(self.config, store)
        store.admit_devices([self.rows.device[0]])
        for index, term in enumerate(TERMS):
            detector.setup.term_weights[index] *= factors.get(term.name, 1)
        return detector

    def _join_results(self, results: list[tuple[Scores, list[Alert]]]) -> DetectionOutput:
        times = [
            alert.time for _, alerts in results for alert in alerts if alert.event != "resolved"
        ]
        scores = Scores.concatenate([scores for scores, _ in results])
        return DetectionOutput(scores, np.searchsorted(self.rows.time, times))

    def with_channel_settings(self, channels: dict[str, Any]) -> Series:
        """Return the series with only `channels`, which maps their names to their settings."""
        columns = [self.config.channel_names.index(name) for name in channels]
        rows = replace(
            self.rows, values=self.rows.values[:, columns], faulty=self.rows.faulty[:, columns]
        )
        config = Config.from_settings({"step": f"{self.config.step_ms}ms", "channels": channels})
        return replace(self, config=config, rows=rows)
