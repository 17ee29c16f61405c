"""Converts the timestamps of messages and files to epoch milliseconds."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.config.base import DAY
from stream.config.input import TimeUnit
from stream.localtime import to_local_time

#: The result for a time that is unparsable or out of range.
INVALID_TIME = np.iinfo(np.int64).min
#: The years 1700 and 2250, between which every library can represent a time.
MIN_TIME_MS, MAX_TIME_MS = -8_520_336_000_000, 8_835_955_200_000
#: March 1973. Smaller numbers count from an origin other than the Unix epoch.
MIN_EPOCH_SECONDS = 1e8
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
#: The magnitudes from which a number is in ms, us and ns. Each is March 1973 in that unit.
_UNIT_THRESHOLDS = (1e11, 1e14, 1e17)
_NAIVE_EPOCH, _MILLISECOND = datetime(1970, 1, 1), timedelta(milliseconds=1)
_AWARE_EPOCH = _NAIVE_EPOCH.replace(tzinfo=UTC)
_MAX_TIMESTAMP_LENGTH = 64
#: Kinds of result of `_parse_time`: a number in any unit, or milliseconds with or without a zone.
_NUMBER, _AWARE, _NAIVE = 0.0, 1.0, 2.0


def convert_epoch_times(numbers: ArrayLike, unit: TimeUnit | None = None) -> IntArray:
    """Return `numbers` in epoch milliseconds, or `INVALID_TIME` where they are out of range.

    If `unit` is None, each number's unit is inferred from its magnitude.
    """
    numbers = np.asarray(numbers, np.float64)
    unit_index = np.searchsorted(_UNIT_THRESHOLDS, np.abs(numbers), side="right")
    units_per_second = (
        _UNITS_PER_SECOND[unit] if unit else np.array(list(_UNITS_PER_SECOND.values()))[unit_index]
    )
    with np.errstate(over="ignore"):
        return _round_times(numbers / (units_per_second / 1e3))


def _round_times(milliseconds: FloatArray) -> IntArray:
    is_valid = (milliseconds >= MIN_TIME_MS) & (milliseconds <= MAX_TIME_MS)
    return np.where(is_valid, np.rint(milliseconds), INVALID_TIME).astype(np.int64)


def _find_utc_candidates(local_time: IntArray, timezone: str) -> tuple[IntArray, IntArray]:
    """Return the first UTC time of each `local_time`, and its fold: the delay to the second.

    The fold is 0 outside the hour that repeats when daylight saving time ends. A time in the hour
    that is skipped when it starts is converted with the offset before the transition.
    """
    before, after = (
        local_time - (to_local_time(nearby_time, timezone) - nearby_time)
        for nearby_time in (local_time - DAY, local_time + DAY)
    )
    is_before_valid = to_local_time(before, timezone) == local_time
    is_after_valid = to_local_time(after, timezone) == local_time
    first = np.where(is_after_valid & ~is_before_valid, after, before)
    return first, np.where(is_before_valid & is_after_valid, after - before, 0)


def find_repeated_local_times(local_time: IntArray, timezone: str) -> BoolArray:
    """Return which times are in the hour that repeats when daylight saving time ends."""
    return _find_utc_candidates(local_time, timezone)[1] > 0


def convert_local_times(local_time: IntArray, timezone: str, series_index: IntArray) -> IntArray:
    """Return the UTC times of all the local times of a file, which are given in file order.

    A time in the repeated hour is its second occurrence if its series (a device, or a device's
    channel) already had it, or if it occurs only once and after the series' clock stepped back.
    """
    utc_time, fold = _find_utc_candidates(local_time, timezone)
    ambiguous = np.flatnonzero(fold)
    keys = list(zip(series_index[ambiguous].tolist(), local_time[ambiguous].tolist(), strict=True))
    last_index = {key: index for index, key in enumerate(keys)}
    seen_keys: set[tuple[int, int]] = set()
    max_time: dict[tuple[int, int], float] = {}
    for index, (series, time) in enumerate(keys):
        series_day = (series, time // DAY)
        has_stepped_back = time < max_time.get(series_day, -math.inf)
        if (series, time) in seen_keys or (has_stepped_back and last_index[series, time] == index):
            utc_time[ambiguous[index]] += fold[ambiguous[index]]
        max_time[series_day] = math.inf if has_stepped_back else time
        seen_keys.add((series, time))
    return utc_time


def parse_times(
    raw_times: Sequence[Any],
    timezone: str,
    unit: TimeUnit | None = None,
    time_format: str | None = None,
) -> tuple[IntArray, IntArray]:
    """Return numbers, strings or datetimes as epoch milliseconds or `INVALID_TIME`, and folds.

    Naive times are local to `timezone`. For folds, see `Readings.fold`.
    """
    fold = np.zeros(len(raw_times), np.int64)
    if not time_format and set(map(type, raw_times)) <= {int, float}:
        with suppress(OverflowError):
            return convert_epoch_times(raw_times, unit), fold
    value, kind = np.array([_parse_time(raw, time_format) for raw in raw_times]).reshape(-1, 2).T
    times = np.where(kind == _NUMBER, convert_epoch_times(value, unit), _round_times(value))
    naive = np.flatnonzero((kind == _NAIVE) & (times != INVALID_TIME))
    if len(naive):
        times[naive], fold[naive] = _find_utc_candidates(times[naive], timezone)
    return times, fold


def _parse_time(raw_time: Any, time_format: str | None) -> tuple[float, float]:
    """Return the numeric value of `raw_time`, NaN if it is invalid, and its kind."""
    try:
        parsed = (
            raw_time if isinstance(raw_time, datetime) else _parse_scalar(raw_time, time_format)
        )
    except ValueError, OverflowError:
        return math.nan, _NUMBER
    if isinstance(parsed, float):
        return parsed, _NUMBER
    if parsed.tzinfo is None:
        return (parsed - _NAIVE_EPOCH) / _MILLISECOND, _NAIVE
    return (parsed - _AWARE_EPOCH) / _MILLISECOND, _AWARE


def _parse_scalar(raw_time: Any, time_format: str | None) -> datetime | float:
    if time_format and type(raw_time) is int:
        raw_time = str(raw_time)
    if type(raw_time) in (int, float):
        return float(raw_time)
    if type(raw_time) is not str or len(raw_time) > _MAX_TIMESTAMP_LENGTH:
        return math.nan
    text = raw_time.strip()
    if time_format:
        with suppress(ValueError):
            return datetime.strptime(text, time_format)
    if text[4:5] in ("-", "/") or text[8:9] == "T":
        return datetime.fromisoformat(text.upper().replace("/", "-").replace(" UTC", "Z"))
    return float(text)
