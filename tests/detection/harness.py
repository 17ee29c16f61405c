"""Drives the whole pipeline with the rows of one device."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from stream import api
from stream.batches.alerts import DeviceCommand
from stream.batches.readings import Readings, Rows
from stream.batches.scores import Scores
from stream.config import Config
from stream.config.base import MINUTE
from stream.config.root import merge_settings
from stream.detection.detector import AnomalyDetector
from stream.pipeline import Pipeline
from stream.state.store import StateStore
from tests.fixtures.models import SETTINGS

#: A Monday, at midnight UTC.
MONDAY = 1_767_571_200_000


def make_noise(row_count, seed=0, channel_count=3):
    return np.random.default_rng(seed).standard_normal((row_count, channel_count))


@dataclass
class DetectionResult:
    scores: Scores
    alerts: list
    step_ms: int = MINUTE

    @property
    def opened_rows(self):
        """The row at which each incident opened, counted from `MONDAY`."""
        opened = [alert for alert in self.alerts if alert.event == "opened"]
        return [(alert.time - MONDAY) // self.step_ms for alert in opened]

    @property
    def score(self):
        return self.scores.score

    @property
    def events(self):
        return [(alert.kind, alert.event) for alert in self.alerts]


class DetectorHarness:
    """Warms the device on `history`. With `train_model`, it also trains a small CARD on it."""

    def __init__(self, history=None, settings=None, train_model=False, start_time=MONDAY):
        self.config = Config.from_settings(merge_settings(SETTINGS, settings or {}))
        self.pipeline, self.time = Pipeline(self.config), start_time
        if train_model:
            version = api.fit(self.make_frame(history), self.config)
            training_values, history = np.split(history, [len(history) * 3 // 4])
            assert self.score_values(training_values, is_history=True).alerts == []
            self.pipeline.activate_version(version)
        if history is not None:
            assert self.score_values(history, is_history=True).alerts == []

    def _get_next_times(self, row_count):
        return self.time + self.config.step_ms * np.arange(row_count)

    def make_frame(self, values):
        columns = dict(zip(self.config.channel_names, values.T, strict=True))
        times = self._get_next_times(len(values))
        return pl.DataFrame({"device": "pump", "time": times, **columns})

    def score_values(self, values, is_history=False):
        times = self._get_next_times(len(values))
        self.time += len(values) * self.config.step_ms
        readings = Readings.from_table(["pump"], np.zeros(len(values), int), times, values)
        results = [
            self.pipeline.process_readings(readings, is_history=is_history),
            self.pipeline.flush_open_rows(is_history=is_history),
        ]
        batches = [batch for result in results for batch in result.scored_batches]
        scores = Scores.concatenate([batch.scores for batch in batches])
        assert len(scores) == len(values)
        return DetectionResult(scores, [alert for result in results for alert in result.alerts])

    def advance_clock(self, minutes):
        """Set the wall clock to `minutes` after the next row's time, and return the alerts."""
        return self.pipeline.advance_clock(self.time + minutes * MINUTE).alerts

    def apply_command(self, action, pattern="p*", **fields):
        command = DeviceCommand(action=action, pattern=pattern, time=self.time, **fields)
        return self.pipeline.apply_command(command).alerts

    def restart_pipeline(self):
        """Restore the state into a new pipeline, and return its open incidents."""
        store, version = self.pipeline.store, self.pipeline.version
        records = store.export_records(store.get_occupied_slots())
        self.pipeline = Pipeline(self.config)
        if version:
            self.pipeline.activate_version(version)
        slots = self.pipeline.store.restore_records(["pump"], records)
        return self.pipeline.get_open_incidents(slots)


def detect_anomalies(values, head=None, step_ms=MINUTE, channel_settings=None, history_count=0):
    """Score `values` [row] or [row, channel] of device `d0` with the detector alone."""
    values = values.reshape(len(values), -1)
    channel_settings = channel_settings or [{}] * values.shape[1]
    channels = {f"c{index}": settings for index, settings in enumerate(channel_settings)}
    config = Config.from_settings({"step": f"{step_ms}ms", "channels": channels})
    store = StateStore(config)
    detector = AnomalyDetector(config, store)
    detector.activate_head(head)
    slots = np.repeat(store.admit_devices(["d0"]), len(values))
    times = MONDAY + step_ms * np.arange(len(values))
    rows = Rows(slots, store.device_names[slots], times, values, np.zeros(values.shape, bool))
    history_scores, _ = detector.score_rows(rows[:history_count], is_history=True)
    scores, alerts = detector.score_rows(rows[history_count:])
    return DetectionResult(Scores.concatenate([history_scores, scores]), alerts, step_ms)
