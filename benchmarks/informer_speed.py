"""Time and memory per forecast against the context, on one core, at 7 channels and horizon 96.

python -m benchmarks.informer_speed [--compiled]

Times are CPU times, each at the better of two batch sizes. Memory is the peak of the tensors that
are alive during one forecast. Weights are untrained, which doesn't change the work.
"""

import argparse
import copy
import logging
import os
import warnings
from functools import partial
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.card_speed import measure_rate
from stream.config import Config
from stream.config.model import ModelConfig
from stream.models.architecture import choose_architecture
from stream.models.base import CALENDAR_FEATURE_COUNT, Architecture, Dropout
from stream.models.compiler.functional import ProgramSignature, build_network
from stream.models.compiler.runner import ProgramRunner
from stream.models.forecasters.informer.attention import ProbSparseAttention, compute_full_attention
from stream.models.forecasters.informer.network import Informer
from stream.models.forecasters.networks import NETWORKS

CHANNELS, HORIZON = 7, 96
CONTEXTS = (96, 192, 336, 512, 720, 1024, 2048, 4096, 8192, 16_384)
COMPARISON_CONTEXT = 8192


def make_paper_card_architecture(context):
    """Return the paper's architecture, with a token for every 8 rows."""
    return Architecture(channels=CHANNELS, context=context, horizon=HORIZON)


def make_served_card_architecture(context):
    """Return the paper's architecture as it is served, whose patches grow with the context."""
    model = {"kind": "card", "context": context, "pretrained": False}
    settings = {"model": model, "forecast": {"horizon": HORIZON}}
    return choose_architecture(
        Config.from_settings({"channels": list(range(CHANNELS)), **settings}), "card", row_count=0
    )


def make_informer_architecture(context, patch=None):
    architecture = Informer.choose_architecture(CHANNELS, context, HORIZON)
    return architecture.model_copy(update={"patch": patch or architecture.patch})


def attend_without_sampling(causal, q, k, v):
    mask = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).tril() if causal else None
    return compute_full_attention(q, k, v, mask)


def copy_with_full_attention(network):
    network = copy.deepcopy(network)
    for module in network.modules():
        if isinstance(module, ProbSparseAttention):
            module.attend_heads = partial(attend_without_sampling, module.causal)
    return network


def make_eager_factory(network):
    """Return a function from a batch size to a call that forecasts that many windows."""

    def make_call(batch_size):
        values = torch.randn(batch_size, CHANNELS, network.architecture.context)
        calendar = torch.zeros(batch_size, len(network.calendar_offsets), CALENDAR_FEATURE_COUNT)
        return partial(network.eval(), values, torch.ones_like(values), calendar, Dropout())

    return make_call


def measure_compiled_milliseconds(architecture):
    def make_call(batch_size):
        runner = ProgramRunner(
            ProgramSignature(architecture=architecture, task="predict", batch_size=batch_size),
            ModelConfig(),
        )
        runner.compile_program(wait=True)
        weights, values, *rest = runner.program.make_example_inputs()
        return partial(runner, weights, torch.randn_like(values), *rest)

    return measure_milliseconds(
        make_call, [NETWORKS[architecture.kind].estimate_cost(architecture).serving_batch_size]
    )


def make_neuralforecast_factory(architecture):
    """Like `make_eager_factory`, for NeuralForecast's Informer, with one series per channel."""
    from neuralforecast import models

    network = models.Informer(
        h=HORIZON,
        input_size=architecture.context,
        hidden_size=architecture.width,
        n_head=architecture.heads,
        conv_hidden_size=architecture.feed_forward,
        encoder_layers=architecture.layers,
        decoder_layers=1,
        factor=5,
        # Its default start token is half the context, which makes cross-attention quadratic.
        decoder_input_size_multiplier=512 / architecture.context,
    ).eval()
    # Its position table stops at 5,000 rows.
    table = network.enc_embedding.position_embedding
    network.enc_embedding.position_embedding = type(table)(
        architecture.width, max_len=architecture.context
    )

    def make_call(batch_size):
        windows = torch.randn(batch_size * CHANNELS, architecture.context, 1)
        return partial(network, {"insample_y": windows, "futr_exog": None})

    return make_call


def measure_milliseconds(make_call, batch_sizes):
    return 1000 / max(measure_rate(make_call(batch_size), batch_size) for batch_size in batch_sizes)


def measure_peak_megabytes(make_call):
    call = make_call(1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e6


def get_batch_sizes(context):
    return (1, 32 if context <= 1024 else 4 if context <= 4096 else 2)


def print_table_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_context_table():
    names = "CARD", "CARD, long patches", "Informer", "Informer, full attention"
    print_table_row("context, eager", *(f"{name}, ms / MB" for name in names))
    print_table_row(*["---"] * (1 + len(names)))
    times = {}
    for context in CONTEXTS:
        informer, cells = build_network(make_informer_architecture(context)), []
        cards = (
            build_network(make_paper_card_architecture(context)),
            build_network(make_served_card_architecture(context)),
        )
        networks = *cards, informer, copy_with_full_attention(informer)
        for name, make_call in zip(names, map(make_eager_factory, networks), strict=True):
            times[name, context] = measure_milliseconds(make_call, get_batch_sizes(context))
            cells.append(f"{times[name, context]:.2f} / {measure_peak_megabytes(make_call):.1f}")
        print_table_row(f"{context:,}", *cells)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compiled", action="store_true", help="also compile; takes minutes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Otherwise the profiler logs every start and stop

    times = print_context_table()
    informer_ms = times["Informer", COMPARISON_CONTEXT]
    crossover = max((n for n in CONTEXTS if times["CARD", n] <= times["Informer", n]), default=0)
    print(f"\nThe longest context at which CARD is the faster, eagerly: {crossover or 'none'}")
    for short in (512, 1024):
        growth = times["Informer", 16 * short] / times["Informer", short]
        print(f"Informer at {16 * short:,} against {short:,}: {growth:.1f}x the time")
    for name in ("CARD", "CARD, long patches"):
        print(
            f"At {COMPARISON_CONTEXT:,}, Informer is "
            f"{times[name, COMPARISON_CONTEXT] / informer_ms:.1f}x as fast as {name}"
        )

    fine = build_network(make_informer_architecture(COMPARISON_CONTEXT, patch=4))
    sparse, full = (
        measure_milliseconds(make_eager_factory(n), [1])
        for n in (fine, copy_with_full_attention(fine))
    )
    print(f"With patches of 4 rows, ProbSparse is {full / sparse:.1f}x as fast as full attention")
    try:
        neuralforecast_ms = measure_milliseconds(
            make_neuralforecast_factory(make_informer_architecture(COMPARISON_CONTEXT)),
            get_batch_sizes(COMPARISON_CONTEXT),
        )
        print(
            f"Informer is {neuralforecast_ms / informer_ms:.1f}x as fast as NeuralForecast's "
            f"({neuralforecast_ms:.0f} ms)"
        )
    except ModuleNotFoundError:
        print("NeuralForecast was not measured: install the `bench` extra")

    for context in (336, 720, COMPARISON_CONTEXT) if arguments.compiled else ():
        card, informer = (
            measure_compiled_milliseconds(make_paper_card_architecture(context)),
            measure_compiled_milliseconds(make_informer_architecture(context)),
        )
        print(f"Compiled, at {context:,}: CARD {card:.2f} ms, Informer {informer:.2f} ms")


if __name__ == "__main__":
    main()
