"""The interface that every network implements for training, serving and model files."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor, nn

#: Minute, hour, weekday, day of the month and day of the year.
CALENDAR_FEATURE_COUNT = 5
#: The batch size that fills a CPU's vector lanes.
VECTOR_LANE_COUNT = 16


class Architecture(BaseModel):
    """The hyperparameters that determine a network's shapes. Defaults: the CARD paper's for ETT."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: str = "card"
    channels: int = Field(gt=0)
    context: int = Field(gt=1)
    horizon: int = Field(gt=0)
    width: int = Field(16, gt=0, le=1024)
    heads: int = Field(2, gt=0)
    feed_forward: int = Field(32, gt=0, le=4096)
    layers: int = Field(2, gt=0, le=16)
    patch: int = Field(16, gt=0)
    stride: int = Field(8, gt=0)
    blend: int = Field(2, gt=0)
    dropout: float = Field(0.3, ge=0, lt=1)
    #: Whether CARD has the pretrained network's embedding and head instead of the paper's.
    pretrained: bool = False
    #: The pretrained network's primary and secondary calendar period, in rows.
    periods: tuple[PositiveInt, PositiveInt] = (24, 168)

    @property
    def min_observed_rows(self) -> int:
        """The network skips a window unless some channel has this many observed values."""
        return 8 if self.pretrained else max(self.context // 4, 2)

    @property
    def training_context(self) -> int:
        """The rows before its origin that a training window should have."""
        return min(self.context, 96) if self.pretrained else self.context


class NetworkCost(NamedTuple):
    #: The compute cost of one window, in units of one CARD token of width 16.
    window_tokens: int
    #: The number of windows in one inference call on a CPU, and in one training step.
    serving_batch_size: int
    training_batch_size: int


class Prediction(NamedTuple):
    """A forecast, and a reconstruction of the window plus the hidden row that follows it."""

    #: [batch, channel, horizon], or [batch, channel, output, lead] for the pretrained CARD, whose
    #: outputs are those of `QuantileForecast`.
    forecast: Tensor
    #: [batch, channel, row]. The last row is the hidden one; outside training it is the only one.
    #: It has no rows unless `Network.reconstructs` is true.
    reconstruction: Tensor


class Dropout:
    """Dropout with pre-sampled masks, since sampling them would take most of a CPU training step.

    `mask_buffer` holds 0 (drop) and 1 (keep), and each call reads the next unread elements. Without
    a buffer nothing is dropped, and `offset` gives the buffer length that the same calls need.
    """

    def __init__(self, rate: float = 0.0, mask_buffer: Tensor | None = None) -> None:
        self._rate, self._mask_buffer, self.offset = rate, mask_buffer, 0

    def __call__(self, x: Tensor) -> Tensor:
        start, self.offset = self.offset, self.offset + x.numel()
        if self._mask_buffer is None:
            return x
        mask = self._mask_buffer[start : self.offset].view(x.shape).to(x.dtype)
        return x * (mask * (1 / (1 - self._rate)))


class Network(nn.Module, ABC):
    """A forecaster of `architecture.horizon` rows from `architecture.context` rows."""

    #: The network's name in `model.kind`, model files and forecast messages.
    kind: ClassVar[str]
    #: Whether `forward` reconstructs hidden values, as the scoring network must.
    reconstructs: ClassVar[bool] = False
    #: The rows, relative to the newest observed one, whose calendar features `forward` receives.
    calendar_offsets: tuple[int, ...] = ()

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @classmethod
    @abstractmethod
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
        """Return the architecture for `row_count` training rows and these `model` settings."""

    @staticmethod
    @abstractmethod
    def estimate_cost(architecture: Architecture) -> NetworkCost:
        """Return the cost of one window, and the batch sizes that suit it."""

    @staticmethod
    def count_input_rows(architecture: Architecture) -> int:
        """Return the length of the last axis of `values` and `mask` in `forward`."""
        return architecture.context

    @abstractmethod
    def forward(
        self, values: Tensor, mask: Tensor, calendar: Tensor, dropout: Dropout
    ) -> Prediction:
        """Predict from finite `values` [batch, channel, context], in the same units.

        `mask` is 1 where a value was observed and 0 where it must be ignored. `calendar` is
        [batch, calendar offset, feature].
        """


def standardise_windows(values: Tensor, mask: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the z-scores of the observed values (0 where masked), their mean and deviation."""
    count = mask.sum(axis, keepdim=True)
    mean = (values * mask).sum(axis, keepdim=True) / count.clamp(min=1)
    centred = (values - mean) * mask
    variance = centred.square().sum(axis, keepdim=True) / (count - 1).clamp(min=1)
    deviation = torch.sqrt(variance) + 1e-4
    return centred / deviation, mean, deviation
