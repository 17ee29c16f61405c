"""A network as two pure functions of a flat weight vector: inference and gradient.

Weights are inputs, so a compiled program serves every version of a network, and an optimiser
updates a single tensor.
"""

from functools import cache
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from stream.models.base import CALENDAR_FEATURE_COUNT, Architecture, Dropout, Network, Prediction
from stream.models.forecasters.networks import NETWORKS
from stream.models.loss import LossKind, compute_forecast_loss, compute_reconstruction_loss

_RECONSTRUCTION_LOSS_WEIGHT = 0.05


class TrainingBatch(NamedTuple):
    """Training windows [batch, channel, context + horizon]."""

    values: Tensor
    #: 1 where a value was observed.
    observed: Tensor
    #: [batch, channel, context]: 1 where the value is an input of the network.
    visible: Tensor
    calendar: Tensor


class ProgramSignature(BaseModel):
    """Everything that a compiled program is specialised to."""

    model_config = ConfigDict(frozen=True)

    architecture: Architecture
    task: Literal["predict", "learn"]
    batch_size: int
    loss: LossKind = "signal_decay"


def _get_named_weights(network: Network) -> dict[str, Tensor]:
    """Return the parameters, then the running statistics: the order of the flat vector."""
    return dict(network.named_parameters()) | network.state_dict(keep_vars=True)


def flatten_weights(network: Network) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in _get_named_weights(network).values()])


def build_network(architecture: Architecture, seed: int = 0) -> Network:
    """Return a network initialised from `seed`, leaving torch's global generators unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[architecture.kind](architecture)


@cache
def get_weight_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return {
        name: tensor.shape
        for name, tensor in _get_named_weights(build_network(architecture)).items()
    }


@cache
def get_calendar_offsets(architecture: Architecture) -> tuple[int, ...]:
    return build_network(architecture).calendar_offsets


def unflatten_weights(architecture: Architecture, weights: Tensor) -> dict[str, Tensor]:
    shapes = get_weight_shapes(architecture)
    parts = weights.split([shape.numel() for shape in shapes.values()])
    return {
        name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


class NetworkProgram:
    """The eager implementation of a signature, which is also what the compiler traces."""

    def __init__(self, signature: ProgramSignature, device: torch.device | str = "cpu") -> None:
        self.signature, self.architecture = signature, signature.architecture
        self.network = build_network(self.architecture).to(device).train(signature.task == "learn")
        self._parameter_names = [name for name, _ in self.network.named_parameters()]
        #: The length of the trainable prefix of the flat weight vector.
        self.parameter_count = sum(parameter.numel() for parameter in self.network.parameters())

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        task = self._run_inference if self.signature.task == "predict" else self._compute_gradient
        return tuple(task(*inputs))

    def _run_inference(
        self, weights: Tensor, values: Tensor, mask: Tensor, calendar: Tensor
    ) -> Prediction:
        arguments = (values, mask, calendar, Dropout())
        return torch.func.functional_call(
            self.network, unflatten_weights(self.architecture, weights), arguments
        )

    def _compute_gradient(
        self, weights: Tensor, dropout_mask_buffer: Tensor, *windows: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the forecast loss, the total loss's gradient and the new running statistics."""
        batch, context = TrainingBatch(*windows), self.architecture.context
        named_weights = unflatten_weights(self.architecture, weights)
        parameters = {
            name: named_weights.pop(name).detach().requires_grad_()
            for name in self._parameter_names
        }
        statistics = {name: tensor.clone() for name, tensor in named_weights.items()}
        dropout = Dropout(self.architecture.dropout, dropout_mask_buffer)
        arguments = (batch.values[..., :context], batch.visible, batch.calendar, dropout)
        forecast, reconstruction = torch.func.functional_call(
            self.network, parameters | statistics, arguments
        )
        targets = batch.values[..., context:], batch.observed[..., context:]
        total_loss = loss = compute_forecast_loss(self.signature.loss, forecast, *targets)
        if self.network.reconstructs:
            reconstructed_rows = slice(context + 1)
            hidden = batch.observed[..., reconstructed_rows] - torch.nn.functional.pad(
                batch.visible, (0, 1)
            )
            error = compute_reconstruction_loss(
                reconstruction, batch.values[..., reconstructed_rows], hidden
            )
            total_loss = loss + _RECONSTRUCTION_LOSS_WEIGHT * error
        gradients = torch.autograd.grad(total_loss, list(parameters.values()))
        return (
            loss.detach(),
            torch.cat([gradient.flatten() for gradient in gradients]),
            torch.cat([tensor.flatten() for tensor in statistics.values()]),
        )

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        """Return arguments with the shapes and types that a call requires."""
        architecture, batch_size = self.architecture, self.signature.batch_size
        weights = flatten_weights(self.network)
        row_count = self.network.count_input_rows(architecture)
        values, mask = (
            weights.new_ones(batch_size, architecture.channels, row_count) for _ in range(2)
        )
        calendar = weights.new_zeros(
            batch_size, len(self.network.calendar_offsets), CALENDAR_FEATURE_COUNT
        )
        if self.signature.task == "predict":
            return weights, values, mask, calendar
        dropout = Dropout()
        with torch.no_grad():
            self.network(values[:2], mask[:2], calendar[:2], dropout)
        dropout_mask_buffer = weights.new_ones(
            dropout.offset * batch_size // min(batch_size, 2), dtype=torch.uint8
        )
        full_windows = (
            weights.new_ones(
                batch_size, architecture.channels, architecture.context + architecture.horizon
            )
            for _ in range(2)
        )
        return weights, dropout_mask_buffer, *full_windows, mask, calendar
