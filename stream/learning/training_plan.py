"""Which windows a network trains and validates on, and for how many steps."""

from dataclasses import dataclass

import numpy as np

from stream.batches.base import Float32Array, IntArray
from stream.models.base import Architecture, NetworkCost
from stream.models.dataset import WindowDataset

#: The newest fraction of a history, on which the first networks are validated and calibrated.
_VALIDATION_FRACTION = 0.25
#: A candidate is promoted if its loss divided by the serving network's is below this.
MAX_PROMOTION_LOSS_RATIO = 0.995
SCRATCH_LEARNING_RATE, FINE_TUNING_LEARNING_RATE = 2e-3, 5e-4
#: Training from scratch makes this many passes over the windows, within a token budget.
_SCRATCH_EPOCH_COUNT, _SCRATCH_TOKEN_BUDGET, _MIN_SCRATCH_STEPS = 8, 10_000_000, 120
_FINE_TUNING_TOKEN_BUDGET, _MIN_FINE_TUNING_STEPS, _MAX_FINE_TUNING_STEPS = 400_000, 20, 60


@dataclass(frozen=True)
class TrainValidationSplit:
    training_dataset: WindowDataset
    #: Each batch draws equally from these sets of origins. The first spans the whole dataset.
    origin_pools: list[IntArray]
    validation_dataset: WindowDataset
    validation_origins: IntArray
    #: Each channel's unit in the loss.
    scale: Float32Array

    def sample_origins(self, count: int, rng: np.random.Generator) -> IntArray:
        """Return the origins of one training batch."""
        samples = [
            rng.choice(pool, -(-count // len(self.origin_pools))) for pool in self.origin_pools
        ]
        return rng.permutation(np.concatenate(samples))[:count]


def count_validation_rows(lengths: IntArray) -> IntArray:
    """Return how many of each history's newest rows are held out from the first training."""
    return (lengths * _VALIDATION_FRACTION).astype(np.int64)


def split_dataset(
    dataset: WindowDataset,
    validation_row_counts: IntArray,
    architecture: Architecture,
    scale: Float32Array,
    recent_row_counts: IntArray | None = None,
) -> TrainValidationSplit | None:
    """Hold out each segment's newest `validation_row_counts` rows as validation targets.

    With `recent_row_counts`, half of each batch comes from that many newest training rows.
    Return None if there is no training window or no validation window.
    """
    context, horizon = architecture.training_context, architecture.horizon
    training = dataset.drop_newest_rows(validation_row_counts)
    pools = [training.select_origins(context, horizon)]
    if recent_row_counts is not None:
        pools.append(training.find_origins(architecture.min_observed_rows, 1, recent_row_counts))
    validation_origins = dataset.select_origins(context, horizon, validation_row_counts)
    if not len(pools[0]) or not len(validation_origins):
        return None
    return TrainValidationSplit(
        training, [pool for pool in pools if len(pool)], dataset, validation_origins, scale
    )


def plan_scratch_steps(cost: NetworkCost, window_count: int) -> float:
    """Return the step count of training from scratch, before `learning.effort` applies."""
    budget = _SCRATCH_TOKEN_BUDGET / cost.window_tokens / cost.training_batch_size
    return max(
        min(_SCRATCH_EPOCH_COUNT * window_count / cost.training_batch_size, budget),
        _MIN_SCRATCH_STEPS,
    )


def plan_fine_tuning_steps(cost: NetworkCost) -> float:
    """Return the step count of fine-tuning, before `learning.effort` applies."""
    budget = _FINE_TUNING_TOKEN_BUDGET / cost.window_tokens / cost.training_batch_size
    return max(min(_MAX_FINE_TUNING_STEPS, budget), _MIN_FINE_TUNING_STEPS)
