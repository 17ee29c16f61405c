"""The networks on a GPU, compared with the compiled path on one core of the same machine.

python -m benchmarks.gpu

Times are wall-clock times from host arrays to host arrays, as the median of five runs.
"""

import sys
import timeit
from functools import partial

import numpy as np
import torch

from benchmarks.card_speed import make_training_call
from benchmarks.engine_speed import make_fleet_frame
from stream import api
from stream.config import Config
from stream.models.architecture import choose_architecture
from stream.models.compiler.functional import build_network, flatten_weights
from stream.models.predictor import get_predictor
from stream.process.thread_limits import limit_to_one_thread

MODES = {
    "CPU": {"device": "cpu"},
    "GPU": {"device": "cuda"},
    "GPU, eagerly": {"device": "cuda", "compile": False},
}
#: Network, channels, context, and the windows in a backlog.
CASES = [("card", 7, 96, 4096), ("card", 300, 96, 256), ("informer", 7, 8192, 256)]
STEP_COUNT = 50


def measure_milliseconds(call):
    call()
    return 1000 * np.median(timeit.repeat(call, number=1, repeat=5))


def make_config(mode, channels, context):
    return Config.from_settings(
        {
            "step": "1m",
            "channels": [f"column_{index}" for index in range(channels)],
            "model": MODES[mode] | {"context": context, "pretrained": False},
            "forecast": {"horizon": 96},
            "learning": {"enabled": False},
        }
    )


def print_network_times(mode, kind, channels, context, backlog):
    config = make_config(mode, channels, context)
    architecture = choose_architecture(config, kind, 8640)
    predictor, weights = (
        get_predictor(architecture, config.model),
        flatten_weights(build_network(architecture)).numpy(),
    )
    predictor.compile_network(wait=True)
    windows = torch.randn(backlog, channels, context).numpy()
    single_ms, backlog_ms = (
        measure_milliseconds(
            partial(predictor.predict, weights, windows[:count], np.zeros(count, int), config)
        )
        for count in (1, backlog)
    )
    step_ms = (
        measure_milliseconds(make_training_call(architecture, config, STEP_COUNT)) / STEP_COUNT
    )
    print(
        f"{kind}, {channels} channels, {mode}: one window {single_ms:.1f} ms, "
        f"a window of a backlog {backlog_ms / backlog:.3f} ms, a training step {step_ms:.1f} ms",
        flush=True,
    )


def print_end_to_end_times(mode):
    config, history, live = (
        make_config(mode, 7, 96),
        make_fleet_frame(1, 7, 8640),
        make_fleet_frame(1000, 7, 150_000),
    )
    model = api.fit(history, config)
    api.backtest(live, config, model, forecasts=False)
    fit, backtest = (
        timeit.timeit(call, number=1)
        for call in (
            partial(api.fit, history, config),
            partial(api.backtest, live, config, model, forecasts=False),
        )
    )
    print(
        f"{mode}: fit {fit:.1f} s, backtest {len(live) / backtest:,.0f} rows a second", flush=True
    )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    limit_to_one_thread()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for case in CASES:
        for name in MODES:
            print_network_times(name, *case)
    for name in ("CPU", "GPU"):
        print_end_to_end_times(name)
