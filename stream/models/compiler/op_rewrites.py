"""Rewrites a network's einsum, gather, softmax and GELU into forms that compile to tight loops.

Used only while a network is traced for compiling. In eager mode, torch's own kernels are faster.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stream.models.compiler.torch_internals import materialize_tensor

#: The number of outputs computed together, so that one input load feeds several accumulators.
_ACCUMULATOR_COUNT = 4
#: Above this element count, a matrix kernel is faster than a plain loop.
_MAX_LOOPED_MATRIX_SIZE = 4096
#: Abramowitz and Stegun 26.2.19: the normal tail to 1.5e-7, with no exponential.
_TAIL_POLYNOMIAL = (0.0498673470, 0.0211410061, 0.0032776263, 3.80036e-5, 4.88906e-5, 5.3830e-6)


def _align_axes(x: Tensor, axes: str, order: str) -> Tensor:
    """Return `x` with its `axes` in `order`, and an axis of length 1 for each that it lacks."""
    x = x.permute([axes.index(axis) for axis in order if axis in axes])
    return x[tuple(slice(None) if axis in axes else None for axis in order)]


def _contract_tensors(a: Tensor, b: Tensor, a_axes: str, b_axes: str, output_axes: str) -> Tensor:
    """Compute a two-operand einsum as broadcast, multiply and sum."""
    summed_axes = "".join(
        axis for axis in dict.fromkeys(a_axes + b_axes) if axis not in output_axes
    )
    if len(summed_axes) > 1:
        # A weight's gradient. Summing within each leading index first keeps the reads in cache.
        partial_axes = summed_axes[0] + output_axes
        partial_axes, summed_axes = partial_axes + summed_axes[-1], summed_axes[1:-1]
        if not summed_axes:
            return torch.einsum(f"{a_axes},{b_axes}->{output_axes}", a, b)
        a, b = (
            _align_axes(a, a_axes, partial_axes + summed_axes),
            _align_axes(b, b_axes, partial_axes + summed_axes),
        )
        return (
            materialize_tensor((a * b).sum(list(range(-len(summed_axes), 0))).contiguous())
            .sum(0)
            .sum(-1)
        )
    a, b = (
        _align_axes(a, a_axes, output_axes + summed_axes),
        _align_axes(b, b_axes, output_axes + summed_axes),
    )
    if len(b_axes) == 2:
        axis = next(index for index, name in enumerate(output_axes) if name in b_axes)
        if b.shape[axis] % _ACCUMULATOR_COUNT == 0:
            return torch.cat(
                [(a * part).sum(-1) for part in b.chunk(_ACCUMULATOR_COUNT, axis)], axis
            )
    return materialize_tensor((a * b).sum(-1).contiguous())


class _Contraction(torch.autograd.Function):
    """`_contract_tensors`, with gradients that are contractions too."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, axes: tuple[str, str, str]) -> Tensor:
        a, b = materialize_tensor(a), materialize_tensor(b)
        ctx.save_for_backward(a, b)
        ctx.axes = axes
        return _contract_tensors(a, b, *axes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (a_axes, b_axes, output_axes) = ctx.saved_tensors, ctx.axes
        gradient = materialize_tensor(gradients[0].contiguous())
        needs_a, needs_b, _ = ctx.needs_input_grad
        return (
            _contract_tensors(gradient, b, output_axes, b_axes, a_axes) if needs_a else None,
            _contract_tensors(gradient, a, output_axes, a_axes, b_axes) if needs_b else None,
            None,
        )


def _compute_einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    a_axes, b_axes, output_axes = equation.replace("->", ",").split(",")
    if b.ndim == 2 and b.numel() > _MAX_LOOPED_MATRIX_SIZE:
        return torch.einsum(equation, a, b)
    leading_axes = "ABCDEF"[: a.ndim - len(a_axes.replace("...", ""))]
    axes = tuple(names.replace("...", leading_axes) for names in (a_axes, b_axes, output_axes))
    return _Contraction.apply(a, b, axes)


def _compute_normal_tail(x: Tensor) -> Tensor:
    """Return P(Z > x) for a standard normal Z and x >= 0."""
    t = x * _TAIL_POLYNOMIAL[-1]
    for coefficient in reversed(_TAIL_POLYNOMIAL[:-1]):
        t = x * (t + coefficient)
    return 0.5 / (1 + t).square().square().square().square()


class _PolynomialGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return 0.5 * (x + x.abs()) - x.abs() * _compute_normal_tail(x.abs())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        tail = _compute_normal_tail(x.abs())
        density = torch.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return gradients[0] * (torch.where(x > 0, 1 - tail, tail) + x * density)


def _compute_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return (
        _PolynomialGelu.apply(x)
        if approximate == "none"
        else functional.gelu(x, approximate=approximate)
    )


def _compute_softmax(x: Tensor, axis: int) -> Tensor:
    """Compute softmax with one division per distribution, where torch has one per element."""
    weights = (x - x.detach().amax(axis, keepdim=True)).exp()
    return weights * weights.sum(axis, keepdim=True).reciprocal()


def _gather_once(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather into memory. Inductor would otherwise compute the index again in every consumer."""
    return materialize_tensor(torch.gather(x, axis, index).contiguous())


class OpRewriteMode(TorchFunctionMode):
    _REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {  # noqa: RUF012
        torch.einsum: _compute_einsum,
        functional.gelu: _compute_gelu,
        Tensor.gather: _gather_once,
        Tensor.softmax: _compute_softmax,
    }

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self._REWRITES.get(function, function)(*args, **(kwargs or {}))
