"""The signal-decay loss of the CARD paper, and the reconstruction loss."""

from typing import Literal

import torch
from torch import Tensor

LossKind = Literal["signal_decay", "mse"]


def _compute_masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum() / mask.sum().clamp(min=1)


def compute_forecast_loss(kind: LossKind, forecast: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return the mean loss over the targets where `mask` is 1. All tensors are [..., lead].

    Signal decay weights the absolute error at lead l by l^(-1/2): the irreducible variance grows
    with the lead, so errors at short leads are more informative.
    """
    error = forecast - target
    if kind == "mse":
        return _compute_masked_mean(error.square(), mask)
    leads = torch.arange(1, error.shape[-1] + 1, dtype=error.dtype, device=error.device)
    return _compute_masked_mean(error.abs() * leads.rsqrt(), mask)


def compute_reconstruction_loss(
    reconstruction: Tensor, target: Tensor, hidden_mask: Tensor
) -> Tensor:
    """Return the mean absolute error on observed values that were hidden from the network.

    Visible values are excluded, or the network would learn the identity. The newest row, which
    is the one that is scored, has the same weight as all other rows together.
    """
    error = (reconstruction - target).abs()
    older, newest = slice(None, -1), slice(-1, None)
    return sum(  # type: ignore[return-value]
        _compute_masked_mean(error[..., rows], hidden_mask[..., rows]) for rows in (older, newest)
    )
