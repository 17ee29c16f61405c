"""Trains the reconstruction head on rows with randomly masked channels."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from stream.batches.base import Float32Array, FloatArray, IntArray
from stream.models.reconstruction.head import ReconstructionHead
from stream.models.reconstruction.inference import LINEAR_RANGE, HeadArrays

_STEP_COUNT = 800
_MIN_STEP_COUNT = 200
#: A small sample is seen at most this many times.
_MAX_EPOCH_COUNT = 100
_BATCH_SIZE = 128
_LEARNING_RATE = 5e-3
#: Each row masks one channel, and a random share of the others of up to this.
_MAX_MASK_SHARE = 0.4
#: Share of a fleet's rows that train the entry for unknown devices.
_UNKNOWN_DEVICE_SHARE = 0.2
#: Devices with at most this many channels get the narrower head.
_NARROW_CHANNEL_COUNT = 12
#: The spread is the median absolute error plus this. Its loss has this weight.
_MIN_ERROR, _SPREAD_LOSS_WEIGHT = 0.02, 0.05
#: Rows and distinct masks from which the median spread is estimated.
_CENTERING_ROW_COUNT, _CENTERING_MASK_COUNT = 256, 32


class _MaskedChannelNetwork(nn.Module):
    """The network that `inference.reconstruct_row` evaluates, for any mask."""

    def __init__(self, channel_count: int, device_count: int) -> None:
        super().__init__()
        width = 32 if channel_count <= _NARROW_CHANNEL_COUNT else 64
        self.first = nn.Linear(2 * channel_count, width)
        self.device_offsets = nn.Parameter(torch.zeros(device_count + 1, width))
        self.hidden = nn.Linear(width, width)
        self.output = nn.Linear(width, channel_count)
        self.spread = nn.Linear(width, channel_count)

    def forward(
        self, scores: torch.Tensor, is_visible: torch.Tensor, devices: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the reconstructions, and the logarithms of their expected absolute errors."""
        inputs = torch.cat([scores * is_visible, ~is_visible], dim=1)  # [row, 2 x channel]
        first = self.first(inputs) + self.device_offsets[devices]
        features = functional.relu(self.hidden(functional.relu(first)))
        return self.output(features), self.spread(features)

    def export_arrays(self, centers: FloatArray, scales: FloatArray) -> HeadArrays:
        value_weights, mask_weights = self.first.weight.T.chunk(2)
        tensors = (
            value_weights, mask_weights, self.first.bias + self.device_offsets,
            self.hidden.weight.T, self.hidden.bias, self.output.weight, self.output.bias,
            self.spread.weight, self.spread.bias,
        )  # fmt: skip
        return HeadArrays._make(
            [*(tensor.detach().numpy().copy() for tensor in tensors), centers, scales]
        )


def _compute_units(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each channel's winsorized mean and standard deviation, or 0 if it has no value."""
    centers, scales = np.zeros((2, values.shape[1]))
    for channel, column in enumerate(values.T):
        if len(known := column[np.isfinite(column)]):
            low, high = np.quantile(known, [0.01, 0.99], method="nearest")
            clipped = np.clip(known, low - 2 * (high - low), high + 2 * (high - low)) - low
            centers[channel], scales[channel] = low + clipped.mean(), clipped.std()
    return centers, scales


def _compress_values(values: FloatArray, centers: FloatArray, scales: FloatArray) -> Float32Array:
    scores = np.divide(values - centers, scales, out=values * 0, where=scales > 0)
    return (LINEAR_RANGE * np.arcsinh(np.clip(scores, -1e4, 1e4) / LINEAR_RANGE)).astype(np.float32)


def train_head(
    values: FloatArray, device_hashes: IntArray, row_count: int, seed: int, effort: float = 1.0
) -> ReconstructionHead:
    """Return a head trained on `values` [row, channel], a sample of `row_count` rows.

    NaN marks a missing value, and `device_hashes` gives each row's device.
    """
    hashes, devices = np.unique(device_hashes, return_inverse=True)
    devices += 1
    centers, scales = np.zeros((2, len(hashes) + 1, values.shape[1]))
    for device in range(1, len(hashes) + 1):
        centers[device], scales[device] = _compute_units(values[devices == device])
    scores = torch.from_numpy(_compress_values(values, centers[devices], scales[devices]))
    step_count = min(_STEP_COUNT, _MAX_EPOCH_COUNT * len(values) // _BATCH_SIZE)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        network = _MaskedChannelNetwork(values.shape[1], len(hashes))
        _optimize_network(
            network,
            scores,
            torch.from_numpy(devices),
            max(int(effort * step_count), _MIN_STEP_COUNT),
        )
        _center_spreads(network, scores, torch.from_numpy(devices))
    return ReconstructionHead(network.export_arrays(centers, scales), hashes, row_count)


def _optimize_network(
    network: _MaskedChannelNetwork, scores: torch.Tensor, devices: torch.Tensor, step_count: int
) -> None:
    is_known, scores = scores.isfinite(), scores.nan_to_num()
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, step_count, cycle_momentum=False
    )
    is_fleet = bool(devices.max() > 1)
    for _ in range(step_count):
        rows = torch.randint(len(scores), (_BATCH_SIZE,))
        draws = torch.rand(_BATCH_SIZE, scores.shape[1]) + ~is_known[rows]
        cutoff = torch.maximum(
            _MAX_MASK_SHARE * torch.rand(_BATCH_SIZE, 1), draws.amin(1, keepdim=True)
        )
        is_target = is_known[rows] & (draws <= cutoff)
        # A single device needs no offset, so the head then serves unknown devices equally well.
        entries = devices[rows] * (torch.rand(_BATCH_SIZE) > _UNKNOWN_DEVICE_SHARE) * is_fleet
        outputs, log_spreads = network(scores[rows], is_known[rows] & ~is_target, entries)
        errors = (outputs - scores[rows]).abs()
        spread_errors = (log_spreads - (errors.detach() + _MIN_ERROR).log()).abs()
        losses = (errors + _SPREAD_LOSS_WEIGHT * spread_errors) * is_target
        optimizer.zero_grad()
        (losses.sum() / is_target.sum().clamp(min=1)).backward()
        optimizer.step()
        schedule.step()
    if not is_fleet:
        network.device_offsets.data[1:] = network.device_offsets.data[0]


@torch.no_grad()
def _center_spreads(
    network: _MaskedChannelNetwork, scores: torch.Tensor, devices: torch.Tensor
) -> None:
    """Shift each channel's log spread so that its median is 0 when few channels are masked."""
    rows = torch.randint(len(scores), (_CENTERING_ROW_COUNT,))
    channel_count = scores.shape[1]
    stride = min(channel_count, _CENTERING_MASK_COUNT)
    for offset in range(stride):
        is_masked = torch.arange(channel_count) % stride == offset
        _, log_spreads = network(
            scores[rows].nan_to_num(), scores[rows].isfinite() & ~is_masked, devices[rows]
        )
        network.spread.bias[is_masked] -= log_spreads[:, is_masked].median(dim=0).values
