"""CARD on one core at the paper's ETT size, against the plain baseline.

python -m benchmarks.card_speed

sensorcast is timed as the engine calls it, with scaling and masking, and in training with window
extraction, dropout and the optimiser. Each baseline uses its best batch size. The measurements are
interleaved over several rounds and the best counts, since a shared host can slow a core briefly.
"""

import contextlib
import io
import time
from functools import cache, partial

import numpy as np
import torch

from stream.config import Config
from stream.learning.network_trainer import NetworkTrainer
from stream.learning.training_plan import SCRATCH_LEARNING_RATE, split_dataset
from stream.models.architecture import choose_architecture
from stream.models.compiler.functional import build_network, flatten_weights
from stream.models.dataset import Segment, WindowDataset
from stream.models.forecasters.card.network import Card
from stream.models.loss import compute_forecast_loss
from stream.models.predictor import get_predictor
from stream.process.thread_limits import limit_to_one_thread
from testkit.plain_card import PlainCard

CONFIG = Config.from_settings(
    {
        "step": "1h",
        "channels": list("abcdefg"),
        "forecast": {"horizon": 96},
        "model": {"device": "cpu", "pretrained": False},
    }
)
ARCHITECTURE = choose_architecture(CONFIG, "card", 8640)
ROUND_COUNT = 4


def measure_rate(call, item_count, seconds=0.4):
    """Return items per CPU second, as the best of three timed intervals."""
    call()
    rates = []
    for _ in range(3):
        calls, start_time = 0, time.process_time()
        while time.process_time() - start_time < seconds / 3:
            call()
            calls += 1
        rates.append(calls * item_count / (time.process_time() - start_time))
    return max(rates)


def make_candidate_batches(architecture):
    """Return a batch of windows for each batch size that a baseline may use."""
    counts = {max(batch * 7 // architecture.channels, 1) for batch in (8, 16, 32, 64, 128)}
    return [
        torch.randn(count, architecture.channels, architecture.context) for count in sorted(counts)
    ]


def measure_plain_rate(architecture):
    """Return windows per second of the plain network's forward pass."""
    network = PlainCard(architecture).eval()
    with torch.inference_mode():
        return max(
            measure_rate(partial(network, windows), len(windows))
            for windows in make_candidate_batches(architecture)
        )


@cache
def make_onnx_calls(architecture):
    import onnxruntime

    options, calls = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    for windows in make_candidate_batches(architecture)[:4]:
        with contextlib.redirect_stdout(io.StringIO()):
            exported = torch.onnx.export(
                PlainCard(architecture).eval(), (windows,), input_names=["x"]
            )
        session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
        calls[len(windows)] = partial(session.run, None, {"x": windows.numpy()})
    return calls


def measure_onnx_rate(architecture):
    return max(
        measure_rate(call, batch) for batch, call in make_onnx_calls(architecture).item_count()
    )


def measure_plain_training_rate(architecture):
    network = PlainCard(architecture)
    optimiser = torch.optim.Adam(network.parameters())

    def run_step(windows):
        optimiser.zero_grad()
        forecast = network(windows)
        compute_forecast_loss(
            "signal_decay", forecast, windows, torch.ones_like(windows)
        ).backward()
        optimiser.step()

    return max(
        measure_rate(partial(run_step, windows), len(windows), 1)
        for windows in make_candidate_batches(architecture)
    )


def measure_predictor_rate(architecture, *, compiled):
    predictor, weights = (
        get_predictor(architecture, CONFIG.model, allow_compile=compiled),
        flatten_weights(build_network(architecture)).numpy(),
    )
    predictor.compile_network(wait=True)
    windows = torch.randn(256, architecture.channels, architecture.context).numpy()
    return measure_rate(
        partial(predictor.predict, weights, windows, np.zeros(256, int), CONFIG), 256, 1.5
    )


def make_training_call(architecture, config, step_count):
    """Return a function that trains for `step_count` steps."""
    row_count = 4000 + architecture.context
    values = np.random.default_rng(0).standard_normal((row_count, architecture.channels))
    dataset = WindowDataset.from_segments(
        [Segment(config.step_ms * np.arange(row_count), values)], config.step_ms
    )
    split = split_dataset(
        dataset, np.array([architecture.horizon + 32]), architecture, dataset.compute_scale()
    )
    trainer, weights = (
        NetworkTrainer(architecture, config, np.random.default_rng(0)),
        flatten_weights(build_network(architecture)).numpy(),
    )
    trainer.runner.compile_program(wait=True)
    return partial(trainer.train_weights, weights, split, step_count, SCRATCH_LEARNING_RATE)


def measure_trainer_rate(architecture, step_count=300):
    return measure_rate(
        make_training_call(architecture, CONFIG, step_count),
        step_count * Card.estimate_cost(architecture).training_batch_size,
    )


if __name__ == "__main__":
    limit_to_one_thread()
    subjects = (
        partial(measure_predictor_rate, compiled=True),
        partial(measure_predictor_rate, compiled=False),
        measure_trainer_rate,
    )
    baselines = measure_plain_rate, measure_onnx_rate, measure_plain_training_rate
    rounds = [
        [measure(ARCHITECTURE) for measure in (*subjects, *baselines)] for _ in range(ROUND_COUNT)
    ]
    compiled, eager, trained, plain, onnx, plain_training = np.max(rounds, axis=0)
    print(f"plain baseline: {plain:,.0f} windows a second, {plain_training:,.0f} in training")
    print(f"inference: {compiled / plain:.1f}x plain, {compiled / onnx:.1f}x plain in ONNX Runtime")
    print(f"inference with no compiler: {eager / plain:.1f}x plain")
    print(f"training: {trained / plain_training:.1f}x plain")
