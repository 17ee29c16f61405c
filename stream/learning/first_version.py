"""Builds a model version from nothing, and decides whether the rows suffice for one."""

from collections.abc import Iterable

import numpy as np

from stream.batches.base import IntArray
from stream.batches.training import TrainingRows
from stream.config import Config
from stream.errors import UserError
from stream.learning.network_trainer import ProgressTracker
from stream.learning.promotion_gate import PromotionGate
from stream.learning.replay_buffer import split_by_device
from stream.learning.training_plan import count_validation_rows, split_dataset
from stream.models.architecture import (
    choose_architecture,
    get_default_network_context,
    get_forecasting_network,
)
from stream.models.dataset import WindowDataset
from stream.models.forecasters.card.pretrained import load_pretrained_weights
from stream.models.forecasters.networks import DEFAULT_NETWORK
from stream.models.member import MemberForecaster
from stream.models.version import ModelMetadata, ModelVersion

#: The minimum data for the first training of a network.
_MIN_NETWORK_WINDOWS = 256
#: A history needs half of CARD's context in consecutive rows, up to this many.
_MAX_REQUIRED_HISTORY_ROWS = 48


def list_network_kinds(config: Config) -> list[str]:
    """Return the kinds of network that a complete version has."""
    return list(dict.fromkeys([DEFAULT_NETWORK, get_forecasting_network(config)]))


def compute_readiness(config: Config, kind: str, counts: IntArray) -> float:
    """Return the fraction of the rows that the first training of network `kind` needs.

    `counts` has the number of usable rows of each segment.
    """
    if not counts.any():
        return 0.0
    architecture = choose_architecture(config, kind, 0)
    window_length = architecture.training_context + architecture.horizon
    missing_windows = max(_MIN_NETWORK_WINDOWS - (counts - window_length).clip(0).sum(), 0)
    missing_steps = max(window_length - int(counts.max()), 0) + missing_windows / len(counts)
    return float(counts.max() / (counts.max() + missing_steps))


def build_history_dataset(config: Config, rows: TrainingRows) -> WindowDataset:
    """Return `rows` as a dataset, or raise `UserError` if they are too few for a version."""
    segments = [segment for _, segment in split_by_device(rows)]
    dataset = WindowDataset.from_segments(segments, config.step_ms)
    required_count = min(
        max(get_default_network_context(config) // 2, 8), _MAX_REQUIRED_HISTORY_ROWS
    )
    adjacent_count = max(
        1 + np.count_nonzero(np.diff(segment.time) == dataset.step_ms) for segment in segments
    )
    if adjacent_count < required_count:
        raise UserError(
            f"Insufficient training history: the longest device has {dataset.lengths.max():,} "
            f"rows, but at least {required_count} rows one "
            "step apart are required. Provide more rows, or check step."
        )
    return dataset


def fit_members(
    config: Config, members: Iterable[MemberForecaster], dataset: WindowDataset, time: int
) -> ModelVersion:
    """Return a version as of `time` without networks, with `members` fitted from scratch."""
    version = ModelVersion(ModelMetadata.from_config(config, time), dataset.compute_scale())
    for member in members:
        version = member.fit(dataset, version)
    return version


def add_first_networks(
    config: Config,
    gate: PromotionGate,
    dataset: WindowDataset,
    version: ModelVersion,
    track_progress: ProgressTracker,
) -> ModelVersion:
    """Return `version` with each network that is pretrained or can be trained on `dataset`."""
    row_count = len(dataset.rows.time)
    for kind in list_network_kinds(config):
        architecture = choose_architecture(config, kind, row_count)
        split = split_dataset(
            dataset, count_validation_rows(dataset.lengths), architecture, version.scale
        )
        if architecture.pretrained:
            version = version.with_network(architecture, load_pretrained_weights(), rows=row_count)
        has_full_window = dataset.lengths.max() >= architecture.context + architecture.horizon
        if split and (kind == DEFAULT_NETWORK or has_full_window):
            weights, loss = gate.get_trainer(architecture).train_from_scratch(split, track_progress)
            if loss < np.inf:
                version = version.with_network(
                    architecture, weights, rows=row_count, validation_loss=loss
                )
    return version
