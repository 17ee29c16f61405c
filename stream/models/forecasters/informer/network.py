"""Informer: Zhou et al., "Beyond Efficient Transformer for Long Sequence Time-Series Forecasting",
AAAI 2021, with per-window normalisation, patches, and attention over lags (`autocorrelation`).

Tokens are [series, token, feature], where a series is one channel of one window.
"""

import math

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn import functional

from stream.models.base import (
    CALENDAR_FEATURE_COUNT,
    VECTOR_LANE_COUNT,
    Architecture,
    Dropout,
    Network,
    NetworkCost,
    Prediction,
    standardise_windows,
)
from stream.models.batch_last_layers import BatchLastNorm
from stream.models.forecasters.informer.attention import FullAttention, ProbSparseAttention
from stream.models.forecasters.informer.autocorrelation import (
    PARAMETER_SCALE,
    AutocorrelationAttention,
    build_log_interpolation_basis,
)

#: The start token's length is capped, or cross-attention would be quadratic in the context.
_MAX_START_PATCHES = 8
#: The maximum number of spans of recent rows that `_LevelHead` averages over.
_MAX_SPAN_COUNT = 10
_DEFAULT_WIDTH = 16
_HEAD_WIDTH = 16


def _build_position_encoding(token_count: int, width: int) -> Tensor:
    angles = torch.arange(token_count)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def get_neighbours(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's predecessor, itself and its successor, with edge padding."""
    padded = torch.cat([x[:, :1], x, x[:, -1:]], 1)
    return padded[:, :-2], x, padded[:, 2:]


class _TokenConvolution(nn.Linear):
    """A convolution over tokens with kernel size 3."""

    def __init__(self, width: int) -> None:
        super().__init__(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(torch.cat(get_neighbours(x), -1))


class _PatchEmbedding(nn.Module):
    """The sum of a channel's patch, a convolution over all channels, position and calendar.

    The convolution is factored into a weight for each channel and one kernel, so that the
    parameter count, and the history needed to fit it, barely grow with the channel count.
    """

    position: Tensor

    def __init__(self, architecture: Architecture, token_count: int, input_count: int) -> None:
        super().__init__()
        self.patches = nn.ModuleList(
            nn.Linear(architecture.patch, architecture.width) for _ in range(input_count)
        )
        self.channel_weights = nn.Parameter(
            torch.zeros(architecture.channels, 1, architecture.width)
        )
        self.convolution = _TokenConvolution(architecture.width)
        self.calendar = nn.Parameter(torch.zeros(CALENDAR_FEATURE_COUNT, architecture.width))
        self.register_buffer(
            "position", _build_position_encoding(token_count, architecture.width), persistent=False
        )

    def forward(self, inputs: list[Tensor], calendar: Tensor, dropout: Dropout) -> Tensor:
        per_channel = sum(
            linear(rows.unflatten(-1, (len(self.position), -1)))
            for linear, rows in zip(self.patches, inputs, strict=True)
        )
        per_channel = rearrange(
            per_channel, "(b channel) token d -> b channel token d", b=len(calendar)
        )
        shared = self.convolution((per_channel * self.channel_weights).mean(1))
        shared = shared + self.position + calendar @ self.calendar
        return dropout((per_channel + shared[:, None]).flatten(0, 1))


class _InformerLayer(nn.Module):
    """A post-norm layer. In the decoder it is causal, and also attends to the encoder's output."""

    def __init__(self, architecture: Architecture, token_count: int, *, is_decoder: bool) -> None:
        super().__init__()
        self.attention = ProbSparseAttention(
            architecture.width, architecture.heads, token_count, causal=is_decoder
        )
        self.cross_attention = (
            FullAttention(architecture.width, architecture.heads) if is_decoder else None
        )
        self.expand = nn.Linear(architecture.width, architecture.feed_forward)
        self.contract = nn.Linear(architecture.feed_forward, architecture.width)
        self.norms = nn.ModuleList(nn.LayerNorm(architecture.width) for _ in range(2 + is_decoder))

    def forward(self, x: Tensor, dropout: Dropout, encoded: Tensor | None = None) -> Tensor:
        x = self.norms[0](x + dropout(self.attention(x, x)))
        if self.cross_attention is not None:
            x = self.norms[1](x + dropout(self.cross_attention(x, encoded)))
        return self.norms[-1](x + dropout(self.contract(functional.gelu(self.expand(x)))))


class _DistillingLayer(nn.Module):
    """Halves the token count: convolution, BatchNorm, ELU, and a max-pool 3 wide with stride 2."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution, self.norm = _TokenConvolution(width), BatchLastNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.elu(self.norm(self.convolution(x).mT).mT)
        previous, current, following = (y[:, ::2] for y in get_neighbours(x))
        return torch.maximum(torch.maximum(previous, current), following)


class _InformerEncoder(nn.Module):
    def __init__(self, architecture: Architecture, token_count: int) -> None:
        super().__init__()
        self.embed = _PatchEmbedding(architecture, token_count, input_count=2)
        self.layers = nn.ModuleList(
            _InformerLayer(architecture, math.ceil(token_count / 2**depth), is_decoder=False)
            for depth in range(architecture.layers)
        )
        self.distil = nn.ModuleList(
            _DistillingLayer(architecture.width) for _ in range(architecture.layers - 1)
        )
        self.norm = nn.LayerNorm(architecture.width)

    def forward(self, inputs: list[Tensor], calendar: Tensor, dropout: Dropout) -> Tensor:
        x = self.layers[0](self.embed(inputs, calendar, dropout), dropout)
        for depth, distil in enumerate(self.distil, 1):
            x = self.layers[depth](distil(x), dropout)
        return self.norm(x)


class _InformerDecoder(nn.Module):
    def __init__(self, architecture: Architecture, token_count: int) -> None:
        super().__init__()
        self.embed = _PatchEmbedding(architecture, token_count, input_count=3)
        self.layer = _InformerLayer(architecture, token_count, is_decoder=True)
        self.norm = nn.LayerNorm(architecture.width)

    def forward(
        self, inputs: list[Tensor], calendar: Tensor, encoded: Tensor, dropout: Dropout
    ) -> Tensor:
        return self.norm(self.layer(self.embed(inputs, calendar, dropout), dropout, encoded))


class _LevelHead(nn.Module):
    """Extrapolates a series' level over the horizon, from means over its last 1, 2, 4… rows."""

    span_matrix: Tensor
    lead_basis: Tensor

    def __init__(self, context: int, horizon: int) -> None:
        super().__init__()
        span_count = min(_MAX_SPAN_COUNT, context.bit_length() - 1)
        span_matrix = torch.arange(2 ** (span_count - 1), 0, -1)[:, None] <= 2 ** torch.arange(
            span_count
        )
        self.register_buffer("span_matrix", span_matrix.float(), persistent=False)
        self.register_buffer("lead_basis", build_log_interpolation_basis(horizon), persistent=False)
        # Spans start with equal weights, which decay at leads far beyond their length or 64.
        span, lead = torch.arange(span_count)[:, None], torch.arange(len(self.lead_basis))
        decay = torch.sigmoid(span + 2 - lead) * torch.sigmoid(6 - lead)
        self.weight = nn.Parameter(decay / span_count / PARAMETER_SCALE)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x, mask = x[:, -len(self.span_matrix) :], mask[:, -len(self.span_matrix) :]
        counts = mask @ self.span_matrix
        means = list(((x * mask) @ self.span_matrix / counts.clamp(min=1)).unbind(-1))
        # A span with no observed row takes the next longer one's mean.
        for span in reversed(range(len(means) - 1)):
            means[span] = torch.where(counts[:, span] > 0, means[span], means[span + 1])
        return torch.stack(means, -1) @ (PARAMETER_SCALE * self.weight) @ self.lead_basis


class Informer(Network):
    kind = "informer"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.past_patch_count, self.future_patch_count = (
            math.ceil(n / architecture.patch) for n in (architecture.context, architecture.horizon)
        )
        self.start_patch_count = min(self.past_patch_count, _MAX_START_PATCHES)
        self.calendar_offsets = tuple(
            architecture.patch * token + 1
            for token in range(-self.past_patch_count, self.future_patch_count)
        )
        self.autocorrelation = AutocorrelationAttention(architecture.context, architecture.horizon)
        self.encoder = _InformerEncoder(architecture, self.past_patch_count)
        self.decoder = _InformerDecoder(
            architecture, self.start_patch_count + self.future_patch_count
        )
        self.level_head = _LevelHead(architecture.context, architecture.horizon)
        self.output, self.seasonal_gate = (
            nn.Linear(architecture.width, architecture.patch),
            nn.Linear(architecture.width, 1),
        )
        for parameter in (*self.output.parameters(), *self.seasonal_gate.parameters()):
            nn.init.zeros_(parameter)

    @classmethod
    def choose_architecture(
        cls,
        channels: int,
        context: int,
        horizon: int,
        *,
        width: int | None = None,
        blend: int = 2,
        row_count: int = 0,
    ) -> Architecture:
        """Patch size and token count both grow with the root of the rows: 8,192 give 128 tokens."""
        width = width or _DEFAULT_WIDTH
        patch = 2 ** int(math.log2(max(context, horizon)) / 2)
        return Architecture(
            kind=cls.kind,
            channels=channels,
            context=context,
            horizon=horizon,
            width=width,
            heads=width // math.gcd(width, _HEAD_WIDTH),
            feed_forward=2 * width,
            layers=2,
            patch=patch,
            stride=patch,
            blend=1,
            dropout=0.05,
        )

    @staticmethod
    def estimate_cost(architecture: Architecture) -> NetworkCost:
        channels, context = architecture.channels, architecture.context
        return NetworkCost(
            window_tokens=channels * max((context + architecture.horizon) // 24, 12),
            serving_batch_size=max(VECTOR_LANE_COUNT * 512 // channels // context, 1),
            training_batch_size=math.ceil(2 * VECTOR_LANE_COUNT / channels),
        )

    def forward(
        self, values: Tensor, mask: Tensor, calendar: Tensor, dropout: Dropout
    ) -> Prediction:
        context, horizon = self.architecture.context, self.architecture.horizon
        z, mean, deviation = standardise_windows(values, mask, axis=-1)
        z, mask = z.flatten(0, 1), mask.flatten(0, 1)
        lagged, fit_quality = self.autocorrelation(z, mask)
        lagged_past, lagged_future = lagged[:, :context], lagged[:, context:]
        tokens = self._decode_horizon(z, mask, lagged, calendar, dropout)
        # The lagged forecast is weighted by its in-sample fit, which the decoder corrects.
        gate = fit_quality[:, None, None] + self.seasonal_gate(tokens)
        gate = repeat(gate, "s token 1 -> s (token row)", row=self.architecture.patch)
        seasonal = gate[:, :horizon] * (lagged_future - self.level_head(lagged_past, mask))
        y = seasonal + self.level_head(z, mask) + self.output(tokens).flatten(1)[:, :horizon]
        forecast = y.unflatten(0, values.shape[:2]) * deviation + mean
        return Prediction(forecast, forecast.new_zeros(*values.shape[:2], 0))

    def _decode_horizon(
        self, z: Tensor, mask: Tensor, lagged: Tensor, calendar: Tensor, dropout: Dropout
    ) -> Tensor:
        """Return the horizon's tokens, decoded in one pass from the start token and zeros."""
        patch, context = self.architecture.patch, self.architecture.context

        def pad_to_patches(rows: Tensor, past_patch_count: int, future_patch_count: int) -> Tensor:
            """Truncate or zero-pad `rows` to whole patches on each side of the newest row."""
            end_padding = context + future_patch_count * patch - rows.shape[-1]
            return functional.pad(rows, (past_patch_count * patch - context, end_padding))

        inputs = [pad_to_patches(rows, self.past_patch_count, 0) for rows in (z, 1 - mask)]
        encoded = self.encoder(inputs, calendar[:, : self.past_patch_count], dropout)
        residual = (z - lagged[:, :context]) * mask
        inputs = [
            pad_to_patches(rows, self.start_patch_count, self.future_patch_count)
            for rows in (z, residual, lagged)
        ]
        calendar = calendar[:, self.past_patch_count - self.start_patch_count :]
        return self.decoder(inputs, calendar, encoded, dropout)[:, self.start_patch_count :]
