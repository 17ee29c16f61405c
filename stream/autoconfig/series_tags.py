"""Finds the tags that distinguish the series of a measurement, such as a disk's path."""

from collections import defaultdict
from itertools import pairwise

from stream.config.input import InputConfig
from stream.sources.messages.channel_names import ValueExtractor
from stream.sources.messages.device_and_time import DevicesAndTimes
from stream.sources.messages.field_extraction import to_name
from stream.sources.messages.records import MessageRecords

#: Selected even if the sample has one value per device, because a second may appear later.
_KNOWN_SERIES_TAGS = ("path", "mountpoint", "cpu", "interface", "le", "quantile")
#: By device and set of (tag, value), the first and the last time of the series.
_TimeRanges = dict[tuple[int, frozenset[tuple[str, str]]], tuple[int, int]]


def find_series_tags(
    records: MessageRecords, resolved: DevicesAndTimes, input_config: InputConfig
) -> dict[str, list[str]]:
    """Return, by measurement, a small set of tags that separates a device's concurrent series."""
    excluded_tags, tags_path = ValueExtractor(input_config).non_series_tags, input_config.tags or ""
    names = map(to_name, records.get_column(input_config.measurement or input_config.channel or ""))
    ranges: dict[str, _TimeRanges] = defaultdict(dict)
    columns = (
        records.get_column(tags_path),
        resolved.device_index.tolist(),
        resolved.time.tolist(),
    )
    for name, tags, device, time in zip(names, *columns, strict=True):
        if name and type(tags) is dict:
            series_tags = frozenset(
                (key, to_name(tags[key])) for key in tags.keys() - excluded_tags
            )
            series = (device, series_tags)
            first_time, last_time = ranges[name].get(series, (time, time))
            ranges[name][series] = (min(first_time, time), max(last_time, time))
    return {name: selected for name in ranges if (selected := _select_tags(ranges[name]))}


def _select_tags(ranges: _TimeRanges) -> list[str]:
    """Greedily add the tag that leaves the fewest collisions, until there are none."""
    keys = sorted({key for _, tags in ranges for key, _ in tags})
    selected = [key for key in keys if key in _KNOWN_SERIES_TAGS]
    while _count_collisions(ranges, selected) and len(selected) < len(keys):
        candidates = (key for key in keys if key not in selected)
        selected.append(
            min(candidates, key=lambda key: _count_collisions(ranges, [*selected, key]))
        )
    return selected


def _count_collisions(ranges: _TimeRanges, selected: list[str]) -> int:
    """Return how many series overlap in time with another that has the same `selected` tags.

    A tag that only changes over time, such as a firmware version, causes no collision.
    """
    merged = defaultdict(list)
    for (device, tags), time_range in ranges.items():
        selected_tags = frozenset((key, value) for key, value in tags if key in selected)
        merged[device, selected_tags].append(time_range)
    pairs = (pair for time_ranges in merged.values() for pair in pairwise(sorted(time_ranges)))
    return sum(next_start <= end for (_, end), (next_start, _) in pairs)
