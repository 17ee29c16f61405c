"""Infers channel settings from readings: counters, angles, sentinels and report-on-change."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream.batches.base import BoolArray, FloatArray
from stream.sources.step_inference import (
    MIN_PERIODIC_REGULARITY,
    ChannelSeries,
    estimate_sampling_interval,
    iter_channel_series,
)
from stream.sources.table import ReadingTable

#: Codes that loggers write for a missing reading, and that are implausible as process values.
_COMMON_SENTINELS = (
    -99, -99.9, -99.99, -127, -200, -999, -999.25, -999.9, -999.99, -9999, -9999.9, -99999, -999999,
    -32767, -32768, -3276.8, -327.68, 327.67, 3276.7, 6553.5, 32767, 65535, 2**31 - 1, -(2**31),
    2**32 - 1,
)  # fmt: skip
#: These may also be real spikes. A DS18B20 thermometer reads 85 just after power-up.
_AMBIGUOUS_SENTINELS = (85, 255, 999, 999.9, 9999, 9999.9, 99999, 999999)
_COUNTER_NAME = re.compile(r"total|count|cumul|energy|wh\b|odometer|uptime|hours|bytes|packets")
_ANGLE_NAME = re.compile(r"dir(?:ection)?\b|\bwd\b|heading|azimuth|yaw|angle|course")


@dataclass(frozen=True)
class InferredSetting:
    """A key of a channel's config, with its inferred value and the evidence for it."""

    key: str
    value: Any
    reason: str
    #: The evidence is strong enough to apply the setting without the user's confirmation.
    is_confident: bool


def infer_channel_settings(table: ReadingTable) -> dict[str, list[InferredSetting]]:
    """Return inferred settings by channel name, except keys that the table's config sets.

    A later setting in a list overrides an earlier one with the same key.
    """
    inferred = {}
    all_series = iter_channel_series(table.device, table.time, table.values)
    for (name, channel), series in zip(table.config.channels.items(), all_series, strict=True):
        settings = list(_infer_value_settings(name, series, channel.sentinels))
        if _is_reported_on_change(series, table.config.step_ms, len(table) / len(table.devices)):
            reason = "it seems to be sent only when it changes"
            settings.append(InferredSetting("hold", True, reason, is_confident=False))
        inferred[name] = [item for item in settings if item.key not in channel.model_fields_set]
    return inferred


def split_name_words(name: str) -> str:
    """Return the words of a channel's name in lower case, separated by spaces."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[\W_]+", " ", name).lower()


def _infer_value_settings(
    name: str, series: ChannelSeries, configured_sentinels: tuple[float, ...]
) -> Iterator[InferredSetting]:
    confident, candidates = _find_sentinels(series.values)
    for codes in filter(None, (confident, candidates if candidates != confident else [])):
        code_list = " and ".join(f"{code:.10g}" for code in codes)
        reason = f"{code_list}, far from the other readings, is taken for a missing one"
        yield InferredSetting("sentinels", codes, reason, is_confident=codes is confident)
    is_sentinel = np.isin(series.values, [*candidates, *configured_sentinels])
    yield from _infer_kind(
        name, ChannelSeries(np.where(is_sentinel, np.nan, series.values), series.intervals)
    )


def _find_sentinels(values: FloatArray) -> tuple[list[float], list[float]]:
    """Return the confident and all candidate sentinels: known codes far outside other values."""
    distinct, counts = np.unique(values, return_counts=True)
    is_common = _match_codes(distinct, _COMMON_SENTINELS)
    is_code = is_common | _match_codes(distinct, _AMBIGUOUS_SENTINELS)
    measurements = distinct[~is_code]
    if len(measurements) < 2:
        return [], []
    distance = np.maximum(measurements[0] - distinct, distinct - measurements[-1])
    # A set point with a few levels, such as -200, 0 and 200, has no sentinel.
    is_level = np.isin(-distinct, measurements) & (len(measurements) < 10)
    is_candidate = is_code & ~is_level & (distance > np.abs(distinct) / 2)
    is_confident = is_candidate & is_common & (counts > 1) & (len(measurements) >= 10)
    return distinct[is_confident].tolist(), distinct[is_candidate].tolist()


def _match_codes(values: FloatArray, codes: tuple[float, ...]) -> BoolArray:
    """Return which `values` are in `codes`, also as rounded to float32, which many files use."""
    return np.isin(values, [*codes, *np.array(codes, np.float32)])


def _infer_kind(name: str, series: ChannelSeries) -> Iterator[InferredSetting]:
    values, differences = (array[~np.isnan(array)] for array in (series.values, series.differences))
    if len(differences) < 10:
        return
    words = split_name_words(name)
    has_counter_name, has_angle_name = (bool(p.search(words)) for p in (_COUNTER_NAME, _ANGLE_NAME))
    if _is_counter(values, differences, has_counter_name):
        reason = "it only rises, so its rate is modelled"
        yield InferredSetting("kind", "counter", reason, has_counter_name)
    elif period := _find_circular_period(values, differences, has_angle_name):
        reason = f"it wraps around at {period:.4g}"
        yield InferredSetting("kind", "circular", reason, has_angle_name)
        if period != 360:
            yield InferredSetting("period", period, "it is in radians", has_angle_name)


def _is_counter(values: FloatArray, differences: FloatArray, has_counter_name: bool) -> bool:
    """Without a counter's name more increases are required: a gauge may rise for a whole sample."""
    increases, decreases = differences[differences > 0], differences[differences < 0]
    min_increase_count = 5 if has_counter_name else max(50, len(differences) / 2)
    if values.min() < 0 or len(increases) < min_increase_count:
        return False
    # Resets and glitches are rare, and far larger than an increase.
    are_rare = len(decreases) <= max(has_counter_name * 2, len(increases) / 100)
    return are_rare and bool(np.all(-decreases > 10 * np.median(increases)))


def _find_circular_period(
    values: FloatArray, differences: FloatArray, has_angle_name: bool
) -> float | None:
    """Return 360 or 2π if `values` span one period and jump by nearly a period when they wrap."""
    for period in (360.0, 2 * np.pi) if has_angle_name else (360.0,):
        low, high = values.min() / period, values.max() / period
        is_in_range = (low >= 0 and high <= 1.001) or (low >= -0.501 and high <= 0.501)
        jump = np.abs(differences) / period
        wrap_count, half_jump_count = np.sum(jump > 0.85), np.sum((jump > 0.35) & (jump < 0.65))
        is_wrapping = wrap_count >= 2 and high - low > 0.97 and half_jump_count <= wrap_count / 4
        # An on-off load also jumps, but stays at its two levels.
        is_continuous = np.mean(values == values.min()) < 0.1
        is_named_angle = has_angle_name and (wrap_count or high - low > 0.75)
        if is_in_range and (is_named_angle or (is_wrapping and is_continuous)):
            return period
    return None


def _is_reported_on_change(series: ChannelSeries, step_ms: int, rows_per_device: float) -> bool:
    """Return whether readings are sparse and aperiodic, and never repeat the previous value."""
    intervals, estimate = series.intervals[series.intervals > 0], estimate_sampling_interval(series)
    if estimate is None:
        return len(series.values) > 0 and rows_per_device >= 20
    is_sparse = np.mean(intervals) >= 5 * step_ms and np.median(intervals) > step_ms
    is_periodic = estimate.regularity >= MIN_PERIODIC_REGULARITY and len(intervals) >= 4
    return bool(is_sparse and not is_periodic and np.all(series.differences != 0))
