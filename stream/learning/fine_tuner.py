"""Fine-tunes the pretrained CARD. It takes so few steps that they always run eagerly."""

import math

import numpy as np
import torch
from torch import Tensor

from stream.batches.base import Float32Array, IntArray
from stream.batches.channel_schema import ChannelSchema
from stream.config import Config
from stream.learning.network_trainer import ProgressTracker
from stream.learning.training_plan import MAX_PROMOTION_LOSS_RATIO, TrainValidationSplit
from stream.models.architecture import get_max_lookback
from stream.models.base import Architecture
from stream.models.compiler.functional import flatten_weights, unflatten_weights
from stream.models.compiler.runner import select_device
from stream.models.covariate_regression import CovariateRegression
from stream.models.dataset import WindowDataset, subsample_origins
from stream.models.forecasters.card.network import Card
from stream.models.forecasters.card.pretrained import load_pretrained_weights
from stream.models.forecasters.card.quantile_head import QuantileForecast, count_leads
from stream.models.forecasters.card.quantile_loss import compute_quantile_loss
from stream.models.imputation import mask_spikes
from stream.models.loss import compute_forecast_loss
from stream.models.muon import Muon
from stream.models.predictor import build_network_inputs, build_pretrained_inputs

_LEARNING_RATE = 5e-4
#: From the packaged weights there is one step for this many training windows, within bounds.
_WINDOWS_PER_STEP, _MIN_STEPS, _MAX_STEPS = 64, 12, 64
#: The steps of a run that continues from the serving weights.
_CONTINUATION_STEPS = 12
#: The network takes channels in any number, so wider devices are trained on random subsets.
_MAX_TRAINED_CHANNELS = 48
#: The most series that are validated, in all and in one call.
_MAX_VALIDATED_SERIES, _VALIDATION_BATCH_SERIES = 768, 256


class FineTuner:
    """Trains and evaluates weights of the pretrained architecture, as `NetworkTrainer` does."""

    def __init__(
        self, architecture: Architecture, config: Config, rng: np.random.Generator
    ) -> None:
        self._architecture, self._config, self._rng = architecture, config, rng
        self._device, self._cost = select_device(config.model), Card.estimate_cost(architecture)
        # Evaluation mode keeps the normalisation statistics of pretraining.
        with torch.random.fork_rng(devices=[]):
            self._network = Card(architecture).to(self._device).eval()
        self._regression = CovariateRegression(config)
        self._known_channels = ChannelSchema.from_config(config).known_future

    def train_from_scratch(
        self, split: TrainValidationSplit, track_progress: ProgressTracker = iter
    ) -> tuple[Float32Array, float]:
        """Return the packaged weights, fine-tuned if that passes the gate, and their loss."""
        pretrained = load_pretrained_weights()
        steps = min(max(len(split.origin_pools[0]) / _WINDOWS_PER_STEP, _MIN_STEPS), _MAX_STEPS)
        weights, loss = self._train_weights(pretrained, split, steps, track_progress)
        pretrained_loss = self.compute_validation_loss(pretrained, split)
        is_better = loss < MAX_PROMOTION_LOSS_RATIO * pretrained_loss
        return (weights, loss) if is_better else (pretrained, pretrained_loss)

    def fine_tune(
        self, weights: Float32Array, split: TrainValidationSplit
    ) -> tuple[Float32Array, float]:
        """Return a fine-tuned copy of `weights`, and its validation loss."""
        return self._train_weights(weights, split, _CONTINUATION_STEPS, iter)

    @torch.no_grad()
    def compute_validation_loss(self, weights: Float32Array, split: TrainValidationSplit) -> float:
        """Return the median's loss, or infinity if it is not finite or no target exists."""
        self._load_weights(weights)
        channel_count, horizon = self._architecture.channels, self._architecture.horizon
        series_count = _MAX_VALIDATED_SERIES * min(self._config.learning.effort, 1)
        max_count = max(int(series_count) // channel_count, 16)
        origins = subsample_origins(split.validation_origins, max_count)
        batch_size = min(
            max(_VALIDATION_BATCH_SERIES // channel_count, 1), 8 * self._cost.serving_batch_size
        )
        parts = []
        for start in range(0, len(origins), batch_size):
            forecast, target, mask, unit = self._forecast_windows(
                split.validation_dataset, origins[start : start + batch_size], split.scale
            )
            parts.append(torch.stack([forecast.median / unit, target / unit, mask])[:, :, :horizon])
        median, target, mask = torch.cat(parts, -1).transpose(2, 3)
        loss = float(compute_forecast_loss(self._config.learning.loss, median, target, mask))
        return loss if math.isfinite(loss) and mask.any() else math.inf

    def _load_weights(self, weights: Float32Array) -> None:
        self._network.load_state_dict(unflatten_weights(self._architecture, torch.tensor(weights)))

    @torch.enable_grad()
    def _train_weights(
        self,
        weights: Float32Array,
        split: TrainValidationSplit,
        planned_steps: float,
        track_progress: ProgressTracker,
    ) -> tuple[Float32Array, float]:
        self._load_weights(weights)
        optimiser = Muon(dict(self._network.named_parameters()))
        step_count = max(round(planned_steps * self._config.learning.effort), 2)
        for step in track_progress(range(step_count)):
            origins = split.sample_origins(self._cost.training_batch_size, self._rng)
            channels = self._rng.permutation(self._architecture.channels)[:_MAX_TRAINED_CHANNELS]
            batch = self._forecast_windows(split.training_dataset, origins, split.scale, channels)
            loss = compute_quantile_loss(self._config.learning.loss, *batch)
            optimiser.minimise_loss(loss, _LEARNING_RATE * min(2 * (1 - step / step_count), 1))
        trained = flatten_weights(self._network).cpu().numpy()
        return trained, self.compute_validation_loss(trained, split)

    def _forecast_windows(
        self,
        dataset: WindowDataset,
        origins: IntArray,
        channel_scale: Float32Array,
        channels: IntArray | slice = slice(None),
    ) -> tuple[QuantileForecast, Tensor, Tensor, Tensor]:
        """Return the forecast, the targets, their mask and the loss's unit, in window scales."""
        architecture = self._architecture
        # Workers keep no more rows than this, so training must not see more either.
        context = min(architecture.context, get_max_lookback(self._config))
        windows = dataset.extract_windows(origins, context, count_leads(architecture.horizon))
        past, future = np.ascontiguousarray(windows[..., :context]), windows[..., context:].copy()
        mask_spikes(past)
        known = future[:, self._known_channels, : architecture.horizon]
        estimates = self._regression.estimate_channels(past, known)
        future[:, self._known_channels] = np.nan
        rows, scales = build_pretrained_inputs(past, estimates, architecture)
        future[np.isnan(scales)] = np.nan
        inputs = build_network_inputs(rows, scales, rows.shape[2])
        targets = build_network_inputs(future, scales, future.shape[2])
        # A series far wider than its channel usually is would dominate the batch.
        unit = np.nan_to_num(np.clip(channel_scale / scales, 0.1, 1e4), nan=1)[..., None]
        values, mask, target, target_mask, unit_tensor = (
            torch.from_numpy(x[:, channels]).to(self._device) for x in (*inputs, *targets, unit)
        )
        forecast = self._network.predict_quantiles(self._network.build_features(values, mask))
        return (
            forecast,
            target.movedim(0, -1),
            target_mask.movedim(0, -1),
            unit_tensor.movedim(0, -1),
        )
