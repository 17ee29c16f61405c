"""The channel axis of a batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.config import Config


@dataclass(frozen=True)
class ChannelSchema:
    """The channels' names, circular periods and roles, in config order."""

    names: tuple[str, ...]
    #: [channel]: the period of a circular channel, and 0 for any other.
    periods: FloatArray
    #: The indices of the channels whose values arrive ahead of time.
    known_future: IntArray

    @classmethod
    def from_config(cls, config: Config) -> Self:
        channels = config.channels.values()
        periods = [channel.period if channel.kind == "circular" else 0 for channel in channels]
        known_future = np.flatnonzero([channel.known_future for channel in channels])
        return cls(tuple(config.channel_names), np.array(periods, np.float64), known_future)

    @property
    def is_circular(self) -> BoolArray:
        return self.periods > 0

    @property
    def circular_periods(self) -> dict[int, float]:
        """The period of each circular channel, by channel index."""
        return {index: period for index, period in enumerate(self.periods.tolist()) if period}
