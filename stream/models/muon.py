"""The Muon optimiser (Jordan et al., 2024), with Adam for the parameters that are no matrices.

Muon steps along the orthogonalised momentum of each weight matrix. `torch.optim.Muon` does that
in bfloat16, which on a CPU without bfloat16 instructions takes longer than the backward pass.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM, _WEIGHT_DECAY = 0.95, 0.05
#: Matrices with a shorter side than this are output layers, which Adam trains better.
_MIN_MATRIX_SIDE = 28
#: The coefficients of the quintic Newton-Schulz iteration.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with every singular value moved close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return x


class Muon:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        #: The moments by parameter, and the step count. Restore them in place to resume.
        self.state = {"step": torch.zeros(())}
        for name, parameter in parameters.items():
            self.state[f"mean.{name}"] = torch.zeros_like(parameter)
            if parameter.ndim != 2 or min(parameter.shape) < _MIN_MATRIX_SIDE:
                self.state[f"square.{name}"] = torch.zeros_like(parameter)

    def minimise_loss(self, loss: Tensor, learning_rate: float) -> None:
        """Take one step, with the gradient of `loss` clipped to a norm of 1."""
        parameters = list(self._parameters.values())
        gradients = torch.autograd.grad(loss, parameters)
        flat = torch.cat([gradient.flatten() for gradient in gradients]).nan_to_num(0, 0, 0)
        parts = (flat / flat.norm().clamp(min=1)).split([x.numel() for x in parameters])
        clipped = map(Tensor.view_as, parts, parameters, strict=True)
        self._apply_gradients(dict(zip(self._parameters, clipped, strict=True)), learning_rate)

    @torch.no_grad()
    def _apply_gradients(self, gradients: Mapping[str, Tensor], learning_rate: float) -> None:
        step = float(self.state["step"].add_(1))
        for name, parameter in self._parameters.items():
            gradient, mean = gradients[name], self.state[f"mean.{name}"]
            if (square := self.state.get(f"square.{name}")) is None:
                direction = _orthogonalize_matrix(
                    gradient.lerp(mean.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                )
                # This size gives the update the root mean square of one of Adam's.
                size = 0.2 * max(parameter.shape) ** 0.5
                parameter.mul_(1 - learning_rate * _WEIGHT_DECAY)
                parameter.sub_(direction, alpha=learning_rate * size)
            else:
                mean.lerp_(gradient, 0.1)
                deviation = square.lerp_(gradient.square(), 0.02).sqrt().add_(1e-9)
                correction = (1 - 0.98**step) ** 0.5 / (1 - 0.9**step)
                parameter.addcdiv_(mean, deviation, value=-learning_rate * correction)
