"""Layers for tensors shaped [..., feature, batch].

With the batch axis last, a CPU's vector lanes run across windows. That keeps them full at any
network width: CARD's heads are 8 wide, too narrow for matrix kernels.
"""

import torch
from einops import einsum
from torch import Tensor, nn

_MOMENTUM = 0.1
_EPSILON = 1e-5


class BatchLastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = einsum(x, self.weight, "... source batch, target source -> ... target batch")
        return y if self.bias is None else y + self.bias[:, None]


class BatchLastNorm(nn.Module):
    """Batch normalisation per feature, with statistics pooled over every other axis."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        if self.training:
            pooled_axes = [*range(x.ndim - 2), -1]
            mean = x.mean(pooled_axes)
            variance = (x - mean[:, None]).square().mean(pooled_axes)
            self.running_mean.lerp_(mean.detach(), _MOMENTUM)
            self.running_var.lerp_(variance.detach(), _MOMENTUM)
        scale = self.weight * torch.rsqrt(variance + _EPSILON)
        return x * scale[:, None] + (self.bias - mean * scale)[:, None]
