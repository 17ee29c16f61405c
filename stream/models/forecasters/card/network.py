"""CARD: Wang et al., "Channel Aligned Robust Blend Transformer", ICLR 2024.

`Architecture.pretrained` selects the embedding and the head around the same layers. The paper's
are sized for one context and horizon. The pretrained network's serve any.
"""

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from stream.models.base import (
    VECTOR_LANE_COUNT,
    Architecture,
    Dropout,
    Network,
    NetworkCost,
    Prediction,
    standardise_windows,
)
from stream.models.batch_last_layers import BatchLastLinear
from stream.models.forecasters.card.blocks import CardLayer
from stream.models.forecasters.card.features import (
    RECENT_ROWS,
    Features,
    build_features,
    count_cycles,
)
from stream.models.forecasters.card.quantile_head import (
    TOKEN_COUNT,
    FeatureEmbedding,
    QuantileForecast,
    QuantileHead,
    count_leads,
)
from stream.models.forecasters.card.templates import MaskedSeries

#: The number of newest rows that feed the hidden row's reconstruction directly.
_AUTOREGRESSIVE_ORDER = 8
#: Above this token count the patches grow instead, since attention over tokens is quadratic.
_MAX_TOKENS = 64
#: For the pretrained network: the most series times leads in an inference call, and the series in
#: a fine-tuning step.
_MAX_BATCH_LEADS, _FINE_TUNING_SERIES = 2**18, 192
#: One AVX2 vector of windows. Only one row in eight has a pass, so more would often be padding.
_SERVING_BATCH_SIZE = 8
#: Training set sizes (rows x channels) from which less dropout, and a wider model, are better.
_LOW_DROPOUT_MIN_VALUES, _WIDE_MODEL_MIN_VALUES = 200_000, 20_000_000


class _AutoregressiveHead(nn.Module):
    """Predicts the next row of [channel, row, batch] from the newest `order` rows.

    Patches and dropout blur single rows, so without this head a smooth signal is reconstructed
    worse than by its last value. The coefficients are linear in the window's lag-1
    autocorrelation, and are initialised to a first-order autoregression.
    """

    def __init__(self, order: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, order, 1))
        self.weight.data[1, -1] = 1

    def forward(self, z: Tensor) -> Tensor:
        older, newer = z[:, :-1], z[:, 1:]
        power = (older.square() + newer.square()).sum(1, keepdim=True)
        autocorrelation = 2 * (older * newer).sum(1, keepdim=True) / (power + 1e-6)
        weights = self.weight[0] + autocorrelation * self.weight[1]
        return (weights * z[:, -self.weight.shape[1] :]).sum(1, keepdim=True)


class Card(Network):
    kind = "card"
    reconstructs = True
    periods: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        if architecture.pretrained:
            self.embedding = FeatureEmbedding(architecture.width)
            self.layers = nn.ModuleList(
                CardLayer(architecture, TOKEN_COUNT) for _ in range(architecture.layers)
            )
            self.head = QuantileHead(architecture.width, count_leads(architecture.horizon))
            self.register_buffer("periods", torch.tensor(architecture.periods), persistent=False)
            return
        patch_count = (architecture.context - architecture.patch) // architecture.stride + 1
        self.embed = BatchLastLinear(architecture.patch, architecture.width)
        self.embed_gaps = BatchLastLinear(architecture.patch, architecture.width, bias=False)
        self.position = nn.Parameter(0.01 * torch.randn(patch_count, 1, architecture.width, 1))
        self.first_token = nn.Parameter(0.01 * torch.randn(architecture.width))
        self.layers = nn.ModuleList(
            CardLayer(architecture, patch_count + 1) for _ in range(architecture.layers)
        )
        self.forecast = BatchLastLinear(
            (patch_count + 1) * architecture.width, architecture.horizon
        )
        self.reconstruct_window = BatchLastLinear(
            (patch_count + 1) * architecture.width, architecture.context
        )
        self.reconstruct_hidden = BatchLastLinear((patch_count + 1) * architecture.width, 1)
        nn.init.zeros_(self.reconstruct_hidden.weight)
        self.autoregressive_head = _AutoregressiveHead(
            min(_AUTOREGRESSIVE_ORDER, architecture.context)
        )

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
        width = width or (32 if row_count * channels >= _WIDE_MODEL_MIN_VALUES else 16)
        stride = min(8, max(context // 4, 1))
        while context > _MAX_TOKENS * stride:
            stride *= 2
        return Architecture(
            kind=cls.kind,
            channels=channels,
            context=context,
            horizon=horizon,
            width=width,
            heads=2 * max(width // 16, 1) if width % 16 == 0 else 2,
            feed_forward=2 * width,
            patch=2 * stride,
            stride=stride,
            blend=blend,
            dropout=0.1 if row_count * channels >= _LOW_DROPOUT_MIN_VALUES else 0.3,
        )

    @staticmethod
    def estimate_cost(architecture: Architecture) -> NetworkCost:
        if architecture.pretrained:
            # Memory grows with the leads, so very long horizons get smaller batches.
            lead_values = architecture.channels * count_leads(architecture.horizon)
            return NetworkCost(
                window_tokens=architecture.channels * 24 + lead_values // 8,
                serving_batch_size=min(
                    max(_MAX_BATCH_LEADS // lead_values, 1), _SERVING_BATCH_SIZE
                ),
                training_batch_size=max(_FINE_TUNING_SERIES // architecture.channels, 4),
            )
        patch_count, lanes = architecture.context // architecture.stride, VECTOR_LANE_COUNT
        tokens = architecture.channels * patch_count * architecture.width // 16
        return NetworkCost(
            window_tokens=tokens,
            serving_batch_size=lanes,
            training_batch_size=2 * lanes
            if tokens <= 128
            else lanes
            if tokens <= 2048
            else lanes // 4,
        )

    def forward(
        self, values: Tensor, mask: Tensor, calendar: Tensor, dropout: Dropout
    ) -> Prediction:
        if self.architecture.pretrained:
            median, lower, upper, gains = self.predict_quantiles(self.build_features(values, mask))
            outputs = torch.cat([torch.stack([median, lower, upper]), gains])
            outputs = rearrange(outputs, "output channel lead b -> b channel output lead")
            return Prediction(outputs.contiguous(), values[..., :0].clone())
        z, mean, deviation = standardise_windows(values, mask, axis=-1)
        z, gaps = (
            rearrange(y, "b channel row -> channel row b").contiguous() for y in (z, 1 - mask)
        )
        x = self.embed(self._split_patches(z)) + self.embed_gaps(self._split_patches(gaps))
        first_tokens = repeat(
            self.first_token, "d -> 1 channel d b", channel=x.shape[1], b=x.shape[-1]
        )
        x = torch.cat([first_tokens, dropout(x) + self.position])
        for layer in self.layers:
            x = layer(x, dropout)
        x = rearrange(x, "token channel d b -> channel (token d) b")
        reconstruction = self.reconstruct_hidden(x) + self.autoregressive_head(z)
        if self.training:
            reconstruction = torch.cat([self.reconstruct_window(x), reconstruction], dim=1)
        return Prediction(
            *(
                rearrange(y, "channel row b -> b channel row") * deviation + mean
                for y in (self.forecast(x), reconstruction)
            )
        )

    def build_features(self, values: Tensor, mask: Tensor) -> Features:
        """Return the pretrained network's features of inputs [batch, channel, row].

        The rows are those of the window, followed by those of the estimate: see `count_input_rows`.
        """
        rows = MaskedSeries(
            *(rearrange(x, "b channel row -> row channel b").contiguous() for x in (values, mask))
        )
        context, periods = self.architecture.context, self.architecture.periods
        window, estimate = rows.select_rows(0, context), rows.select_rows(context)
        return build_features(window, self.periods[:, None, None], estimate, count_cycles(periods))

    @staticmethod
    def count_input_rows(architecture: Architecture) -> int:
        if not architecture.pretrained:
            return architecture.context
        return architecture.context + RECENT_ROWS + count_leads(architecture.horizon)

    def predict_quantiles(self, features: Features) -> QuantileForecast:
        """Run the pretrained network, for the leads that `features` covers."""
        x = self.embedding(features)
        for layer in self.layers:
            x = layer(x, Dropout())
        forecast: QuantileForecast = self.head(x, features)
        return forecast

    def _split_patches(self, x: Tensor) -> Tensor:
        """Return patches aligned to the newest row, so that only the oldest rows are unused."""
        patch, stride = self.architecture.patch, self.architecture.stride
        x = x[:, (self.architecture.context - patch) % stride :].unfold(1, patch, stride)
        return rearrange(x, "channel token b row -> token channel row b")
