"""Attention over lags: predicts each row from the same phase of the series' earlier cycles.

Attention between patches can learn to copy a cycle, but needs far more training than a stream
allows, and then knows only the periods that it was trained on. This finds them in the window.
All sums over pairs of rows use the FFT, so the cost is O(L log L).
"""

import math
from typing import Any

import torch
from scipy.fft import next_fast_len
from torch import Tensor, nn
from torch.nn import functional

#: Parameters that must change greatly in a few hundred optimiser steps are stored divided by this.
PARAMETER_SCALE = 10.0
#: A lag's initial weight is proportional to its mismatch to the power of minus this.
_INITIAL_SHARPNESS = 12.0
#: The mean of the oldest rows substitutes for a limited number of rows before the window.
_OLDEST_ROW_COUNT, _MAX_EXTRAPOLATED_ROWS = 8, 512
#: Mismatches below this fraction of the variance count as equal. It is well above rounding error.
_MIN_MISMATCH = 2e-3
#: A row's prediction is halved if only this fraction of the attention weight is on observed rows.
_MIN_SUPPORT = 0.01


# A compiled library can call the forward real FFT but no inverse, and fuses only real arithmetic.
# So spectra are pairs of real and imaginary parts, and are inverted with the Hartley transform,
# which is its own inverse.
_Spectrum = tuple[Tensor, Tensor]


class RealFft(torch.autograd.Function):
    """The FFT of a real signal of even length, with a gradient that needs no inverse FFT."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.view_as_real(torch.fft.rfft(x))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        real, imaginary = gradients[0].unbind(-1)
        # `invert_spectrum` counts each frequency twice, except the first and the last.
        factor = functional.pad(real.new_full([real.shape[-1] - 2], 0.5), (1, 1), value=1.0)
        imaginary = functional.pad(imaginary[:, 1:-1], (1, 1))
        return invert_spectrum(real * factor, imaginary * factor) * (2 * real.shape[-1] - 2)


def compute_spectrum(x: Tensor, fft_length: int) -> _Spectrum:
    real, imaginary = RealFft.apply(functional.pad(x, (0, fft_length - x.shape[-1]))).unbind(-1)
    return real, imaginary


def _to_hartley(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.cat([real - imaginary, (real + imaginary)[:, 1:-1].flip(-1)], -1)


def invert_spectrum(real: Tensor, imaginary: Tensor) -> Tensor:
    """Return the signal with this spectrum: the inverse of `compute_spectrum`."""
    transformed = _to_hartley(real, imaginary)
    fft_length = transformed.shape[-1]
    return _to_hartley(*compute_spectrum(transformed, fft_length)) / fft_length


def build_log_interpolation_basis(length: int) -> Tensor:
    """Return the basis [knot, length] that interpolates between knots at positions 1, 2, 4…

    A few weights then describe a long curve, with the highest resolution at its start, and a
    short history cannot overfit them.
    """
    knots = torch.arange(length.bit_length() + 1)
    distance = torch.arange(1, length + 1).log2() - knots[:, None]
    return (1 - distance.abs()).clamp(min=0)


class AutocorrelationAttention(nn.Module):
    lag_basis: Tensor

    def __init__(self, context: int, horizon: int) -> None:
        super().__init__()
        self.context, self.horizon = context, horizon
        self.fft_length = 2 * next_fast_len(context, real=True)
        # Short lags match any smooth series and do not predict later leads. Short periods are
        # still found, through their multiples.
        self.min_lag = max(1, context // 8, min(horizon, context // 2))
        # A window has the fewest pairs at its longest lags, so the learned bias is finest there.
        lag_basis = build_log_interpolation_basis(context + 1 - self.min_lag).flip(1)
        self.register_buffer("lag_basis", lag_basis, persistent=False)
        self.lag_bias = nn.Parameter(torch.zeros(1, len(lag_basis)))
        self.log_sharpness = nn.Parameter(torch.zeros(1))

    def forward(self, z: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prediction [series, context + horizon] and its in-sample fit, from 0 to 1.

        `z` is standardised, and 0 where it is masked.
        """
        values, observed = (
            compute_spectrum(z, self.fft_length),
            compute_spectrum(mask, self.fft_length),
        )
        sharpness = _INITIAL_SHARPNESS * (PARAMETER_SCALE * self.log_sharpness).exp()
        lag_bias = _INITIAL_SHARPNESS * (PARAMETER_SCALE * self.lag_bias) @ self.lag_basis
        logits = sharpness * self._score_lags(z, values, observed) + lag_bias
        weights = functional.pad(logits.softmax(-1), (self.min_lag, 0))
        a, b = compute_spectrum(weights, self.fft_length)
        total, support = (
            self._resize_rows(invert_spectrum(a * c - b * d, a * d + b * c))
            for c, d in (values, observed)
        )
        support = support + _MIN_SUPPORT
        in_sample = (total / support)[:, : self.context].detach() * mask
        fit_quality = ((z * in_sample).sum(-1) / (in_sample.square().sum(-1) + 1)).clamp(0, 1)
        # For the newest rows, the longest lags point just before the window. Its oldest rows
        # substitute, or a period as long as the context would be predicted for the horizon only.
        edge_length = min(self.min_lag, _MAX_EXTRAPOLATED_ROWS)
        outside_weight = weights[:, -edge_length:].flip(-1).cumsum(-1).flip(-1)
        outside_weight = functional.pad(outside_weight, (self.context - edge_length, self.horizon))
        oldest_mean, oldest_observed = (
            x[:, :_OLDEST_ROW_COUNT].mean(-1, keepdim=True) for x in (z, mask)
        )
        return (total + outside_weight * oldest_mean) / (
            support + outside_weight * oldest_observed
        ), fit_quality

    def _resize_rows(self, x: Tensor) -> Tensor:
        """Truncate or zero-pad `x` to `context + horizon` rows."""
        return functional.pad(x, (0, self.context + self.horizon - self.fft_length))

    def _score_lags(self, z: Tensor, values: _Spectrum, observed: _Spectrum) -> Tensor:
        """Return, for each lag, minus the log of the mean squared difference of rows at that lag.

        0 is chance level. The score of a lag with few pairs of observed rows is shrunk towards 0.
        """
        (a, b), (c, d), (e, f) = values, observed, compute_spectrum(z.square(), self.fft_length)
        differences, pair_counts = (
            invert_spectrum(x, torch.zeros_like(x))[:, self.min_lag : self.context + 1]
            for x in (c * e + d * f - a * a - b * b, c * c + d * d)
        )
        pair_counts = pair_counts.round().clamp(min=0)
        mismatch = differences.clamp(min=0) / pair_counts.clamp(min=1) + _MIN_MISMATCH
        return -mismatch.log() * pair_counts / (pair_counts + math.ceil(self.context / 8))
