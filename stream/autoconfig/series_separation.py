"""Finds the tags and fields that keep distinct series from sharing a device and a channel."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from stream.autoconfig.field_heuristics import (
    METADATA_NAME,
    find_common_fields,
    holds_for_majority,
    is_possible_id,
    is_text_field,
)
from stream.autoconfig.series_tags import find_series_tags
from stream.batches.base import IntArray
from stream.config import Config
from stream.config.input import KEY_FIELD
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import matches_path
from stream.sources.messages.channel_names import ValueExtractor
from stream.sources.messages.device_and_time import DeviceAndTimeResolver, DevicesAndTimes
from stream.sources.messages.field_extraction import factorize_names, parse_numbers, to_name
from stream.sources.messages.formats import apply_field_presets
from stream.sources.messages.records import MessageRecords
from stream.sources.text_formatting import format_names, quote_value

_logger = logging.getLogger(__name__)

#: A series is merged if this fraction of its readings conflict. Fewer are corrections.
_MIN_CONFLICT_FRACTION, _MIN_CONFLICT_COUNT = 0.2, 3
#: The fraction of the conflicts that may remain after the series are separated.
_MAX_REMAINING_FRACTION = 0.05
#: Series at different times are merged if a field changes in this fraction of the consecutive
#: readings, and separating by it reduces the differences between them by this factor.
_MIN_ALTERNATION, _MIN_SMOOTHING = 0.4, 3
_MIN_ALTERNATING_COUNT, _MAX_CANDIDATE_COUNT, _MAX_FIELD_COUNT = 20, 50, 5
_SERIES = ("device", "channel")


class SeriesSeparator:
    """Completes the settings that separate series. `keys` has each record's parsed key."""

    def __init__(
        self,
        records: MessageRecords,
        keys: list[str],
        timestamps: Sequence[int],
        is_device_explicit: bool,
        notes: list[str],
    ) -> None:
        self._records, self._keys, self._timestamps = records, keys, timestamps
        self._is_device_explicit, self._notes = is_device_explicit, notes
        self._fields = find_common_fields(records) | ({KEY_FIELD: keys} if all(keys) else {})

    def separate_series(self, config: Config) -> Config:
        """Return `config` with its series settings, or raise `UserError` if series stay merged."""
        config = self._add_tag_settings(config)
        resolved = self.resolve_records(config)
        readings, channel_names = self._build_readings(config, resolved)
        candidates = self._find_candidates(config)
        merged = _select_merged_series(readings)
        if len(merged):
            paths = _find_separating_fields(merged, candidates, self._is_id_field)
        else:
            texts = {path: ids for path, ids in candidates.items() if self._is_id_field(path)}
            paths = _find_alternating_field(readings, texts)
        if paths and not self._is_device_explicit:
            return self._extend_device(config, paths)
        if paths:
            problem = f"{format_names(paths)} separates series that share a device and a channel"
            remedy = "Add it to input.device, as in --set 'input.device=[site, unit]'."
        elif len(merged):
            device = resolved.device_names[merged["device"][0]]
            problem = (
                f"device {quote_value(device)} has different values of "
                f"{quote_value(channel_names[merged['channel'][0]])} at one time"
            )
            remedy = (
                "No field separates them. Set input.device, or input.channel and input.value, if "
                "they are several series, or input.time if another field is more precise."
            )
        else:
            return config
        # Kafka timestamps coincide when a producer sends a backlog.
        if not self._is_device_explicit and any(raw is not None for raw in resolved.raw_times):
            raise UserError(
                f"Series would be merged: {problem}. {remedy} To aggregate them instead, "
                "set input.device or input.default_device explicitly."
            )
        self._notes.append(f"Check this: {problem}, so they are aggregated. {remedy}")
        _logger.warning("%s", self._notes[-1])
        return config

    def _add_tag_settings(self, config: Config) -> Config:
        """Set `main_measurement` if there is only one, and `telling_tags` if there are tags."""
        known, settings = apply_field_presets(config.input), dict[str, Any]()
        if known.measurement:
            measurements = set(map(to_name, self._records.get_column(known.measurement))) - {""}
            if len(measurements) == 1:
                settings["main_measurement"] = measurements.pop()
        if known.tags and known.telling_tags is None:
            tags = find_series_tags(self._records, self.resolve_records(config), known)
            paths = sorted({f"{known.tags}.{tag}" for names in tags.values() for tag in names})
            scopes = [
                path
                for path in paths
                if matches_path(path, field_names.DEVICE_SCOPE) and self._is_in_all_records(path)
            ]
            if scopes and not self._is_device_explicit:
                return self._add_tag_settings(self._extend_device(config, scopes))
            settings["telling_tags"] = tags
        return config.with_defaults({"input": settings})

    def _extend_device(self, config: Config, paths: list[str]) -> Config:
        """Add `paths` to the device id: first, unless they name a part of a device."""
        known = apply_field_presets(config.input)
        implicit_field = known.channel if known.device_parts else KEY_FIELD
        current = [implicit_field] if known.device is None else known.device_fields
        parts = [path for path in paths if matches_path(path, ("sensor", "channel", "phase"))]
        fields = [
            *(path for path in paths if path not in parts),
            *(() if known.default_device else current),
            *parts,
        ]
        self._notes.append(f"{format_names(paths)} is in input.device, since it separates series.")
        settings = config.get_explicit_settings()
        settings["input"].pop("default_device", None)
        settings["input"]["device"] = fields if len(fields) > 1 else fields[0]
        return Config.from_settings(settings)

    def resolve_records(self, config: Config) -> DevicesAndTimes:
        """Return the device and the time that each record has under `config`."""
        keys: list[bytes | None] = [None] * len(self._timestamps)
        for origin, key in zip(self._records.origin.tolist(), self._keys, strict=True):
            keys[origin] = key.encode()
        known = apply_field_presets(config.input)
        extractor = ValueExtractor(known)
        devices = extractor.extract_values(self._records).devices if known.device_parts else None
        # Records of one device id must share an index, even if their labels differ.
        config = config.with_overrides({"input": {"labels": []}})
        resolver = DeviceAndTimeResolver(config, lambda key: (key or b"").decode())
        return resolver.resolve_records(self._records, devices, keys, self._timestamps)

    def _build_readings(
        self, config: Config, resolved: DevicesAndTimes
    ) -> tuple[pl.DataFrame, list[str]]:
        """Return the numeric readings sorted by time, and the names of their `channel` codes."""
        extracted = ValueExtractor(apply_field_presets(config.input)).extract_values(self._records)
        channel_index, names = factorize_names(extracted.names)
        is_channel = np.array(
            [
                name in config.channels or not (config.channels or METADATA_NAME.search(name))
                for name in names
            ],
            bool,
        ) & np.array(list(map(bool, names)), bool)
        record, channel = extracted.record_index, channel_index[extracted.name_index]
        value = parse_numbers(extracted.raw_values)
        # An ambiguous local time occurs twice in one series.
        is_valid = (resolved.is_valid_record & (resolved.fold == 0))[record]
        readings = pl.DataFrame(
            {
                "record": record,
                "device": resolved.device_index[record],
                "channel": channel,
                "time": resolved.time[record],
                "value": value,
            }
        ).filter(is_valid & is_channel[channel] & np.isfinite(value))
        return readings.sort("time", maintain_order=True), names

    def _find_candidates(self, config: Config) -> dict[str, IntArray]:
        """Return the factorized values of the fields that could be a part of the device id."""
        known, candidates = apply_field_presets(config.input), dict[str, IntArray]()
        excluded = {known.time, known.channel, known.value, known.measurement, known.quality}
        for path, values in self._fields.items():
            if (
                path not in (*excluded, *known.device_fields, *known.ignore, *config.channels)
                and not matches_path(path, field_names.STATUS)
                and holds_for_majority(values[:200], is_possible_id)
                and len(candidates) < _MAX_CANDIDATE_COUNT
            ):
                column = self._keys if path == KEY_FIELD else self._records.get_column(path)
                index, ids = factorize_names(column)
                if 1 < len(ids) <= len(index) / 3:
                    candidates[path] = index
        return candidates

    def _is_id_field(self, path: str) -> bool:
        """Return whether `path` cannot be a measurement."""
        return (
            path == KEY_FIELD
            or is_text_field(self._fields[path][:200])
            or matches_path(path, field_names.POSSIBLE_DEVICE)
        )

    def _is_in_all_records(self, path: str) -> bool:
        return len(self._fields.get(path, ())) == len(self._records.items)


def _select_merged_series(readings: pl.DataFrame) -> pl.DataFrame:
    """Return the readings of the series that often have different values at one time."""
    is_new_value = pl.struct(*_SERIES, "time", "value").is_first_distinct()
    is_new_time = pl.struct(*_SERIES, "time").is_first_distinct()
    count = pl.col("is_conflict").sum().over(_SERIES)
    return readings.with_columns(is_conflict=is_new_value & ~is_new_time).filter(
        count >= _MIN_CONFLICT_COUNT, count >= _MIN_CONFLICT_FRACTION * pl.len().over(_SERIES)
    )


def _find_separating_fields(
    merged: pl.DataFrame, candidates: dict[str, IntArray], is_id_field: Callable[[str], bool]
) -> list[str]:
    """Greedily add the field that leaves the fewest conflicts. Return [] if too many remain."""
    columns = {path: f"field {index}" for index, path in enumerate(candidates)}
    record = merged["record"].to_numpy()
    merged = merged.with_columns(
        pl.Series(columns[p], ids[record]) for p, ids in candidates.items()
    )
    # A measurement with many values also separates readings, but into too many series.
    sizes = merged.group_by(*_SERIES, "time").len().group_by("device").agg(pl.max("len"))
    max_device_count = 2 * sizes["len"].sum()

    def count_conflicts(paths: list[str]) -> int:
        keys = [*_SERIES, "time", *map(columns.__getitem__, paths)]
        return merged.n_unique([*keys, "value"]) - merged.n_unique(keys)

    def count_devices(paths: list[str]) -> int:
        return merged.n_unique(["device", *map(columns.__getitem__, paths)])

    remaining = [p for p in candidates if is_id_field(p) or count_devices([p]) <= max_device_count]
    remaining.sort(key=field_names.rank_id_part)
    selected: list[str] = []
    conflict_count = count_conflicts([])
    max_conflict_count = _MAX_REMAINING_FRACTION * conflict_count
    while conflict_count > max_conflict_count:
        ranks = [
            (count_conflicts(paths), not is_id_field(path), count_devices(paths), position)
            for position, path in enumerate(remaining)
            if (paths := [*selected, path])
        ]
        # Fields that split the readings at random would eventually remove all conflicts, too.
        if not ranks or len(selected) == _MAX_FIELD_COUNT or min(ranks)[0] > 0.8 * conflict_count:
            return []
        conflict_count, *_, position = min(ranks)
        selected.append(remaining.pop(position))
    for path in selected.copy():
        if count_conflicts([other for other in selected if other != path]) <= max_conflict_count:
            selected.remove(path)
    is_named = len(selected) == 1 and is_id_field(selected[0])
    if count_devices(selected) > max_device_count and not is_named:
        return []
    return [path for path in candidates if path in selected]


def _find_alternating_field(readings: pl.DataFrame, candidates: dict[str, IntArray]) -> list[str]:
    """Return a field, if any, whose values alternate between series that never share a time."""
    record, ranks = readings["record"].to_numpy(), {}
    for path, ids in candidates.items():
        differences = readings.with_columns(id=ids[record]).with_columns(
            has_changed=pl.col("id").diff().over(_SERIES) != 0,
            merged=pl.col("value").diff().abs().over(_SERIES),
            separate=pl.col("value").diff().abs().over(*_SERIES, "id"),
        )
        min_smoothing = 0 if matches_path(path, field_names.DEVICE_SCOPE) else _MIN_SMOOTHING
        series = differences.group_by(_SERIES).agg(
            is_merged=(pl.col("separate").count() >= _MIN_ALTERNATING_COUNT)
            & (pl.col("has_changed").mean() >= _MIN_ALTERNATION)
            & (pl.col("merged").mean() > min_smoothing * pl.col("separate").mean())
        )
        if merged_count := series["is_merged"].sum():
            ranks[path] = (merged_count, -ids.max())
    return [max(ranks, key=ranks.__getitem__)] if ranks else []
