"""CARD's layers: attention over channels and over tokens, with the EMA and the token blend.

Tokens are [token, channel, feature, batch]; `batch_last_layers` explains this axis order.
"""

import math

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional

from stream.models.base import Architecture, Dropout
from stream.models.batch_last_layers import BatchLastLinear, BatchLastNorm

_PROJECTION_SLOT_COUNT = 8
_EMA_ALPHA = 0.5
#: The EMA's weight at lags beyond this is below float32's resolution.
_EMA_MAX_LAG = 32
#: The pretrained network attends over channels at its first tokens only: the window's statistics
#: and its newest patch. That saves a third of the work.
_PRETRAINED_CHANNEL_TOKENS = 2


def compute_ema(x: Tensor) -> Tensor:
    """Return y with y[0] = x[0] and y[t] = alpha x[t] + (1 - alpha) y[t - 1], in linear time."""
    y = torch.cat([x[:1], _EMA_ALPHA * x[1:]])
    shift = 1
    while shift < min(len(x), _EMA_MAX_LAG):
        y = torch.cat([y[:shift], y[shift:] + (1 - _EMA_ALPHA) ** shift * y[:-shift]])
        shift *= 2
    return y


class _EmaSmoothing(nn.Module):
    """The fixed EMA along the first axis: a single matrix product if the axis is short."""

    matrix: Tensor | None

    def __init__(self, length: int) -> None:
        super().__init__()
        matrix = compute_ema(torch.eye(length)) if length <= _EMA_MAX_LAG else None
        self.register_buffer("matrix", matrix, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.matrix is None:
            return compute_ema(x)
        return einsum(x, self.matrix, "t other head w b, s t -> s other head w b")


class _DynamicProjection(nn.Module):
    """Projects the first axis onto a fixed number of slots, so attention is linear in channels."""

    def __init__(self, head_width: int) -> None:
        super().__init__()
        self.slot_logits = BatchLastLinear(head_width, _PROJECTION_SLOT_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        slot_weights = self.slot_logits(x).softmax(-2)
        return einsum(
            x, slot_weights, "s other head w b, s other head slot b -> slot other head w b"
        )


class _FeedForward(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.norm = BatchLastNorm(architecture.width)
        self.expand = BatchLastLinear(architecture.width, architecture.feed_forward)
        self.contract = BatchLastLinear(architecture.feed_forward, architecture.width)

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        return self.contract(dropout(functional.gelu(self.expand(self.norm(x)))))


class _DualAttentionBlock(nn.Module):
    """Attention along the first axis of [axis, other, feature, batch], and over the features.

    The pretrained network takes channels in any number and order. So its channel block, which is
    the projected one, averages where the paper sums, and neither smooths nor blends channels.
    """

    def __init__(self, architecture: Architecture, length: int, *, is_projected: bool) -> None:
        super().__init__()
        self.heads, self.is_pretrained = architecture.heads, architecture.pretrained
        self.is_unordered = is_projected and architecture.pretrained
        self.blend_size = 1 if self.is_unordered else architecture.blend
        head_width = architecture.width // architecture.heads
        self.query, self.key, self.value = (
            BatchLastLinear(architecture.width, architecture.width) for _ in range(3)
        )
        self.key_projection = _DynamicProjection(head_width) if is_projected else nn.Identity()
        self.value_projection = _DynamicProjection(head_width) if is_projected else nn.Identity()
        self.query_ema = nn.Identity() if self.is_unordered else _EmaSmoothing(length)
        self.key_ema = _EmaSmoothing(_PROJECTION_SLOT_COUNT if is_projected else length)
        self.axis_feed_forward, self.hidden_feed_forward = (
            _FeedForward(architecture),
            _FeedForward(architecture),
        )
        self.norm = BatchLastNorm(architecture.width)

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        q, k, v = (
            rearrange(linear(x), "s other (head w) b -> s other head w b", head=self.heads)
            for linear in (self.query, self.key, self.value)
        )
        axis_output = self.axis_feed_forward(
            self._blend_tokens(self._attend_along_axis(q, k, v, dropout)), dropout
        )
        hidden_output = self.hidden_feed_forward(
            self._blend_tokens(self._attend_over_hidden(q, k, v, dropout)), dropout
        )
        return self.norm(x + axis_output + hidden_output)

    # In the paper's setting both attentions multiply their scores by the square root where the
    # paper divides by it: the published results come from the authors' code, which multiplies.

    def _attend_along_axis(self, q: Tensor, k: Tensor, v: Tensor, dropout: Dropout) -> Tensor:
        k, v = self.key_projection(k), self.value_projection(v)
        if self.is_unordered:
            k, v = (x * (_PROJECTION_SLOT_COUNT / len(q)) for x in (k, v))
        q, k = self.query_ema(q), self.key_ema(k)
        scores = einsum(q, k, "s other head w b, t other head w b -> s other head t b")
        root = math.sqrt(q.shape[-2])
        weights = dropout((scores * (1 / root if self.is_pretrained else root)).softmax(-2))
        return einsum(weights, v, "s other head t b, t other head w b -> s other head w b")

    def _attend_over_hidden(self, q: Tensor, k: Tensor, v: Tensor, dropout: Dropout) -> Tensor:
        scores = einsum(q, k, "s other head e b, s other head f b -> other head e f b")
        factor = len(q) ** (-1 if self.is_unordered else -0.5 if self.is_pretrained else 0.5)
        weights = dropout((scores * factor).softmax(-2))
        return einsum(weights, v, "other head e f b, s other head f b -> s other head e b")

    def _blend_tokens(self, x: Tensor) -> Tensor:
        """Concatenate adjacent positions of one head, where plain attention concatenates heads."""
        return rearrange(
            rearrange(x, "s other head w b -> (head s) other w b"),
            "(group s neighbour) other w b -> s other (neighbour group w) b",
            s=len(x),
            neighbour=self.blend_size,
        )


class CardLayer(nn.Module):
    def __init__(self, architecture: Architecture, token_count: int) -> None:
        super().__init__()
        self.channel_block = _DualAttentionBlock(
            architecture, architecture.channels, is_projected=True
        )
        self.token_block = _DualAttentionBlock(architecture, token_count, is_projected=False)
        self.mix = BatchLastLinear(architecture.width, architecture.width)
        self.norm = BatchLastNorm(architecture.width)
        self.channel_tokens = _PRETRAINED_CHANNEL_TOKENS if architecture.pretrained else token_count

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        attended = x[: self.channel_tokens].transpose(0, 1)
        channel_output = self.channel_block(attended, dropout).transpose(0, 1)
        if self.channel_tokens < len(x):
            channel_output = torch.cat([channel_output, x[self.channel_tokens :]])
        token_output = self.token_block(channel_output, dropout)
        return self.norm(x + dropout(self.mix(channel_output + token_output)))
