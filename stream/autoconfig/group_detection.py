"""Finds the equipment types of a sample: devices that differ in their channels or their step."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.sources import field_names
from stream.sources.field_names import matches_path
from stream.sources.step_inference import MIN_PERIODIC_REGULARITY
from stream.sources.table import ReadingTable

#: Sampling intervals that differ by this factor are different steps.
_MIN_STEP_RATIO = 1.8
_MIN_INTERVAL_COUNT = 2
#: The cost of each value of a partition, in devices that fit their group in no channel. It keeps a
#: device that lacks one of three channels from becoming a group.
_COST_PER_VALUE = 0.4
#: A partition must remove this fraction of the mismatch that one group has.
_MIN_IMPROVEMENT = 0.4
_MAX_VALUE_COUNT, _MAX_GROUP_COUNT = 200, 20
_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class _DeviceProfiles:
    #: [device, channel]
    has_channel: BoolArray
    #: The logarithm of each device's sampling interval, or NaN if it is not periodic.
    log_interval: FloatArray

    def compute_typical(self, devices: IntArray) -> tuple[BoolArray, float]:
        """Return the channels that most of `devices` have, and their median log interval."""
        intervals = self.log_interval[devices]
        intervals = np.sort(intervals[~np.isnan(intervals)])
        median = intervals[len(intervals) // 2] if len(intervals) else np.nan
        return self.has_channel[devices].mean(axis=0) >= 0.5, float(median)

    def compute_mismatch(self, devices: IntArray) -> float:
        """Return the sum of the Jaccard distances to the typical channels, and 1 per other step."""
        channels, log_interval = self.compute_typical(devices)
        present = self.has_channel[devices]
        distance = (present ^ channels).sum(axis=1) / np.maximum((present | channels).sum(1), 1)
        return float(
            distance.sum() + _is_interval_different(self.log_interval[devices], log_interval).sum()
        )


def find_groups(table: ReadingTable) -> dict[str, dict[str, Any]]:
    """Return the `match` of each group by its name, or nothing if the devices are alike.

    The devices are partitioned by each label, and by their names without numbers. The partition
    with the most uniform parts is chosen, and its parts with equal channels and steps are merged.
    """
    devices = np.unique(table.device)
    if len(devices) < 2:
        return {}
    profiles = _measure_profiles(table)
    best_cost = (1 - _MIN_IMPROVEMENT) * profiles.compute_mismatch(devices)
    best_key, best_parts = "", dict[str, IntArray]()
    for key, patterns in _iter_partitions(table, devices):
        names, part_index = np.unique(patterns, return_inverse=True)
        if "" in names or len(names) > _MAX_VALUE_COUNT:
            continue
        parts = {name: devices[part_index == index] for index, name in enumerate(names.tolist())}
        cost = sum(map(profiles.compute_mismatch, parts.values()))
        cost += _COST_PER_VALUE * (len(parts) - 1)
        if cost < best_cost - 1e-9:
            best_cost, best_key, best_parts = cost, key, parts
    clusters = _merge_equal_parts(profiles, best_parts)
    if not 1 < len(clusters) <= _MAX_GROUP_COUNT:
        return {}
    groups: dict[str, dict[str, Any]] = {}
    # The first matching group takes a device, so `pump-x*` must precede `pump-*`.
    for patterns in sorted(
        clusters, key=lambda items: -min(map(len, items)) * (best_key == "device")
    ):
        name = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(patterns[:3]))[:_MAX_NAME_LENGTH].strip("_")
        if not name[:1].isalpha() or name in groups:
            name = f"group_{len(groups) + 1}"
        groups[name] = {best_key: patterns if len(patterns) > 1 else patterns[0]}
    return groups


def _is_interval_different(log_interval: Any, other: float) -> Any:
    """Return whether intervals are different steps. An unknown interval differs from none."""
    return np.abs(log_interval - other) >= np.log(_MIN_STEP_RATIO)


def _measure_profiles(table: ReadingTable) -> _DeviceProfiles:
    """Return each device's channels, and the interval of its most frequent channel."""
    is_present, device_count = ~np.isnan(table.values), len(table.devices)
    counts = np.column_stack([np.bincount(table.device, c, device_count) for c in is_present.T])
    is_used = is_present[np.arange(len(table)), counts.argmax(axis=1)[table.device]]
    lines = pl.DataFrame({"device": table.device[is_used], "time": table.time[is_used]})
    interval = pl.col("interval")
    is_typical = (interval - interval.median()).abs() < interval.median() / 2
    periodic = (
        lines.sort("time")
        .with_columns(interval=pl.col("time").diff().over("device"))
        .filter(interval > 0)
        .group_by("device")
        .agg(median=interval.median(), regularity=is_typical.mean(), count=pl.len())
        .filter(pl.col("regularity") >= MIN_PERIODIC_REGULARITY)
        .filter(pl.col("count") >= _MIN_INTERVAL_COUNT)
    )
    log_interval = np.full(device_count, np.nan)
    if table.config.step is None:
        log_interval[periodic["device"].to_numpy()] = periodic["median"].log().to_numpy()
    return _DeviceProfiles(counts > 0, log_interval)


def _iter_partitions(table: ReadingTable, devices: IntArray) -> Iterator[tuple[str, list[str]]]:
    """Yield keys of `match`, the preferred first, each with a pattern for each of `devices`."""
    labels = [table.get_device_labels(index) for index in devices.tolist()]
    keys = dict.fromkeys(key for device_labels in labels for key in device_labels)
    for key in sorted(keys, key=lambda key: not matches_path(key, field_names.DEVICE_TYPE)):
        yield key, [glob.escape(device_labels.get(key, "")) for device_labels in labels]
    yield "device", [_generalize_name(table.devices[index]) for index in devices.tolist()]


def _generalize_name(device: str) -> str:
    """Return a pattern for similar devices, such as `*/pump-*` for `north/pump-12`."""
    _, separator, name = device.rpartition("/")
    stem, *suffix = re.split(r"\d", name, maxsplit=1)
    return stem and f"{'*/' * bool(separator)}{glob.escape(stem)}{'*' * len(suffix)}"


def _merge_equal_parts(profiles: _DeviceProfiles, parts: dict[str, IntArray]) -> list[list[str]]:
    """Return the names of `parts`, clustered by their typical channels and step."""
    clusters: dict[bytes, list[tuple[float, list[str]]]] = defaultdict(list)
    for name, devices in parts.items():
        channels, log_interval = profiles.compute_typical(devices)
        candidates = clusters[channels.tobytes()]
        names = next(
            (names for step, names in candidates if not _is_interval_different(step, log_interval)),
            None,
        )
        if names is None:
            candidates.append((log_interval, [name]))
        else:
            names.append(name)
    return [names for candidates in clusters.values() for _, names in candidates]
