"""Conversion of epoch times to local wall-clock time and calendar features."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from stream.config.base import DAY, HOUR, MINUTE

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: Time zones change their UTC offset only at multiples of this.
_QUARTER_HOUR_MS = 15 * MINUTE


@lru_cache(maxsize=2**16)
def _get_utc_offset_ms(timezone: str, quarter_hour: int) -> int:
    instant = _EPOCH + timedelta(milliseconds=quarter_hour * _QUARTER_HOUR_MS)
    offset = instant.astimezone(ZoneInfo(timezone)).utcoffset() or timedelta()
    return offset // timedelta(milliseconds=1)


def to_local_time(time: NDArray[np.int64], timezone: str) -> NDArray[np.int64]:
    """Return `time` plus its UTC offset in `timezone`: read as UTC, it is the local wall clock."""
    if timezone == "UTC":
        return time
    quarter_hours, index = np.unique(time // _QUARTER_HOUR_MS, return_inverse=True)
    offsets = [_get_utc_offset_ms(timezone, quarter) for quarter in quarter_hours.tolist()]
    return time + np.array(offsets, np.int64)[index].reshape(time.shape)


def compute_calendar_features(time: NDArray[np.int64], timezone: str) -> NDArray[np.float32]:
    """Return minute, hour, weekday, day of month and day of year on a new last axis, in ±0.5."""
    local_time = to_local_time(time, timezone)
    day = (local_time // DAY).astype("datetime64[D]")
    features = (
        local_time // MINUTE % 60 / 59,
        local_time // HOUR % 24 / 23,
        (local_time // DAY + 3) % 7 / 6,
        (day - day.astype("datetime64[M]")).astype(np.int64) / 30,
        (day - day.astype("datetime64[Y]")).astype(np.int64) / 365,
    )
    return np.stack(features, axis=-1, dtype=np.float32) - np.float32(0.5)
