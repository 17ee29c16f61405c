"""Inference with a trained network: windows with gaps in, forecasts in the same units out."""

from functools import lru_cache

import numpy as np
import torch

from stream.batches.base import Float32Array, IntArray
from stream.config import Config
from stream.config.model import ModelConfig
from stream.jit import kernel, summing_kernel
from stream.localtime import compute_calendar_features
from stream.models.base import CALENDAR_FEATURE_COUNT, Architecture
from stream.models.compiler.functional import ProgramSignature, get_calendar_offsets
from stream.models.compiler.runner import ProgramRunner, select_device
from stream.models.forecasters.networks import NETWORKS

#: Scaled inputs are clipped to this magnitude, which keeps a network's sums finite.
_MAX_SCALED_VALUE = 1e4
#: Compilation starts after this many tokens of eager inference: about one second.
_COMPILE_AFTER_TOKENS = 500_000
#: From this many expected tokens, waiting for the compiler is faster than starting eagerly.
_WAIT_FOR_COMPILER_MIN_TOKENS = 8_000_000
_GPU_BATCH_FACTOR = 16


@summing_kernel
def _compute_mean_magnitudes(
    windows: Float32Array, start: int, end: int, min_count: int, scales: Float32Array
) -> None:
    for window in range(len(windows)):
        max_count = 0
        for channel in range(windows.shape[1]):
            series = windows[window, channel, start:end]
            total, count = np.float32(0), 0
            for row in range(len(series)):
                is_observed = series[row] == series[row]
                magnitude = abs(series[row]) if is_observed else np.float32(0)
                total, count = total + magnitude, count + is_observed
            scales[window, channel] = total / count
            max_count = max(max_count, count)
        if max_count < min_count:
            scales[window] = np.nan


def compute_window_scales(
    windows: Float32Array, architecture: Architecture, end: int | None = None
) -> Float32Array:
    """Return each series' mean magnitude [window, channel], which makes inference scale-invariant.

    It is NaN where too few rows are observed, and 0 for a constant series, whose forecast is then
    exactly that constant. The context ends before row `end`, or else with the windows.
    """
    scales = np.empty(windows.shape[:2], np.float32)
    end = end or windows.shape[2]
    start = end - architecture.context
    _compute_mean_magnitudes(windows, start, end, architecture.min_observed_rows, scales)
    return scales


@kernel
def _mask_and_scale(
    windows: Float32Array, scales: Float32Array, values: Float32Array, mask: Float32Array
) -> None:
    length, limit = values.shape[2], np.float32(_MAX_SCALED_VALUE)
    for window in range(len(windows)):
        for channel in range(windows.shape[1]):
            series = windows[window, channel, windows.shape[2] - length :]
            series_values, series_mask = values[window, channel], mask[window, channel]
            scale = scales[window, channel]
            factor = np.float32(1) / scale if scale > 1e-30 else np.float32(0)
            for row in range(length):
                is_observed = series[row] == series[row]
                value = min(max(series[row] * factor, -limit), limit)
                series_values[row] = value if is_observed else np.float32(0)
                series_mask[row] = is_observed


def build_network_inputs(
    windows: Float32Array, scales: Float32Array, length: int, batch_size: int = 1
) -> list[Float32Array]:
    """Return the last `length` rows divided by `scales`, and their mask, padded to full batches."""
    count, channel_count = windows.shape[:2]
    shape = (2, -(-count // batch_size) * batch_size, channel_count, length)
    values, mask = np.empty(shape, np.float32)
    values[count:] = mask[count:] = 0
    _mask_and_scale(windows, scales, values, mask)
    return [values, mask]


def build_pretrained_inputs(
    windows: Float32Array, estimates: Float32Array | None, architecture: Architecture
) -> tuple[Float32Array, Float32Array]:
    """Return the rows that the pretrained CARD takes, with NaN in gaps, and their scales.

    A constant series has the scale NaN: it gives the network no unit in which to forecast.
    """
    context = architecture.context
    shape = (*windows.shape[:2], NETWORKS[architecture.kind].count_input_rows(architecture))
    rows = np.full(shape, np.nan, np.float32)
    rows[..., max(context - windows.shape[2], 0) : context] = windows[..., -context:]
    scales = compute_window_scales(rows, architecture, context)
    if estimates is not None:
        rows[..., context:] = estimates
    return rows, np.where(scales > 0, scales, np.float32(np.nan))


def build_calendar_input(
    architecture: Architecture, origin_times: IntArray, config: Config
) -> Float32Array:
    """Return the network's calendar features as [window, calendar offset, feature]."""
    offsets = np.array(get_calendar_offsets(architecture), np.int64)
    if not len(offsets):
        return np.empty((len(origin_times), 0, CALENDAR_FEATURE_COUNT), np.float32)
    return compute_calendar_features(
        origin_times[:, None] + offsets * config.step_ms, config.timezone
    )


class BatchPredictor:
    """Runs inference with any weights of one architecture.

    Every network call has the same shape, so a window's result does not depend on its batch.
    """

    def __init__(self, architecture: Architecture, model_config: ModelConfig) -> None:
        self._cost = NETWORKS[architecture.kind].estimate_cost(architecture)
        batch_factor = _GPU_BATCH_FACTOR if select_device(model_config).type == "cuda" else 1
        self.architecture, self._processed_tokens = architecture, 0
        self._batch_size = self._cost.serving_batch_size * batch_factor
        signature = ProgramSignature(
            architecture=architecture, task="predict", batch_size=self._batch_size
        )
        self._runner = ProgramRunner(signature, model_config)

    def compile_network(self, *, wait: bool = False) -> None:
        self._runner.compile_program(wait=wait)

    def prepare_for_windows(self, window_count: int) -> None:
        """Compile now if that is faster than predicting `window_count` windows eagerly."""
        if window_count * self._cost.window_tokens >= _WAIT_FOR_COMPILER_MIN_TOKENS:
            self.compile_network(wait=True)

    def predict(
        self, weights: Float32Array, windows: Float32Array, origin_times: IntArray, config: Config
    ) -> tuple[Float32Array, Float32Array]:
        """Return forecasts [window, channel, lead] and reconstructions of the hidden next row."""
        scales = compute_window_scales(windows, self.architecture)
        forecast, reconstruction = self._run_batches(weights, windows, scales, origin_times, config)
        forecast *= scales[..., None]
        return forecast, reconstruction * scales[..., None]

    def predict_quantiles(
        self,
        weights: Float32Array,
        windows: Float32Array,
        estimates: Float32Array | None,
        config: Config,
    ) -> Float32Array:
        """Return the pretrained CARD's outputs [window, channel, output, lead].

        The outputs are the median, the lower and upper width, and the gains. `estimates` come from
        `CovariateRegression`.
        """
        rows, scales = build_pretrained_inputs(windows, estimates, self.architecture)
        outputs, _ = self._run_batches(weights, rows, scales, np.zeros(len(rows), np.int64), config)
        outputs[:, :, :3] *= scales[..., None, None]
        return outputs

    def _run_batches(
        self,
        weights: Float32Array,
        windows: Float32Array,
        scales: Float32Array,
        origin_times: IntArray,
        config: Config,
    ) -> list[Float32Array]:
        architecture, batch_size, count = self.architecture, self._batch_size, len(windows)
        self._processed_tokens += (count + batch_size) * self._cost.window_tokens
        if self._processed_tokens >= _COMPILE_AFTER_TOKENS or self._runner.library_path.exists():
            self.compile_network()
        row_count = NETWORKS[architecture.kind].count_input_rows(architecture)
        inputs = build_network_inputs(windows, scales, row_count, batch_size)
        padded_times = np.resize(origin_times, len(inputs[0]))
        inputs.append(build_calendar_input(architecture, padded_times, config))
        device_weights = torch.from_numpy(weights).to(self._runner.device)
        batches = zip(*(torch.from_numpy(x).split(batch_size) for x in inputs), strict=True)
        outputs = zip(*(self._runner(device_weights, *batch) for batch in batches), strict=True)
        return [torch.cat(parts)[:count].cpu().numpy() for parts in outputs]


_get_cached_predictor = lru_cache(maxsize=512)(BatchPredictor)


def get_predictor(
    architecture: Architecture, model_config: ModelConfig, *, allow_compile: bool = True
) -> BatchPredictor:
    """Return the shared predictor of `architecture`, whose dropout rate is irrelevant here."""
    return _get_cached_predictor(
        architecture.model_copy(update={"dropout": 0.0}),
        model_config.model_copy(update={"compile": allow_compile and model_config.compile}),
    )
