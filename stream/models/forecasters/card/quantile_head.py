"""The pretrained CARD's embedding of its features, and its head, which serves any horizon."""

from typing import NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional

from stream.models.batch_last_layers import BatchLastLinear
from stream.models.forecasters.card import features as sizes
from stream.models.forecasters.card.features import Features, compress_range, compress_size

#: The leads at which the head has outputs. It interpolates between them, and is constant beyond.
_KNOTS = (1, 2, 3, 5, 8, 12, 17, 24, 36, 54, 80, 120)
_KNOT_WIDTH, _LEAD_WIDTH = 32, 16
TOKEN_COUNT = 2 + (sizes.RECENT_ROWS + sizes.OLDER_ROWS // sizes.POOL_ROWS) // sizes.PATCH_ROWS
GAIN_COUNT = 4
#: The most rows for which `advance_forecast` is trained to stand in for the network.
MAX_FORECAST_AGE = 7


def count_leads(horizon: int) -> int:
    """Return the leads that the network predicts, so that its oldest forecast covers `horizon`."""
    return max(horizon + MAX_FORECAST_AGE, sizes.PATCH_ROWS)


class QuantileForecast(NamedTuple):
    """Each tensor is [channel, lead, batch], in the units of the window."""

    median: Tensor
    #: The distances from the median down to the 5% quantile and up to the 95% quantile.
    lower_width: Tensor
    upper_width: Tensor
    #: [gain, channel, lead, batch], without a unit: see `advance_forecast`.
    gains: Tensor


def advance_forecast(forecast: QuantileForecast, actual: Tensor, known: Tensor) -> QuantileForecast:
    """Return the forecast one row later, corrected by that row's values `actual` [channel, batch].

    The gains say, for each lead, how much of the error persists (within the interval and beyond
    it), how much of the width remains, and how much the error adds to the width.
    """
    median, lower, upper, gains = forecast
    known = known[:, None]
    error = (actual[:, None] - median[:, :1]) * known
    inside = error.clamp(-lower[:, :1], upper[:, :1])
    inside_gain, outside_gain, retention, growth = gains = gains[:, :, :-1]
    # An error at dusk says little about a night whose interval is narrower.
    width = (lower + upper).detach()
    relevance = (width[:, 1:] / (width[:, :1] + 1e-30)).clamp(max=1)
    median = median[:, 1:] + relevance * (inside_gain * inside + outside_gain * (error - inside))
    retention, added = 1 + known * (retention - 1), relevance * growth * error.abs()
    return QuantileForecast(
        median, lower[:, 1:] * retention + added, upper[:, 1:] * retention + added, gains
    )


def _to_channel_major(x: Tensor) -> Tensor:
    """Swap the axes of [..., feature, channel, batch] for a linear layer."""
    return x.transpose(-3, -2)


class FeatureEmbedding(nn.Module):
    """Makes the tokens: statistics, patches from the newest to the oldest, and the rows ahead."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.statistics = nn.Sequential(
            BatchLastLinear(sizes.STATISTIC_COUNT, 2 * width),
            nn.GELU(),
            BatchLastLinear(2 * width, width),
        )
        self.recent = BatchLastLinear(sizes.RECENT_SERIES * sizes.PATCH_ROWS, width)
        self.older = BatchLastLinear(sizes.OLDER_SERIES * sizes.PATCH_ROWS, width)
        self.future = BatchLastLinear(sizes.FUTURE_SERIES * sizes.PATCH_ROWS, width)
        self.position = nn.Parameter(0.1 * torch.randn(TOKEN_COUNT, 1, width, 1))

    def forward(self, features: Features) -> Tensor:
        tokens = [
            self.statistics(_to_channel_major(features.statistics))[None],
            self.recent(_to_channel_major(features.recent_patches)).flip(0),
            self.older(_to_channel_major(features.older_patches)).flip(0),
            self.future(_to_channel_major(features.future_patch)),
        ]
        return torch.cat(tokens) + self.position


def _build_interpolation_table(lead_count: int) -> Tensor:
    """Return [lead, knot]: the weights that interpolate between `_KNOTS` in the log of the lead."""
    leads = np.log(np.arange(1, lead_count + 1))
    columns = [np.interp(leads, np.log(_KNOTS), unit) for unit in np.eye(len(_KNOTS))]
    return torch.tensor(np.stack(columns, axis=1), dtype=torch.float32)


class QuantileHead(nn.Module):
    """Mixes the templates and levels with weights for each lead, then adapts to the situation."""

    interpolation: Tensor

    def __init__(self, width: int, lead_count: int) -> None:
        super().__init__()
        hidden_width = 5 * width
        inputs = TOKEN_COUNT * width + sizes.STATISTIC_COUNT + sizes.PATCH_ROWS
        self.summarise = BatchLastLinear(inputs, hidden_width)
        self.to_knots = BatchLastLinear(hidden_width, len(_KNOTS) * _KNOT_WIDTH)
        self.splits = (1, 2, GAIN_COUNT, sizes.SHAPE_COUNT, _LEAD_WIDTH)
        self.knot_outputs = BatchLastLinear(_KNOT_WIDTH, sum(self.splits))
        self.level_gates = BatchLastLinear(_KNOT_WIDTH, sizes.LEVEL_COUNT)
        self.situation = BatchLastLinear(sizes.LEAD_FEATURE_COUNT + 6, _LEAD_WIDTH, bias=False)
        self.adjustments = BatchLastLinear(_LEAD_WIDTH, 7)
        for layer in (self.knot_outputs, self.level_gates, self.adjustments):
            layer.weight.data *= 0.1
            layer.bias.data *= 0
        table = _build_interpolation_table(lead_count)
        self.register_buffer("interpolation", table, persistent=False)

    def forward(self, tokens: Tensor, features: Features) -> QuantileForecast:
        inputs = [
            rearrange(tokens, "token channel d b -> channel (token d) b"),
            _to_channel_major(features.statistics),
            _to_channel_major(features.recent_patches[-1, : sizes.PATCH_ROWS]),
        ]
        summary = functional.gelu(self.summarise(torch.cat(inputs, 1)))
        knots = rearrange(self.to_knots(summary), "c (knot d) b -> knot c d b", d=_KNOT_WIDTH)
        knots = functional.gelu(knots)
        level = 0.3 * (self.level_gates(knots) * _to_channel_major(features.levels)).sum(2, True)
        outputs = self.knot_outputs(knots)
        # The direct output is in units of the interval, so it is small where little is uncertain.
        knot_width = outputs[:, :, 1:3].detach().mean(2, True).clamp(-9, 3).exp()
        outputs = torch.cat([outputs[:, :, :1] * knot_width + level, outputs[:, :, 1:]], 2)
        interpolation = self.interpolation[: features.shapes.shape[1]]
        outputs = einsum(outputs, interpolation, "knot c d b, lead knot -> d lead c b")
        offset, log_widths, gains, shape_gates, state = outputs.split(self.splits)
        base = offset[0] + (shape_gates * features.shapes).sum(0)
        distances = features.anchors - base
        margins = torch.stack([base - features.minimum, features.maximum - base])
        situation = [
            features.lead_features,
            compress_range(distances.detach()),
            compress_size(margins.detach().clamp(min=0)),
        ]
        hidden = self.situation(torch.cat(situation).movedim(0, -2)) + state.movedim(0, -2)
        adjustments = self.adjustments(functional.gelu(hidden)).movedim(-2, 0)
        pulls = (3 * adjustments[:4] - 2).clamp(max=20).exp()
        widths = (log_widths + 2 * adjustments[4:6]).clamp(-9, 6).exp()
        median = base + (pulls * distances).sum(0) / (1 + pulls.sum(0))
        median = median + 0.3 * adjustments[6] * widths.detach().mean(0)
        gains = torch.cat([gains[:2], 1 - (gains[2:3] - 3).sigmoid(), (gains[3:] - 3).sigmoid()])
        median, lower, upper = ((x * features.scale).transpose(0, 1) for x in (median, *widths))
        return QuantileForecast(median, lower, upper, gains.transpose(1, 2))
