"""Trains any network on a dataset, and computes its validation loss."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from stream.batches.base import Float32Array
from stream.config import Config
from stream.learning.training_plan import (
    FINE_TUNING_LEARNING_RATE,
    SCRATCH_LEARNING_RATE,
    TrainValidationSplit,
    plan_fine_tuning_steps,
    plan_scratch_steps,
)
from stream.models.base import Architecture
from stream.models.compiler.functional import (
    ProgramSignature,
    TrainingBatch,
    build_network,
    flatten_weights,
)
from stream.models.compiler.runner import ProgramRunner
from stream.models.dataset import subsample_origins
from stream.models.forecasters.networks import NETWORKS
from stream.models.loss import compute_forecast_loss
from stream.models.predictor import (
    build_calendar_input,
    build_network_inputs,
    compute_window_scales,
    get_predictor,
)

#: Training is compiled from this many tokens on. The cache must not affect the choice: compiled
#: and eager runs round differently, and a seed must give reproducible results.
_COMPILE_MIN_TOKENS = 3_000_000
_VALIDATION_TOKEN_BUDGET = 60_000
#: The fraction of windows in which a span is hidden, if the network reconstructs.
_MASKED_WINDOW_FRACTION = 0.25
_DROPOUT_OFFSET_COUNT = 2**16

#: Wraps the range of training steps, for example in a progress bar.
ProgressTracker = Callable[[range], Iterable[int]]


def _get_one_cycle_factor(progress: float) -> float:
    """Return the learning rate at `progress` (0 to 1) as a fraction of its peak."""
    if progress < 0.15:
        return 0.04 + 0.96 * progress / 0.15
    return 0.5 + 0.5 * math.cos(math.pi * (progress - 0.15) / 0.85)


class NetworkTrainer:
    """Trains and evaluates weights of one architecture."""

    def __init__(
        self, architecture: Architecture, config: Config, rng: np.random.Generator
    ) -> None:
        self._architecture, self._config, self._rng = architecture, config, rng
        self._cost = NETWORKS[architecture.kind].estimate_cost(architecture)
        #: The work so far, which decides whether training is compiled.
        self.trained_tokens = 0
        signature = ProgramSignature(
            architecture=architecture,
            task="learn",
            batch_size=self._cost.training_batch_size,
            loss=config.learning.loss,
        )
        self.runner = ProgramRunner(signature, config.model)

    def _sample_dropout_masks(self) -> Tensor:
        """Return the dropout masks of one run. Each step reads them from a random offset."""
        _, example_buffer, *_ = self.runner.program.make_example_inputs()
        samples = self._rng.random(len(example_buffer) + _DROPOUT_OFFSET_COUNT, np.float32)
        is_kept = samples >= self._architecture.dropout
        return torch.from_numpy(is_kept.view(np.uint8)).to(self.runner.device)

    def train_from_scratch(
        self, split: TrainValidationSplit, track_progress: ProgressTracker = iter
    ) -> tuple[Float32Array, float]:
        """Return weights trained from a seeded initialisation, and their validation loss."""
        steps = plan_scratch_steps(self._cost, len(split.origin_pools[0]))
        weights = flatten_weights(build_network(self._architecture, self._config.seed)).numpy()
        return self.train_weights(weights, split, steps, SCRATCH_LEARNING_RATE, track_progress)

    def fine_tune(
        self, weights: Float32Array, split: TrainValidationSplit
    ) -> tuple[Float32Array, float]:
        """Return a fine-tuned copy of `weights`, and its validation loss."""
        return self.train_weights(
            weights, split, plan_fine_tuning_steps(self._cost), FINE_TUNING_LEARNING_RATE
        )

    def train_weights(
        self,
        weights: Float32Array,
        split: TrainValidationSplit,
        planned_steps: float,
        learning_rate: float,
        track_progress: ProgressTracker = iter,
    ) -> tuple[Float32Array, float]:
        """Train for `planned_steps` times `learning.effort` steps.

        Return the checkpoint with the lowest validation loss, and that loss.
        """
        step_count = max(round(planned_steps * self._config.learning.effort), 2)
        self.trained_tokens += (
            step_count * self._cost.training_batch_size * self._cost.window_tokens
        )
        if self.trained_tokens >= _COMPILE_MIN_TOKENS:
            get_predictor(self._architecture, self._config.model).compile_network()
            self.runner.compile_program(wait=True)
        current = torch.tensor(weights, device=self.runner.device)
        count = self.runner.program.parameter_count
        parameters, statistics = current[:count], current[count:]
        optimiser = torch.optim.Adam([parameters], fused=True)
        checkpoints = {round(step_count * each) for each in (0.6, 0.8) if step_count > 300}
        best, mask_buffer = (weights, math.inf), self._sample_dropout_masks()
        for step in track_progress(range(1, step_count + 1)):
            offset = int(self._rng.integers(_DROPOUT_OFFSET_COUNT))
            masks = mask_buffer[offset : offset - _DROPOUT_OFFSET_COUNT]
            _, gradient, new_statistics = self.runner(current, masks, *self._sample_batch(split))
            # The second term makes the norm NaN if a statistic is not finite.
            norm = float(gradient.norm() + 0 * new_statistics.sum())
            if math.isfinite(norm):
                parameters.grad = gradient / max(norm, 1)
                rate_factor = _get_one_cycle_factor((step - 1) / step_count)
                optimiser.param_groups[0]["lr"] = learning_rate * rate_factor
                optimiser.step()
                statistics.copy_(new_statistics)
            if step in checkpoints or step == step_count:
                checkpoint = current.cpu().numpy().copy()
                loss = self.compute_validation_loss(checkpoint, split)
                best = (checkpoint, loss) if loss < best[1] else best
        return best

    def _sample_batch(self, split: TrainValidationSplit) -> TrainingBatch:
        architecture, batch_size = self._architecture, self._cost.training_batch_size
        context, horizon = architecture.context, architecture.horizon
        origins = split.sample_origins(batch_size, self._rng)
        windows = split.training_dataset.extract_windows(origins, context, horizon)
        scales = np.tile(split.scale, (batch_size, 1))
        values, observed = build_network_inputs(windows, scales, context + horizon)
        visible = observed[..., :context].copy()
        if NETWORKS[architecture.kind].reconstructs:
            span = max(context // 12, 1)
            for window in range(round(_MASKED_WINDOW_FRACTION * batch_size)):
                start = self._rng.integers(context - span)
                visible[
                    window, self._rng.random(architecture.channels) < 0.5, start : start + span
                ] = 0
        calendar = build_calendar_input(
            architecture, split.training_dataset.rows.time[origins], self._config
        )
        return TrainingBatch(*map(torch.from_numpy, (values, observed, visible, calendar)))

    def compute_validation_loss(self, weights: Float32Array, split: TrainValidationSplit) -> float:
        """Return the forecast loss, or infinity if weights are not finite or no target exists."""
        architecture, dataset, config = self._architecture, split.validation_dataset, self._config
        if not np.isfinite(weights).all():
            return math.inf
        max_count = max(_VALIDATION_TOKEN_BUDGET // self._cost.window_tokens, 32)
        origins = subsample_origins(split.validation_origins, max_count)
        windows = dataset.extract_windows(origins, architecture.context, architecture.horizon)
        inputs, targets = (
            np.ascontiguousarray(windows[..., : architecture.context]),
            windows[..., architecture.context :],
        )
        predictor = get_predictor(
            architecture, config.model, allow_compile=self.trained_tokens >= _COMPILE_MIN_TOKENS
        )
        predictor.compile_network(wait=True)
        forecast, _ = predictor.predict(weights, inputs, dataset.rows.time[origins], config)
        mask = (
            np.isfinite(targets)
            & np.isfinite(compute_window_scales(inputs, architecture))[..., None]
        )
        if not mask.any():
            return math.inf
        scaled = (np.where(mask, x / split.scale[:, None], 0) for x in (forecast, targets))
        loss = float(
            compute_forecast_loss(config.learning.loss, *map(torch.from_numpy, (*scaled, mask)))
        )
        return loss if math.isfinite(loss) else math.inf
