"""Adapts the batch size, so that a slow link or a quota cannot time out every transaction."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stream.config import Config
from stream.config.base import SECOND
from stream.consumers.partition_merger import BatchLimits

_logger = logging.getLogger(__name__)

#: The approximate limit on a transaction's forecasts, and separately on its state. It is
#: multiplied by `get_batch_scale`.
MAX_TRANSACTION_BYTES = 2**27
_MAX_BATCH_READINGS = 2**16
#: The JSON size of one forecast value with its interval, and of one score message.
_BYTES_PER_LEAD, _BYTES_PER_SCORE = 19, 500
#: Batches shrink quickly and grow slowly, because a quota admits an initial burst.
_SHRINK_FACTOR, _GROWTH_FACTOR, _MIN_SCALE = 0.25, 1.1, 2**-8
_MAX_BATCH_SCALE = 4


def get_batch_scale(config: Config) -> int:
    """Return the factor by which batches grow, because each group has a fixed cost per batch."""
    return min(math.isqrt(len(config.groups) or 1), _MAX_BATCH_SCALE)


def _count_max_readings(config: Config) -> int:
    """Return the number of one group's readings whose outputs fill a transaction."""
    channel_count, forecast = len(config.channels), config.forecast
    forecast_bytes = _BYTES_PER_LEAD * channel_count * forecast.horizon // forecast.every
    return channel_count * max(MAX_TRANSACTION_BYTES // (_BYTES_PER_SCORE + forecast_bytes), 1)


class AdaptiveBatchSizer:
    """Scales the batch limits by how close commits come to the transaction timeout."""

    def __init__(self, config: Config, bytes_per_device: int) -> None:
        """`bytes_per_device` is the maximum over the groups."""
        reading_counts = map(_count_max_readings, config.resolve_groups().values())
        batch_scale = get_batch_scale(config)
        self._max_limits = BatchLimits(
            reading_count=batch_scale * min(_MAX_BATCH_READINGS, *reading_counts),
            device_count=batch_scale * MAX_TRANSACTION_BYTES // bytes_per_device,
        )
        #: The broker aborts a transaction that is open for longer.
        self._timeout_seconds = config.kafka.session_timeout / SECOND
        #: The current limits as a fraction of the maximum.
        self.scale = 1.0

    @property
    def limits(self) -> BatchLimits:
        return BatchLimits(*(max(int(limit * self.scale), 1) for limit in self._max_limits))

    @contextmanager
    def measure_commit(self) -> Iterator[None]:
        """Time the enclosed commit, successful or not, and adjust `scale`."""
        start_time = time.monotonic()
        try:
            yield
        except Exception:
            self._record_commit_duration(time.monotonic() - start_time, is_committed=False)
            raise
        self._record_commit_duration(time.monotonic() - start_time, is_committed=True)

    def _record_commit_duration(self, seconds: float, is_committed: bool) -> None:
        if seconds > self._timeout_seconds / 2:
            self.scale = max(self.scale * _SHRINK_FACTOR, _MIN_SCALE)
            _logger.warning(
                "A commit took %.1f s, and kafka.session_timeout is %g s. Temporarily limiting "
                "batches to %d readings.",
                seconds, self._timeout_seconds, self.limits.reading_count,
            )  # fmt: skip
        elif is_committed and seconds < self._timeout_seconds / 10:
            self.scale = min(self.scale * _GROWTH_FACTOR, 1)
