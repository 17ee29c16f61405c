"""Templates: what a series did at the same phase of its earlier cycles.

Tensors are [row, channel, batch]. A template covers `past_rows` rows up to the newest one and
`future_rows` rows after it, so that the network can compare it with the values that have arrived.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

#: The weight of each cycle relative to the next newer one.
_CYCLE_DECAY = 0.9
#: The newest rows on which earlier cycles are compared with the current one.
_SIMILARITY_ROWS = 48
_MAX_DETECTED_PERIOD = 256
#: The exponent of the power spectrum. Below 1, it keeps a drift from hiding a cycle.
_SPECTRUM_EXPONENT = 0.7
_EPSILON = 1e-6


class MaskedSeries(NamedTuple):
    """Values, and a mask that is 1 where they are known. Unknown values are finite."""

    values: Tensor
    mask: Tensor

    def select_rows(self, start: int | None, stop: int | None = None) -> MaskedSeries:
        return MaskedSeries(self.values[start:stop], self.mask[start:stop])

    def compute_mean(self) -> Tensor:
        """Return the mean of the known values over the first axis, or 0 if there are none."""
        return (self.values * self.mask).sum(0) / self.mask.sum(0).clamp(min=_EPSILON)

    def compute_changes(self, lag: int) -> MaskedSeries:
        """Return the absolute differences between values that are `lag` rows apart."""
        change = (self.values[lag:] - self.values[:-lag]).abs()
        return MaskedSeries(change, self.mask[lag:] * self.mask[:-lag])

    def fill_from(self, fallback: Tensor) -> MaskedSeries:
        return MaskedSeries(torch.where(self.mask > 0, self.values, fallback), self.mask)


def gather_cycles(
    series: MaskedSeries, period: Tensor, cycle_count: int, past_rows: int, future_rows: int
) -> MaskedSeries:
    """Return [cycle, row, channel, batch]: the values 1 to `cycle_count` periods before each row.

    `period` is in rows and broadcasts to [channel, batch]. A row more than one period ahead
    repeats the row one period before it.
    """
    row_count, device = len(series.values), period.device
    offset = torch.arange(1 - past_rows, future_rows + 1, device=device)[:, None, None]
    offset = torch.where(offset > 0, (offset - 1) % period + 1, offset)
    cycle = torch.arange(1, cycle_count + 1, device=device)[:, None, None, None]
    index = (row_count - 1 + offset - cycle * period).flatten(0, 1)
    source = index.clamp(min=0).expand(-1, *series.values.shape[1:])
    values, mask = series.values.gather(0, source), series.mask.gather(0, source) * (index >= 0)
    return MaskedSeries(*(x.unflatten(0, (cycle_count, -1)) for x in (values, mask)))


def compute_decay_weights(cycles: MaskedSeries) -> Tensor:
    age = torch.arange(len(cycles.values), device=cycles.values.device)
    return (_CYCLE_DECAY**age)[:, None, None, None]


def compute_similarity_weights(
    series: MaskedSeries, cycles: MaskedSeries, past_rows: int
) -> Tensor:
    """Return weights that favour the cycles whose shape matched that of the newest rows."""
    newest = series.select_rows(-_SIMILARITY_ROWS)
    values, mask = (x[:, past_rows - _SIMILARITY_ROWS : past_rows].transpose(0, 1) for x in cycles)
    residual = MaskedSeries(values - newest.values[:, None], mask * newest.mask[:, None])
    deviation = (residual.values - residual.compute_mean()).abs()
    # One virtual row with an error of 2 keeps a cycle with few known rows from looking similar.
    distance = ((deviation * residual.mask).sum(0) + 2) / (residual.mask.sum(0) + 1)
    similarity = (distance.amin(0) / distance).square().square()
    return compute_decay_weights(cycles) * similarity.clamp(min=1e-3)[:, None]


def average_cycles(cycles: MaskedSeries, weights: Tensor) -> MaskedSeries:
    mean = MaskedSeries(cycles.values, cycles.mask * weights).compute_mean()
    return MaskedSeries(mean, cycles.mask.amax(0))


def detect_period(series: MaskedSeries) -> tuple[Tensor, Tensor]:
    """Return the lag in rows at which the autocorrelation peaks most, and the peak's prominence."""
    centred = ((series.values - series.compute_mean()) * series.mask).flatten(1).T
    size = len(series.values) + _MAX_DETECTED_PERIOD
    spectrum = torch.fft.rfft(functional.pad(centred, (0, size - centred.shape[1])))
    power = (torch.view_as_real(spectrum).square().sum(-1) + _EPSILON) ** _SPECTRUM_EXPONENT
    # Compiled programs have no inverse FFT. For a symmetric spectrum the forward one is the same.
    symmetric = torch.cat([power, power[:, 1:-1].flip(-1)], -1)
    covariance = torch.view_as_real(torch.fft.rfft(symmetric))[..., 0]
    correlation = covariance[:, 1 : _MAX_DETECTED_PERIOD + 1] / covariance[:, :1]
    lag = torch.arange(1, _MAX_DETECTED_PERIOD + 1, device=power.device)
    prominence, index = (correlation - correlation.cumsum(-1) / lag)[:, 1:].max(-1)
    shape = series.values.shape[1:]
    return index.view(shape) + 2, prominence.view(shape)
