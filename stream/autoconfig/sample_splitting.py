"""Adds the labels and groups of a sample to a config, and splits the sample by those groups.

Groups are searched for only if the config sets neither `groups` nor `channels`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from stream.autoconfig.arrival_statistics import ArrivalStatistics
from stream.autoconfig.group_detection import find_groups
from stream.autoconfig.label_detection import find_label_fields
from stream.batches.readings import Readings
from stream.config import Config
from stream.config.group_completion import (
    combine_group_configs,
    merge_group_configs,
    name_group_in_errors,
)
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import matches_path
from stream.sources.files.group_tables import build_group_tables
from stream.sources.files.raw_table import RawTable
from stream.sources.files.table_builder import identify_lines
from stream.sources.table import GroupTables, ReadingTable

#: The number of leading cells in which a column without a conventional name must have text.
_PROBE_CELL_COUNT = 200


def remove_groups(config: Config) -> Config:
    """Return `config` as one group. It lists the groups' channels only if each group has some."""
    if not config.groups:
        return config
    settings = config.model_dump(exclude_unset=True, exclude={"groups", "channels"})
    if all(group.channels for group in config.resolve_groups().values()):
        settings["channels"] = list(combine_group_configs(config).channels)
    return Config.from_settings(settings)


def detect_file_groups(raw_table: RawTable, config: Config) -> GroupTables:
    """Return the file's tables under `config`, with the labels and groups that are found."""
    if "labels" not in config.input.model_fields_set:
        config = _add_file_labels(raw_table.copy(), config)
    tables = build_group_tables(raw_table.copy(), config, None)
    if config.groups or config.channels:
        return tables
    matches = find_groups(replace(tables[None], config=config))
    if not matches:
        return tables
    return build_group_tables(raw_table, config.with_overrides(_to_settings(matches)), None)


def detect_topic_groups(
    readings: Readings, timestamps: list[int], detected: Config, explicit: Config
) -> tuple[Config, list[ArrivalStatistics]]:
    """Return the config with each group's channels and step, and each group's sample.

    `readings` were decoded under `detected`, which was inferred from `remove_groups(explicit)`.
    """
    readings = readings[~np.isnan(readings.value)]
    if not len(readings):
        raise UserError("The newest messages have no numeric channel values. Check `channels`.")
    settings = explicit.model_dump(exclude_unset=True, include={"groups", "channels"})
    if not explicit.groups and not explicit.channels:
        settings = _to_settings(find_groups(ReadingTable.from_readings(readings, detected)))
    if not settings.get("groups"):
        arrivals = ArrivalStatistics.from_messages(readings, timestamps, detected)
        return arrivals.table.config, [arrivals]
    config = Config.from_settings(
        detected.model_dump(exclude_unset=True, exclude={"channels"}) | settings
    )
    topic = config.input.topics[0] if len(config.input.topics) == 1 else None
    labels = readings.device_labels or [{}] * len(readings.device_names)
    group_names = [
        config.find_group(device, topic, device_labels)
        for device, device_labels in zip(readings.device_names, labels, strict=True)
    ]
    samples = {}
    for name, group_config in config.resolve_groups().items():
        is_member = np.array([each == name for each in group_names])[readings.device_index]
        if is_member.any():
            with name_group_in_errors(name):
                samples[name] = _measure_group(
                    readings[is_member], timestamps, detected, group_config
                )
    if not samples:
        raise UserError("No message in the sample matches a group. Check each `match`.")
    configs = {name: sample.table.config for name, sample in samples.items()}
    return merge_group_configs(config, configs), list(samples.values())


def _measure_group(
    readings: Readings, timestamps: list[int], detected: Config, config: Config
) -> ArrivalStatistics:
    """Measure a group's `readings`, whose channel indices refer to `detected.channels`."""
    names = detected.channel_names
    if not config.channels:
        config = config.with_overrides(
            {"channels": [names[i] for i in np.unique(readings.channel)]}
        )
    indices = {name: index for index, name in enumerate(config.channels)}
    channel = np.array([indices.get(name, -1) for name in names])[readings.channel]
    if np.all(channel < 0):
        raise UserError("The newest messages have none of its `channels`.")
    return ArrivalStatistics.from_messages(
        replace(readings, channel=channel)[channel >= 0], timestamps, config
    )


def _to_settings(matches: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {"groups": {name: {"match": match} for name, match in matches.items()}}


def _add_file_labels(raw_table: RawTable, config: Config) -> Config:
    flat_config = combine_group_configs(config)
    keys = identify_lines(raw_table, flat_config, None)
    channels = set(map(raw_table.find_column, flat_config.channels))
    fields = {
        name: raw_table.join_columns([name])
        for name in raw_table.column_names
        if name in (*keys.remaining_columns, *keys.layout.devices)
        and name not in channels
        and _is_possible_label(raw_table[name])
    }
    labels = find_label_fields(pl.Series(keys.device), fields, keys.layout.devices)
    return config.with_defaults({"input": {"labels": labels}}) if labels else config


def _is_possible_label(column: pl.Series) -> bool:
    if matches_path(column.name, field_names.DEVICE_LABEL):
        return column.dtype == pl.String or column.dtype.is_numeric()
    probe = column.drop_nulls().head(_PROBE_CELL_COUNT)
    return column.dtype == pl.String and bool(probe.cast(pl.Float64, strict=False).has_nulls())
