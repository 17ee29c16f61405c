"""Turns a table of past readings into a first model version and warm devices."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stream.batches.base import BoolArray, IntArray
from stream.batches.readings import InputStatistics, Rows
from stream.batches.results import PipelineResults
from stream.batches.training import LearningEvent, TrainingRows
from stream.config import Config
from stream.errors import UserError
from stream.learning.learner import Learner
from stream.learning.training_plan import count_validation_rows
from stream.models.base import VECTOR_LANE_COUNT
from stream.models.version import ModelVersion
from stream.pipeline import Pipeline
from stream.process.progress_bars import create_progress_bar, track_training_progress
from stream.sources.table import ReadingTable

#: The values that one call scores, and that one call resamples. Both bound memory.
_SCORING_BATCH_VALUES = 2**17
_RESAMPLING_BATCH_VALUES = 2**20


def split_batches(rows: Rows, config: Config) -> Iterator[Rows]:
    """Yield `rows` in batches whose length is a multiple of the vector lane count."""
    values_per_row = len(config.channels) + config.forecast.horizon
    batch_size = max(_SCORING_BATCH_VALUES // values_per_row, VECTOR_LANE_COUNT)
    batch_size -= batch_size % VECTOR_LANE_COUNT
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


def resample_table(pipeline: Pipeline, table: ReadingTable) -> tuple[Rows, InputStatistics]:
    """Return all rows of `table` on the grid of `pipeline`, ordered by time, and its statistics."""
    if len(table.devices) > (capacity := pipeline.store.capacity):
        raise UserError(
            f"The data has {len(table.devices):,} devices, but the capacity is {capacity:,}. "
            "Raise devices.max or devices.memory, or check input.device."
        )
    batch_size = max(_RESAMPLING_BATCH_VALUES // table.values.shape[1], 1)
    rows, statistics = pipeline.resample_readings(
        table[start : start + batch_size].to_readings()
        for start in range(0, len(table), batch_size)
    )
    if not len(rows):
        raise UserError("The data has no usable reading.")
    return rows, statistics


def compute_row_numbers(rows: Rows) -> IntArray:
    """Return, for each row, the number of earlier rows of the same device."""
    counts, positions = np.bincount(rows.slot), np.empty(len(rows), np.int64)
    positions[np.argsort(rows.slot, kind="stable")] = np.arange(len(rows))
    return positions - (np.cumsum(counts) - counts)[rows.slot]


def resolve_train_rows(train_rows: int | None, default: int) -> int:
    """Return `train_rows`, or `default` if it is None. Raise `UserError` if it is not positive."""
    if train_rows is not None and train_rows < 1:
        raise UserError(f"Invalid train_rows {train_rows}: expected 1 or more.")
    return train_rows or default


def _find_learnable_rows(pipeline: Pipeline, rows: Rows) -> BoolArray:
    """Return which rows are neither faults nor downtime, according to a detector with no model."""
    config, labeling_pipeline = pipeline.config, Pipeline(pipeline.config)
    _, first_rows, device_index = np.unique(rows.slot, return_index=True, return_inverse=True)
    slots = labeling_pipeline.admit_devices(
        rows.device[first_rows].tolist(), pipeline.get_device_labels(rows.slot[first_rows])
    )
    batches = split_batches(replace(rows, slot=slots[device_index]), config)
    return np.concatenate([labeling_pipeline.seed_rows(batch).learnable for batch in batches])


def train_first_version(learner: Learner, pipeline: Pipeline, rows: Rows) -> LearningEvent:
    """Train `learner.version` on `rows` of `pipeline`, and return the event that reports it."""
    learnable = _find_learnable_rows(pipeline, rows)
    return learner.fit_history(
        TrainingRows(rows.device, rows.time, rows.values, learnable), track_training_progress
    )


def score_history(
    pipeline: Pipeline, rows: Rows, version: ModelVersion, *, is_training_data: bool
) -> Iterator[PipelineResults]:
    """Activate `version`, calibrate `pipeline` on the history `rows`, and yield their results.

    If `is_training_data`, the network runs only on the rows that were held out for validation.
    """
    pipeline.detector.activate_head(version.reconstruction_head)
    if is_training_data:
        counts = np.bincount(rows.slot)
        is_trained = compute_row_numbers(rows) < (counts - count_validation_rows(counts))[rows.slot]
        for batch in split_batches(rows[is_trained], pipeline.config):
            pipeline.seed_rows(batch)
        rows = rows[~is_trained]
    pipeline.activate_version(version)
    with create_progress_bar("Calibrating", len(rows)) as progress:
        for batch in split_batches(rows, pipeline.config):
            yield pipeline.score_rows(batch, PipelineResults(), is_history=True)
            progress.update(len(batch))


def fit_table(table: ReadingTable, train_rows: int | None = None) -> ModelVersion:
    """Return a version trained on each device's first `train_rows` rows, by default on all."""
    pipeline, learner = Pipeline(table.config), Learner(table.config)
    rows, _ = resample_table(pipeline, table)
    row_limit = resolve_train_rows(train_rows, len(rows))
    train_first_version(learner, pipeline, rows[compute_row_numbers(rows) < row_limit])
    assert learner.version
    return learner.version


def build_warm_pipeline(table: ReadingTable, version: ModelVersion | None = None) -> Pipeline:
    """Return a pipeline with `table` as history. It serves `version`, or one trained on `table`."""
    pipeline, learner = Pipeline(table.config), Learner(table.config, version)
    rows, _ = resample_table(pipeline, table)
    if not version:
        train_first_version(learner, pipeline, rows)
    assert learner.version
    for _ in score_history(pipeline, rows, learner.version, is_training_data=not version):
        pass
    return pipeline
