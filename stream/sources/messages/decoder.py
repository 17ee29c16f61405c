"""Decodes a batch of messages to readings, with counts and rejections for all other input."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress

import numpy as np

from stream.batches.base import IntArray
from stream.batches.readings import InputStatistics, Readings, Rejection
from stream.config import Config
from stream.sources.messages.channel_names import ExtractedValues, ValueExtractor
from stream.sources.messages.device_and_time import DeviceAndTimeResolver, DevicesAndTimes
from stream.sources.messages.field_extraction import get_good_quality_mask, parse_numbers
from stream.sources.messages.formats import MESSAGE_FORMATS, apply_field_presets
from stream.sources.messages.group_matching import NO_GROUP, GroupMatcher
from stream.sources.messages.parser import MessageParser, RawMessages
from stream.sources.messages.records import MessageRecords, extract_records
from stream.sources.messages.validation import MAX_NAME_LENGTH

log = logging.getLogger(__name__)

#: Channel indices for an ignored field, a field that is not configured, a value with no name, and
#: a value of a record that matches no group.
_IGNORED, _UNKNOWN, _UNNAMED, _UNMATCHED = -1, -2, -3, -4
_MAX_WARNING_COUNT = 20


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Disable the collector: documents have no cycles, but their count triggers full passes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class MessageDecoder:
    """Decodes Kafka messages in the format and field layout of `config.input`.

    Each message is decoded once for all groups. Channel indices are those of `GroupChannels`.
    """

    def __init__(self, config: Config) -> None:
        self._config, groups = apply_field_presets(config.input), config.resolve_groups().values()
        self._is_utc = all(group.timezone == "UTC" for group in groups)
        self._parser, self._extractor = MessageParser(config.input), ValueExtractor(self._config)
        self._resolver = DeviceAndTimeResolver(config, self._parser.parse_key)
        # `replay` always writes the fields `time` and `device` beside the channels.
        self._channel_indices = {None: _IGNORED, "time": _IGNORED, "device": _IGNORED, "": _UNNAMED}
        names = list(dict.fromkeys(name for group in groups for name in group.channel_names))
        self._channel_indices |= {name: index for index, name in enumerate(names)}
        self._matcher = GroupMatcher(config, names, _UNKNOWN) if config.groups else None
        #: For each time zone that only groups have: a resolver, and the indices of those groups.
        self._zone_resolvers = [
            (
                DeviceAndTimeResolver(
                    config.with_overrides({"timezone": zone}), self._parser.parse_key
                ),
                [index for index, group in enumerate(groups) if group.timezone == zone],
            )
            for zone in {group.timezone for group in groups} - {config.timezone}
        ]
        self._logged_names: set[str] = set()

    @_pause_gc()
    def decode(
        self,
        values: RawMessages,
        keys: RawMessages,
        timestamps: Sequence[int],
        topics: Sequence[str] | None = None,
    ) -> tuple[Readings, InputStatistics]:
        """Return the readings in message order, and counts and rejections for the other input.

        Raises `SchemaRegistryUnavailableError` if a schema cannot be fetched. The caller can then
        retry the same batch. Without `topics`, no `match` on the topic holds.
        """
        statistics = InputStatistics()
        records = extract_records(
            self._parser.parse_values(values, statistics), self._config.records, statistics
        )
        extracted = self._extractor.extract_values(records)
        resolved = self._resolver.resolve_records(records, extracted.devices, keys, timestamps)
        channel_by_name = [self._channel_indices.get(name, _UNKNOWN) for name in extracted.names]
        channel = np.array(channel_by_name, np.int64)[extracted.name_index]
        if self._matcher:
            group_index = self._matcher.match_records(resolved, records.origin, topics)
            resolved = self._apply_group_timezones(records, timestamps, resolved, group_index)
            # A record with an invalid device has no group. It is rejected for that reason instead.
            has_device = resolved.is_valid_device[resolved.device_index][extracted.record_index]
            value_group = group_index[extracted.record_index]
            is_matched = (value_group != NO_GROUP) & (channel >= 0)
            channel[is_matched] = self._matcher.channel_table[
                value_group[is_matched], channel[is_matched]
            ]
            is_unmatched = has_device & (value_group == NO_GROUP) & (channel != _IGNORED)
            channel[is_unmatched] = _UNMATCHED
            if count := np.count_nonzero(
                ~np.isnan(parse_numbers(extracted.raw_values[is_unmatched]))
            ):
                statistics.reading_counts["no_group"] += int(count)
        self._count_unknown_channels(extracted, channel, statistics)
        self._reject_messages(records, extracted, resolved, channel, statistics)

        valid = np.flatnonzero((channel >= 0) & resolved.is_valid_record[extracted.record_index])
        record_index = extracted.record_index[valid]
        value = parse_numbers(extracted.raw_values[valid])
        if quality_path := self._config.quality:
            value[~get_good_quality_mask(records.get_column(quality_path))[record_index]] = np.nan
        valid_device_index = np.cumsum(resolved.is_valid_device) - 1
        is_valid_device, labels = resolved.is_valid_device.tolist(), resolved.device_labels
        return Readings(
            device_index=valid_device_index[resolved.device_index[record_index]],
            time=resolved.time[record_index],
            channel=channel[valid],
            value=value,
            source_index=records.origin[record_index],
            device_names=list(compress(resolved.device_names, is_valid_device)),
            device_labels=None if labels is None else list(compress(labels, is_valid_device)),
            fold=None if self._is_utc else resolved.fold[record_index],
        ), statistics

    def _apply_group_timezones(
        self,
        records: MessageRecords,
        timestamps: Sequence[int],
        resolved: DevicesAndTimes,
        group_index: IntArray,
    ) -> DevicesAndTimes:
        """Return `resolved` with each record's time parsed in the time zone of its group."""
        for resolver, group_indices in self._zone_resolvers:
            if (is_in_zone := np.isin(group_index, group_indices)).any():
                time, fold, _ = resolver.resolve_times(records, timestamps)
                resolved = replace(
                    resolved,
                    time=np.where(is_in_zone, time, resolved.time),
                    fold=np.where(is_in_zone, fold, resolved.fold),
                )
        return resolved

    def _count_unknown_channels(
        self, extracted: ExtractedValues, channel: IntArray, statistics: InputStatistics
    ) -> None:
        """Count numeric values without a configured channel, and log the first names once each."""
        unknown = np.flatnonzero((channel == _UNKNOWN) | (channel == _UNNAMED))
        unknown = unknown[~np.isnan(parse_numbers(extracted.raw_values[unknown]))]
        if not len(unknown):
            return
        statistics.reading_counts["unknown_channel"] += len(unknown)
        for index in np.unique(extracted.name_index[unknown])[:_MAX_WARNING_COUNT].tolist():
            name = (extracted.names[index] or "")[:MAX_NAME_LENGTH]
            if (
                name
                and name not in self._logged_names
                and len(self._logged_names) < _MAX_WARNING_COUNT
            ):
                self._logged_names.add(name)
                log.warning("Ignoring field %r: it is in neither `channels` nor input.ignore", name)

    def _reject_messages(
        self,
        records: MessageRecords,
        extracted: ExtractedValues,
        resolved: DevicesAndTimes,
        channel: IntArray,
        statistics: InputStatistics,
    ) -> None:
        """Reject, once each, the messages that have an invalid record or no configured channel."""
        rejections: dict[int, Rejection] = {}
        for record_index, error in extracted.errors.items():
            origin = int(records.origin[record_index])
            statistics.reading_counts[error.reason] += 1
            device = resolved.get_device(record_index)
            rejections.setdefault(origin, Rejection(origin, error.reason, error.detail, device))
        counts = np.bincount(extracted.record_index[channel >= 0], minlength=len(records.items))
        for record_index in np.flatnonzero(~resolved.is_valid_record & (counts > 0)).tolist():
            origin = int(records.origin[record_index])
            rejection = self._resolver.make_rejection(resolved, record_index, origin)
            statistics.reading_counts[rejection.reason] += int(counts[record_index])
            rejections.setdefault(origin, rejection)
        if not counts.all():
            # If records name their series, it is normal for only some series to be configured.
            config = self._config
            is_partial = MESSAGE_FORMATS[config.format].has_partial_records
            names_series = is_partial or config.channel or config.measurement
            is_accepted = channel != _UNNAMED if names_series else channel >= 0
            accepted = extracted.record_index[is_accepted | (channel == _UNMATCHED)]
            for origin in np.setdiff1d(records.origin, records.origin[accepted]).tolist():
                if origin not in rejections:
                    statistics.reading_counts["no_channels"] += 1
                    detail = "the message has none of the configured channels"
                    device = resolved.get_device(int(np.searchsorted(records.origin, origin)))
                    rejections[origin] = Rejection(origin, "no_channels", detail, device)
        statistics.rejections += rejections.values()
