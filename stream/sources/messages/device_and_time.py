"""Resolves the device and the time of each record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream.batches.base import BoolArray, IntArray
from stream.batches.readings import Labels, Rejection
from stream.config import Config
from stream.config.base import MINUTE, SECOND
from stream.config.input import KEY_FIELD
from stream.sources.messages.field_extraction import (
    FactorizedNames,
    factorize_names,
    factorize_values,
    parse_numbers,
)
from stream.sources.messages.formats import MESSAGE_FORMATS, apply_field_presets
from stream.sources.messages.formats.base import TIME_OFFSET_FIELD
from stream.sources.messages.parser import RawMessages
from stream.sources.messages.records import MessageRecords
from stream.sources.messages.validation import MAX_NAME_LENGTH
from stream.sources.timestamps import INVALID_TIME, convert_epoch_times, parse_times
from stream.state.device_labels import truncate_label

#: An ambiguous local time resolves to its UTC time that is this close to the Kafka timestamp.
_FOLD_TOLERANCE_MS = 10 * MINUTE


@dataclass(frozen=True)
class DevicesAndTimes:
    """The device and the time of each record of a batch."""

    #: Index into `device_names`.
    device_index: IntArray
    time: IntArray
    fold: IntArray
    #: The unparsed times. Empty if `input.time` is not set.
    raw_times: Sequence[Any]
    #: Ids, including invalid ones. They are distinct, unless their `device_labels` differ.
    device_names: list[str]
    #: One entry for each of `device_names`.
    is_valid_device: BoolArray
    #: One entry for each of `device_names`, or None without `input.labels`.
    device_labels: list[Labels] | None

    @property
    def is_valid_record(self) -> BoolArray:
        return self.is_valid_device[self.device_index] & (self.time != INVALID_TIME)

    def get_device(self, record_index: int) -> str | None:
        """Return a record's device, or None if its id is invalid."""
        index = self.device_index[record_index]
        return self.device_names[index] if self.is_valid_device[index] else None


class DeviceAndTimeResolver:
    """Reads devices and times from record fields, falling back to Kafka keys and timestamps."""

    def __init__(self, config: Config, parse_key: Callable[[bytes | None], str]) -> None:
        self._config = apply_field_presets(config.input)
        self._timezone, self._parse_key = config.timezone, parse_key
        #: A preset time field is optional, but an explicitly configured one is required.
        self._is_time_required = config.input.time is not None

    def resolve_records(
        self,
        records: MessageRecords,
        embedded_devices: FactorizedNames | None,
        keys: RawMessages,
        timestamps: Sequence[int],
    ) -> DevicesAndTimes:
        """Return each record's device and time. `embedded_devices` come from channel names."""
        device_index, names = self._resolve_devices(records, embedded_devices, keys)
        if (default_device := self._config.default_device) and "" in names:
            merged_index, names = factorize_values([name or default_device for name in names])
            device_index = merged_index[device_index]
        labels = None
        if self._config.labels:
            device_index, names, labels = self._resolve_labels(records, keys, device_index, names)
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        is_valid = (lengths > 0) & (lengths <= MAX_NAME_LENGTH)
        return DevicesAndTimes(
            device_index, *self.resolve_times(records, timestamps), names, is_valid, labels
        )

    def _resolve_devices(
        self, records: MessageRecords, embedded_devices: FactorizedNames | None, keys: RawMessages
    ) -> FactorizedNames:
        if self._config.device is None:
            return embedded_devices or self._get_id_part(records, KEY_FIELD, keys)
        device_index, names = np.zeros_like(records.origin), [""]
        for position, path in enumerate(self._config.device_fields):
            # After another field, the channel field stands for its `input.device_parts`.
            embedded = embedded_devices if position and path == self._config.channel else None
            part_index, parts = embedded or self._get_id_part(records, path, keys)
            if not position:
                device_index, names = part_index, parts
                continue
            codes, pair_index = np.unique(
                device_index * len(parts) + part_index, return_inverse=True
            )
            pairs = ((names[code // len(parts)], parts[code % len(parts)]) for code in codes)
            name_index, names = factorize_values(["/".join(p) if all(p) else "" for p in pairs])
            device_index = name_index[pair_index]
        return device_index, names

    def _resolve_labels(
        self, records: MessageRecords, keys: RawMessages, device_index: IntArray, names: list[str]
    ) -> tuple[IntArray, list[str], list[Labels]]:
        """Return each record's index into the distinct pairs of id and labels, and those pairs."""
        columns, pair_index, first_records = {}, device_index, device_index[:0]
        for path in self._config.labels:
            value_index, values = self._get_id_part(records, path, keys)
            columns[path] = value_index, np.array(list(map(truncate_label, values)), object)
            _, first_records, pair_index = np.unique(
                pair_index * len(values) + value_index, return_index=True, return_inverse=True
            )
        value_lists = (values[index[first_records]].tolist() for index, values in columns.values())
        set_index, value_sets = factorize_values(list(zip(*value_lists, strict=True)))
        label_sets = [
            {path: value for path, value in zip(columns, values, strict=True) if value}
            for values in value_sets
        ]
        pair_names = list(map(names.__getitem__, device_index[first_records].tolist()))
        return pair_index, pair_names, list(map(label_sets.__getitem__, set_index.tolist()))

    def _get_id_part(
        self, records: MessageRecords, path: str, keys: RawMessages
    ) -> FactorizedNames:
        """Return each record's value of one of the device fields or labels."""
        if path == KEY_FIELD:
            key_index, distinct_keys = factorize_values(keys)
            name_index, names = factorize_names(list(map(self._parse_key, distinct_keys)))
            return name_index[key_index[records.origin]], names
        ids = records.get_column(path)
        if self._config.tags and None in ids:
            pairs = zip(ids, records.get_column(f"{self._config.tags}.{path}"), strict=True)
            ids = [tag if field is None else field for field, tag in pairs]
        return factorize_names(ids)

    def resolve_times(
        self, records: MessageRecords, timestamps: Sequence[int]
    ) -> tuple[IntArray, IntArray, Sequence[Any]]:
        """Return each record's time, fold and unparsed time."""

        def get_kafka_times(offset_ms: Any = 0) -> IntArray:
            times = np.asarray(timestamps, np.float64)[records.origin]
            return convert_epoch_times(np.where(times < 0, np.nan, times + offset_ms), "ms")

        if not self._config.time:
            return get_kafka_times(), np.zeros_like(records.origin), ()
        raw_times = records.get_column(self._config.time)
        time, fold = self._parse_times(raw_times)
        if not self._is_time_required and INVALID_TIME in time:
            offsets = parse_numbers(np.fromiter(records.get_column(TIME_OFFSET_FIELD), object))
            kafka_times = get_kafka_times(np.nan_to_num(offsets).clip(-1e12, 1e12) * SECOND)
            time = np.where([raw is None for raw in raw_times], kafka_times, time)
        if fold.any():
            delay = get_kafka_times().astype(np.float64) - time
            is_first, is_second = np.abs([delay, delay - fold]) <= _FOLD_TOLERANCE_MS
            time, fold = time + fold * is_second, fold * ~(is_first | is_second)
        return time, fold, raw_times

    def _parse_times(self, raw_times: list[Any]) -> tuple[IntArray, IntArray]:
        """Return times and folds, parsing each distinct string once."""
        if not self._config.time_unit and not self._config.time_format:
            raw_times = MESSAGE_FORMATS[self._config.format].normalize_times(raw_times)
        index: IntArray | slice = slice(None)
        if set(map(type, raw_times)) == {str}:
            index, raw_times = factorize_values(raw_times)
        time, fold = parse_times(
            raw_times, self._timezone, self._config.time_unit, self._config.time_format
        )
        return time[index], fold[index]

    def make_rejection(
        self, resolved: DevicesAndTimes, record_index: int, message_index: int
    ) -> Rejection:
        """Return the rejection for a record whose device or time is invalid."""
        device, config = resolved.device_names[resolved.device_index[record_index]], self._config
        if not device:
            fields = "` or `".join(config.device_fields)
            source = f"field `{fields}`" if fields else "the message"
            detail = f"{source} has no device id; check input.device and input.default_device"
            return Rejection(message_index, "no_device", detail)
        if len(device) > MAX_NAME_LENGTH:
            detail = f"the device id exceeds {MAX_NAME_LENGTH} characters"
            return Rejection(message_index, "bad_device", detail)
        raw_time = resolved.raw_times[record_index] if config.time else None
        if raw_time is None:
            source = f"field `{config.time}`" if config.time else "the Kafka timestamp"
            detail = f"{source} is missing; check input.time"
            return Rejection(message_index, "no_time", detail, device)
        value = repr(raw_time[:64]) if isinstance(raw_time, str) else "the value"
        detail = (
            f"{value} in field `{config.time}` is not a valid time; "
            "check input.time_format and input.time_unit"
        )
        return Rejection(message_index, "bad_time", detail, device)
