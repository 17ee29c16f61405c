"""The loss of the pretrained CARD, in pretraining and in fine-tuning."""

import torch
from torch import Tensor

from stream.models.forecasters.card.quantile_head import (
    MAX_FORECAST_AGE,
    QuantileForecast,
    advance_forecast,
)
from stream.models.loss import LossKind

#: The probability below the lower quantile, and above the upper one.
_TAIL = 0.05
_BOUND_WEIGHT = 1.5
#: The weight of the forecast at each age, which is the number of rows since the network ran.
_AGE_WEIGHTS = {0: 0.4, 1: 0.2, 3: 0.2, MAX_FORECAST_AGE: 0.2}


def compute_quantile_loss(
    kind: LossKind, forecast: QuantileForecast, target: Tensor, mask: Tensor, unit: Tensor
) -> Tensor:
    """Return the median's loss plus the bounds' pinball loss, averaged over the forecast's ages.

    `target` and `mask` are [channel, lead, batch]. Errors are divided by `unit`, which broadcasts
    to that shape. The signal-decay loss weights lead l by l^(-1/2).
    """
    total = target.new_zeros(())
    for age in range(MAX_FORECAST_AGE + 1):
        if age:
            forecast = advance_forecast(forecast, target[:, age - 1], mask[:, age - 1])
        if age not in _AGE_WEIGHTS:
            continue
        error = (target[:, age:] - forecast.median) / unit
        lower, upper = forecast.lower_width / unit, forecast.upper_width / unit
        pinball = _TAIL * (lower + upper) + (-error - lower).relu() + (error - upper).relu()
        loss = (error.square() if kind == "mse" else error.abs()) + _BOUND_WEIGHT * pinball
        lead = torch.arange(1, error.shape[1] + 1, device=error.device)[:, None]
        weights = lead ** (0.0 if kind == "mse" else -0.5)
        total = (
            total + _AGE_WEIGHTS[age] * (loss * mask[:, age:] * (weights / weights.mean())).mean()
        )
    return total
