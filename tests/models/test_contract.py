"""The contract of every registered network, tested through the programs that train and serve it."""

from typing import get_args

import pytest
import torch

from stream.config.model import ModelConfig
from stream.models.base import Architecture
from stream.models.compiler.functional import (
    NetworkProgram,
    ProgramSignature,
    build_network,
    flatten_weights,
)
from stream.models.forecasters.networks import DEFAULT_NETWORK, NETWORKS


def make_card_architecture(channels, context, horizon):
    patch = min(16, context // 2)
    return Architecture(
        channels=channels, context=context, horizon=horizon, patch=patch, stride=max(1, patch // 2)
    )


@pytest.fixture(params=NETWORKS)
def make_architecture(request):
    torch.manual_seed(0)
    return (
        make_card_architecture
        if request.param == "card"
        else NETWORKS[request.param].choose_architecture
    )


def make_perturbed_weights(architecture):
    """Return weights with added noise, so that no path through the network has weight zero."""
    network = build_network(architecture)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return flatten_weights(network)


def make_windows(architecture, batch_size, row_count):
    phase = 6 * torch.rand(batch_size, architecture.channels, 1)
    return torch.sin(torch.arange(row_count) / 4 + phase) + 0.1 * torch.randn(
        batch_size, architecture.channels, row_count
    )


class InferenceHarness:
    def __init__(self, architecture, batch_size=3):
        self.program = NetworkProgram(
            ProgramSignature(architecture=architecture, task="predict", batch_size=batch_size)
        )
        _, _, self.mask, calendar = self.program.make_example_inputs()
        self.weights, self.values = (
            make_perturbed_weights(architecture),
            make_windows(architecture, batch_size, architecture.context),
        )
        self.calendar = torch.rand_like(calendar) - 0.5

    def __call__(self, values=None, mask=None, selection=slice(None)):
        """Return the forecast and the reconstruction, concatenated."""
        values, mask = (
            self.values if values is None else values,
            self.mask if mask is None else mask,
        )
        return torch.cat(
            self.program(
                self.weights, values[selection], mask[selection], self.calendar[selection]
            ),
            -1,
        )


def make_training_call(architecture, batch_size=4):
    program = NetworkProgram(
        ProgramSignature(architecture=architecture, task="learn", batch_size=batch_size)
    )
    weights, dropout_mask_buffer, _, observed, visible, calendar = program.make_example_inputs()
    values = make_windows(architecture, batch_size, architecture.context + architecture.horizon)
    visible = (torch.rand_like(visible) > 0.1).float()
    return (
        program,
        weights,
        [dropout_mask_buffer, values, observed, visible, torch.rand_like(calendar) - 0.5],
    )


def test_registry_matches_model_kind_setting():
    assert set(get_args(ModelConfig.model_fields["kind"].annotation)) == {"auto", *NETWORKS}
    assert NETWORKS[DEFAULT_NETWORK].reconstructs


@pytest.mark.parametrize(
    ("channels", "context", "horizon"),
    [(1, 4, 1), (1, 5, 300), (2, 97, 7), (13, 31, 50), (1000, 16, 2), (1, 1001, 1), (1, 8, 10_080)],
)
def test_unusual_shapes_give_finite_outputs(make_architecture, channels, context, horizon):
    architecture = make_architecture(channels, context, horizon)
    harness = InferenceHarness(architecture, batch_size=1)
    forecast, reconstruction = harness.program(
        harness.weights, harness.values, harness.mask, harness.calendar
    )
    assert forecast.shape == (1, channels, horizon)
    assert reconstruction.shape == (1, channels, int(NETWORKS[architecture.kind].reconstructs))
    program, weights, inputs = make_training_call(architecture, batch_size=2)
    loss, gradient, statistics = program(weights, *inputs)
    assert len(gradient) + len(statistics) == len(weights)
    assert all(x.isfinite().all() for x in (forecast, reconstruction, loss, gradient, statistics))


def test_output_is_independent_of_batch(make_architecture):
    harness = InferenceHarness(make_architecture(3, 1500, 24), batch_size=4)
    batched = harness()
    assert torch.equal(harness(), batched)
    individual = torch.cat([harness(selection=[index]) for index in range(4)])
    torch.testing.assert_close(individual, batched, rtol=0, atol=1e-4)


def test_output_is_independent_of_initialisation_seed(make_architecture):
    harness = InferenceHarness(make_architecture(2, 1500, 8))
    before = harness()
    harness.program.network = build_network(harness.program.architecture, seed=1).eval()
    assert torch.equal(harness(), before)


def test_only_observed_values_affect_output(make_architecture):
    harness = InferenceHarness(make_architecture(3, 100, 12))
    mask = (torch.rand_like(harness.mask) > 0.3).float()
    assert torch.equal(harness(harness.values + 1e6 * (1 - mask), mask), harness(mask=mask))
    newest = harness.values.clone()
    newest[..., -1] += 1
    assert (harness(newest) - harness()).abs().amax(-1).min() > 1e-3


@pytest.mark.parametrize("observed", [0, 1, 100])
def test_empty_and_constant_windows_predict_their_mean(make_architecture, observed):
    harness = InferenceHarness(make_architecture(2, 100, 12))
    mask = torch.zeros_like(harness.mask)
    mask[..., :observed] = 1
    output = harness(torch.full_like(harness.values, 5), mask)
    torch.testing.assert_close(
        output, torch.full_like(output, 5 * bool(observed)), rtol=0, atol=0.01
    )


def test_output_is_equivariant_to_channel_scale_and_shift(make_architecture):
    harness = InferenceHarness(make_architecture(3, 100, 12))
    scale, shift = torch.tensor([[0.5], [30.0], [1e4]]), torch.tensor([[-7.0], [100.0], [0.0]])
    rescaled = (harness(harness.values * scale + shift) - shift) / scale
    torch.testing.assert_close(rescaled, harness(), rtol=0, atol=0.01)


def test_output_depends_on_other_channels(make_architecture):
    harness = InferenceHarness(make_architecture(2, 100, 12))
    other = harness.values.clone()
    other[:, 1] = torch.randn_like(other[:, 1])
    assert not torch.equal(harness(other)[:, 0], harness()[:, 0])


def test_every_parameter_has_nonzero_gradient(make_architecture):
    architecture = make_architecture(3, 100, 12)
    program, _, inputs = make_training_call(architecture)
    _, gradient, _ = program(make_perturbed_weights(architecture), *inputs)
    parameters = dict(program.network.named_parameters())
    parts = gradient.split([parameter.numel() for parameter in parameters.values()])
    assert [name for name, part in zip(parameters, parts, strict=True) if not part.any()] == []


def test_unobserved_targets_do_not_affect_gradient(make_architecture):
    architecture = make_architecture(2, 48, 12)
    program, weights, (dropout_mask_buffer, values, observed, *rest) = make_training_call(
        architecture
    )
    observed[..., -5:] = 0
    _, gradient, _ = program(weights, dropout_mask_buffer, values, observed, *rest)
    _, other, _ = program(
        weights, dropout_mask_buffer, values + 99 * (1 - observed), observed, *rest
    )
    assert torch.equal(gradient, other)


def test_dropout_depends_only_on_mask_buffer(make_architecture):
    architecture = make_architecture(2, 48, 12)
    program, _, (dropout_mask_buffer, *inputs) = make_training_call(architecture)
    weights, other = (
        make_perturbed_weights(architecture),
        (torch.rand(len(dropout_mask_buffer)) > 0.3).to(dropout_mask_buffer.dtype),
    )
    first, repeated, dropped = (
        program(weights, masks, *inputs)[0]
        for masks in (dropout_mask_buffer, dropout_mask_buffer, other)
    )
    assert first == repeated != dropped


def test_gradient_descent_halves_loss(make_architecture):
    program, weights, inputs = make_training_call(make_architecture(2, 48, 12))
    parameters = weights[: sum(parameter.numel() for parameter in program.network.parameters())]
    optimiser, losses = torch.optim.Adam([parameters], 3e-3), []
    for _ in range(30):
        loss, parameters.grad, _ = program(weights, *inputs)
        optimiser.step()
        losses.append(loss)
    assert losses[-1] < losses[0] / 2
