import os

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stream.config.model import ModelConfig
from stream.models.base import CALENDAR_FEATURE_COUNT, Dropout, standardise_windows
from stream.models.compiler.functional import ProgramSignature
from stream.models.compiler.runner import ProgramRunner
from stream.models.forecasters.informer.attention import (
    compute_prob_sparse_attention,
    compute_sampled_scores,
    get_sample_size,
)
from stream.models.forecasters.informer.autocorrelation import (
    AutocorrelationAttention,
    RealFft,
    compute_spectrum,
    invert_spectrum,
)
from stream.models.forecasters.informer.network import Informer, get_neighbours
from tests.models.program_inputs import make_random_inputs


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class TensorSizeRecorder(TorchDispatchMode):
    """Records the largest element count of any tensor that an operation returns."""

    max_element_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.max_element_count = max([self.max_element_count, *sizes])
        return result


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 37])
def test_prob_sparse_equals_full_attention_when_all_queries_are_selected(tokens, causal):
    q, k, v = torch.randn(3, 2, 3, tokens, 8)
    torch.testing.assert_close(
        compute_prob_sparse_attention(q, k, v, torch.randperm(tokens), tokens, causal=causal),
        functional.scaled_dot_product_attention(q, k, v, is_causal=causal),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_selected_queries_attend_and_others_get_mean(causal):
    q, k, v = torch.randn(3, 1, 1, 200, 8)
    is_selective = torch.zeros(200, dtype=torch.bool)
    is_selective[torch.randperm(200)[: get_sample_size(200)]] = True
    q = 3 * q * is_selective[:, None]
    attended = compute_prob_sparse_attention(
        q, k, v, torch.randperm(200), get_sample_size(200), causal=causal
    )
    # A query of zeros attends uniformly, so full attention gives it the (running) mean as well.
    expected = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    torch.testing.assert_close(attended, expected)
    fewer = compute_prob_sparse_attention(q, k, v, torch.randperm(200), 10, causal=causal)
    assert ((fewer - expected).abs().amax(-1) > 1e-4).sum() >= get_sample_size(200) - 11


def test_each_query_is_scored_on_its_own_sample():
    q, k, permutation = torch.randn(23, 4), torch.randn(23, 4), torch.randperm(23)
    samples = permutation[(torch.arange(23)[:, None] + torch.arange(5)) % 23]
    torch.testing.assert_close(
        compute_sampled_scores(q, k, permutation, 5), (q @ k.T).gather(1, samples)
    )


def test_output_is_continuous_at_top_k_ties():
    q, k, v = torch.randn(1, 1, 1, 4).expand(1, 1, 50, 4), *torch.randn(2, 1, 1, 50, 4)
    outputs = [
        compute_prob_sparse_attention(
            q + 1e-7 * torch.randn(50, 4), k, v, torch.arange(50), 20, causal=False
        )
        for _ in range(2)
    ]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-4)


def test_neighbours_do_not_wrap_around():
    before, _, after = get_neighbours(torch.arange(4)[None])
    assert (before.tolist(), after.tolist()) == ([[0, 0, 1, 2]], [[1, 2, 3, 3]])


@pytest.mark.parametrize(("context", "patch"), [(4096, 1), (65_536, 8), (65_536, None)])
def test_no_tensor_is_quadratic_in_rows_or_tokens(context, patch):
    architecture = Informer.choose_architecture(1, context, 96)
    network = Informer(architecture.model_copy(update={"patch": patch or architecture.patch}))
    values = torch.randn(1, 1, context)
    calendar = torch.zeros(1, len(network.calendar_offsets), CALENDAR_FEATURE_COUNT)
    with TensorSizeRecorder() as recorder:
        network(values, torch.ones_like(values), calendar, Dropout()).forecast.sum().backward()
    tokens = network.past_patch_count
    assert (
        context
        <= recorder.max_element_count
        <= max(20 * context, 3 * tokens * get_sample_size(tokens))
    )


def test_spectrum_round_trip_and_gradient():
    x = torch.randn(2, 12, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(invert_spectrum(*compute_spectrum(x, 12)), x)
    assert torch.autograd.gradcheck(RealFft.apply, x)


@pytest.mark.parametrize("period", [24, 2311, 6000])
def test_untrained_autocorrelation_finds_period_despite_gaps(period):
    series = torch.randn(period).repeat(9000 // period + 1)[None, : 8192 + 96]
    mask = (torch.rand(1, 8192) > 0.2).float()
    mask[:, 3000:4000] = 0
    mask[:, 8192 - period : 8192 - period + 96] = 1
    z, mean, deviation = standardise_windows(series[:, :8192], mask, axis=-1)
    forecast = AutocorrelationAttention(8192, 96)(z, mask)[0][:, 8192:] * deviation + mean
    assert (forecast - series[:, 8192:]).square().mean() < 0.01


def test_autocorrelation_keeps_cycle_amplitude_and_suppresses_noise():
    series = torch.stack([torch.randn(1000).repeat(4), torch.randn(4000)])
    lagged, fit_quality = AutocorrelationAttention(4000, 200)(series, torch.ones_like(series))
    cycle, noise = fit_quality * lagged[:, 4000:].std(-1)
    assert cycle > 0.9
    assert noise < 0.1


@pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="compiles for minutes: set SLOW_TESTS")
def test_compiled_training_equals_eager():
    signature = ProgramSignature(
        architecture=Informer.choose_architecture(2, 1500, 24), task="learn", batch_size=2
    )
    runner = ProgramRunner(signature, ModelConfig(device="cpu"))
    if not runner.is_compilable:
        pytest.skip("there is no C++ compiler")
    runner.compile_program(wait=True)
    assert runner.library
    weights, *rest = make_random_inputs(runner)
    inputs = weights + 0.02 * torch.rand_like(weights), *rest
    torch.testing.assert_close(
        tuple(runner(*inputs)), runner.program(*inputs), atol=1e-4, rtol=1e-4
    )
