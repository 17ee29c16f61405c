"""CARD as a direct transcription of its equations: the speed baseline and the tests' oracle.

Tokens are [batch, channel, token, feature], and nothing is optimised. Parameter names match
`stream.models.forecasters.card`, so `PlainCard.from_card` can copy the weights.
"""

import torch
from torch import nn


def build_ema_matrix(length, alpha=0.5):
    matrix = torch.zeros(length, length)
    matrix[0, 0] = 1
    for t in range(1, length):
        matrix[t] = (1 - alpha) * matrix[t - 1]
        matrix[t, t] = alpha
    return matrix


class _PlainBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(x.shape)


class _PlainProjection(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.slot_logits = nn.Linear(width, 8)

    def forward(self, x):
        return self.slot_logits(x).softmax(-1).transpose(-1, -2) @ x


class _PlainFeedForward(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        self.norm = _PlainBatchNorm(architecture.width)
        self.expand = nn.Linear(architecture.width, architecture.feed_forward)
        self.contract = nn.Linear(architecture.feed_forward, architecture.width)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(self, x):
        return self.contract(self.dropout(nn.functional.gelu(self.expand(self.norm(x)))))


class _PlainBlock(nn.Module):
    def __init__(self, architecture, length, is_projected):
        super().__init__()
        self.architecture, self.is_projected = architecture, is_projected
        self.qkv = nn.Linear(architecture.width, 3 * architecture.width)
        if is_projected:
            self.key_projection = _PlainProjection(architecture.width // architecture.heads)
            self.value_projection = _PlainProjection(architecture.width // architecture.heads)
        self.register_buffer("query_ema", build_ema_matrix(length), persistent=False)
        self.register_buffer(
            "key_ema", build_ema_matrix(8 if is_projected else length), persistent=False
        )
        self.axis_feed_forward = _PlainFeedForward(architecture)
        self.hidden_feed_forward = _PlainFeedForward(architecture)
        self.norm = _PlainBatchNorm(architecture.width)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(self, x):
        batch, other, length, width = x.shape
        heads, blend_size = self.architecture.heads, self.architecture.blend
        head_width = width // heads
        q, k, v = (
            self.qkv(x)
            .reshape(batch, other, length, 3, heads, head_width)
            .permute(3, 0, 1, 4, 2, 5)
        )
        keys = self.key_projection(k) if self.is_projected else k
        values = self.value_projection(v) if self.is_projected else v
        scores = (self.query_ema @ q) @ (self.key_ema @ keys).transpose(-1, -2) * head_width**0.5
        axis_output = self.dropout(scores.softmax(-1)) @ values
        scores = q.transpose(-1, -2) @ k * length**0.5
        hidden_output = v @ self.dropout(scores.softmax(-1)).transpose(-1, -2)
        axis_output, hidden_output = (
            y.reshape(batch, other, heads // blend_size, length, blend_size, head_width)
            .permute(0, 1, 3, 4, 2, 5)
            .reshape(x.shape)
            for y in (axis_output, hidden_output)
        )
        return self.norm(
            x + self.axis_feed_forward(axis_output) + self.hidden_feed_forward(hidden_output)
        )


class _PlainLayer(nn.Module):
    def __init__(self, architecture, token_count):
        super().__init__()
        self.channel_block = _PlainBlock(architecture, architecture.channels, is_projected=True)
        self.token_block = _PlainBlock(architecture, token_count, is_projected=False)
        self.mix = nn.Linear(architecture.width, architecture.width)
        self.norm = _PlainBatchNorm(architecture.width)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(self, x):
        channel_output = self.channel_block(x.transpose(1, 2)).transpose(1, 2)
        token_output = self.token_block(channel_output)
        return self.norm(x + self.dropout(self.mix(channel_output + token_output)))


class PlainCard(nn.Module):
    """Maps complete windows [batch, channel, context] to forecasts [batch, channel, horizon]."""

    def __init__(self, architecture):
        super().__init__()
        self.architecture = architecture
        patch_count = (architecture.context - architecture.patch) // architecture.stride + 1
        self.embed = nn.Linear(architecture.patch, architecture.width)
        self.position = nn.Parameter(0.01 * torch.randn(patch_count, architecture.width))
        self.first_token = nn.Parameter(0.01 * torch.randn(architecture.width))
        self.layers = nn.ModuleList(
            _PlainLayer(architecture, patch_count + 1) for _ in range(architecture.layers)
        )
        self.forecast = nn.Linear((patch_count + 1) * architecture.width, architecture.horizon)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(self, values):
        architecture = self.architecture
        mean, deviation = values.mean(-1, keepdim=True), values.std(-1, keepdim=True) + 1e-4
        z = ((values - mean) / deviation)[
            ..., (architecture.context - architecture.patch) % architecture.stride :
        ]
        x = (
            self.dropout(self.embed(z.unfold(-1, architecture.patch, architecture.stride)))
            + self.position
        )
        x = torch.cat([self.first_token.expand(*x.shape[:2], 1, -1), x], dim=2)
        for layer in self.layers:
            x = layer(x)
        return self.forecast(x.flatten(-2)) * deviation + mean

    @classmethod
    def from_card(cls, card):
        """Return the plain network with the weights of a `Card`."""
        plain, card_weights = cls(card.architecture), card.state_dict()
        for name, tensor in plain.state_dict().items():
            if ".qkv." in name:
                parts = (
                    card_weights[name.replace("qkv", part)] for part in ("query", "key", "value")
                )
                tensor.copy_(torch.cat(list(parts)))
            elif not name.endswith("num_batches_tracked"):
                tensor.copy_(card_weights[name].reshape(tensor.shape))
        return plain.train(card.training)
