"""Exports the readings of the input topics."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from stream.batches.group_channels import GroupChannels
from stream.batches.readings import Readings
from stream.clock import format_time
from stream.config import Config
from stream.config.base import HOUR
from stream.config.patterns import matches_pattern
from stream.consumers.record_batch import get_decoder_input
from stream.errors import UserError
from stream.investigation.parquet_export import TEXT_PREFIX, open_parquet_export
from stream.sources.messages import MessageDecoder
from stream.topics.time_range_reader import read_time_range

_logger = logging.getLogger(__name__)

#: A record's timestamp may precede its event time by this much, if the device's clock is fast.
CLOCK_SKEW_MS = HOUR


def read_input_readings(
    config: Config, is_selected: Callable[[str], bool], start_ms: int, end_ms: int | None,
    skipped_counts: Counter[str],
) -> Iterator[tuple[Readings, str]]:  # fmt: skip
    """Yield the selected devices' readings from records in a range of timestamps, with the topic.

    `skipped_counts` receives the number of undecodable readings and messages, by reason.
    """
    if not config.input.topics:
        raise UserError("input.topics is not set. Name the topics that contain the readings.")
    decoder = MessageDecoder(config)
    for records in read_time_range(config, config.input.topics, start_ms, end_ms):
        topics = [records[0].topic] * len(records)
        readings, statistics = decoder.decode(*get_decoder_input(records), topics)
        skipped_counts.update(statistics.reading_counts)
        is_match = np.array([is_selected(device) for device in readings.device_names], bool)
        yield readings[is_match[readings.device_index]], topics[0]


def export_topics(config: Config, path: Path, since_ms: int, until_ms: int, pattern: str) -> int:
    """Write the readings with event times in [`since_ms`, `until_ms`). Return the line count."""
    skipped_counts, earliest_time, latest_time = Counter[str](), 2**62, -(2**62)
    # A channel name that several groups have is one column.
    names = [name for _, name in GroupChannels(config).keys]
    columns = {name: index for index, name in enumerate(dict.fromkeys(names))}
    column_by_channel = np.array([columns[name] for name in names])
    is_selected = partial(matches_pattern, pattern=pattern)
    with open_parquet_export(path) as export:
        # A gateway can deliver readings long after their time, so there is no last record to skip.
        for readings, topic in read_input_readings(
            config, is_selected, since_ms - CLOCK_SKEW_MS, None, skipped_counts
        ):
            earliest_time = int(readings.time.min(initial=earliest_time))
            latest_time = int(readings.time.max(initial=latest_time))
            is_in_range = (readings.time >= since_ms) & (readings.time < until_ms)
            readings = replace(readings, channel=column_by_channel[readings.channel])
            is_exported = is_in_range & ~np.isnan(readings.value)
            export.add_readings(_build_frame(readings[is_exported], config, topic))
        if skipped_counts:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items())
            _logger.warning("Not exported, as a worker would not use them either: %s.", counts)
        if export.reading_count:
            return export.write_table(list(columns))
    hint = "Check --since, --until and --device."
    if earliest_time <= latest_time:
        hint = (
            f"The readings that arrived since then have times from {format_time(earliest_time)}"
            f" to {format_time(latest_time)}: set --since and --until to cover them."
        )
    raise UserError(
        f"No device that matches {pattern!r} has a reading from {format_time(since_ms)} on and "
        f"within --until. {hint}"
    )


def _build_frame(readings: Readings, config: Config, topic: str) -> pl.DataFrame:
    def gather_text(by_device: Sequence[str | None]) -> pl.Series:
        return pl.Series(by_device, dtype=pl.String).gather(readings.device_index)

    device_labels = readings.device_labels or [{}] * len(readings.device_names)
    text = {
        name: gather_text([labels.get(name) for labels in device_labels])
        for name in config.input.labels
    }
    if len(config.input.topics) > 1 and any(
        "topic" in each.match for each in config.groups.values()
    ):
        text["topic"] = gather_text([topic] * len(device_labels))
    columns = {
        "time": readings.time,
        "device": gather_text(readings.device_names),
        "channel": readings.channel,
        "value": readings.value,
        **{TEXT_PREFIX + name: column for name, column in text.items()},
    }
    return pl.DataFrame(columns if readings.fold is None else columns | {"fold": readings.fold})
