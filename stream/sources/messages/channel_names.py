"""Extracts the values of each record, and builds their channel names."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray
from stream.config.input import InputConfig
from stream.sources.messages.field_extraction import (
    FactorizedNames,
    extract_column,
    factorize_names,
    factorize_values,
    flatten_fields,
    to_name,
)
from stream.sources.messages.formats.debezium import COMMIT_TIME_FIELD
from stream.sources.messages.records import MessageRecords
from stream.sources.messages.validation import MAX_NAME_LENGTH, InvalidMessageError


@dataclass(frozen=True)
class ExtractedValues:
    """The unparsed values of a batch of records. The arrays have one entry per value."""

    record_index: IntArray
    #: Index into `names`.
    name_index: IntArray
    raw_values: NDArray[np.object_]
    #: Channel names, not necessarily distinct. None is an ignored field, and "" a missing name.
    names: list[str | None]
    #: Each record's device, if `input.device_parts` takes it from the channel name.
    devices: FactorizedNames | None
    #: By record index.
    errors: dict[int, InvalidMessageError]


class ValueExtractor:
    """Extracts named values by the settings of `input_config`, whose presets must be applied."""

    def __init__(self, input_config: InputConfig) -> None:
        self._config = config = input_config
        descriptive_fields = *config.device_fields, *config.labels
        paths = [config.time, *descriptive_fields, config.quality, config.measurement]
        prefix = f"{config.fields}." if config.fields else ""
        self._ignored_fields = {
            *config.ignore,
            COMMIT_TIME_FIELD,
            *(path.removeprefix(prefix) for path in paths if path and path.startswith(prefix)),
        }
        device_tags = (path.removeprefix(f"{config.tags}.") for path in descriptive_fields)
        #: Tags that do not identify a series. Prometheus repeats the metric name in `__name__`.
        self.non_series_tags = {*device_tags, "__name__", *config.ignore}

    def extract_values(self, records: MessageRecords) -> ExtractedValues:
        return self._extract_long(records) if self._config.channel else self._extract_wide(records)

    def _extract_long(self, records: MessageRecords) -> ExtractedValues:
        """Extract from records that have one value and a field that names its channel."""
        config, devices = self._config, None
        field_index, fields = factorize_names(records.get_column(config.channel or ""))
        if config.device_parts:
            parts = [field.split(".", config.device_parts) for field in fields]
            # The last part is the channel, even if the name has too few parts.
            channel_index, fields = factorize_values(list(map(list.pop, parts)))
            device_index, device_names = factorize_values(list(map(".".join, parts)))
            devices = (device_index[field_index], device_names)
            field_index = channel_index[field_index]
        column = extract_column(records.items, config.value or "")
        raw_values, record_index = np.fromiter(column, object, len(column)), np.arange(len(column))
        name_index, names = self._qualify_names(records, record_index, field_index, fields)
        return ExtractedValues(record_index, name_index, raw_values, names, devices, {})

    def _extract_wide(self, records: MessageRecords) -> ExtractedValues:
        """Extract every field of each record, or of its object at `input.fields`."""
        objects, errors = records.items, {}
        if self._config.fields:
            column = extract_column(objects, self._config.fields)
            objects = [item if type(item) is dict else {} for item in column]
        values = list(chain.from_iterable(map(dict.values, objects)))
        if dict in set(map(type, values)):
            objects = list(objects)
            for index, item in enumerate(objects):
                try:
                    objects[index] = flatten_fields(item)
                except InvalidMessageError as error:
                    objects[index], errors[index] = {}, error
            values = list(chain.from_iterable(map(dict.values, objects)))
        record_index = np.repeat(np.arange(len(objects)), list(map(len, objects)))
        # Records have few distinct shapes (tuples of keys), so keys are factorized once per shape.
        shape_index, shapes = factorize_values(list(map(tuple, objects)))
        key_index, fields = factorize_values(list(chain.from_iterable(shapes)))
        shape_sizes = np.array(list(map(len, shapes)), np.int64)
        sizes = shape_sizes[shape_index]
        offset = (np.cumsum(shape_sizes) - shape_sizes)[shape_index] - (np.cumsum(sizes) - sizes)
        field_index = key_index[np.arange(len(values)) + offset[record_index]]
        name_index, names = self._qualify_names(records, record_index, field_index, fields)
        raw_values = np.fromiter(values, object, len(values))
        return ExtractedValues(record_index, name_index, raw_values, names, None, errors)

    def _qualify_names(
        self,
        records: MessageRecords,
        record_index: IntArray,
        field_index: IntArray,
        fields: list[str],
    ) -> tuple[IntArray, list[str | None]]:
        """Return factorized channel names: `fields[field_index]` with measurement and tags."""
        config = self._config
        uses_tags = config.tags and config.telling_tags != {}
        if not config.measurement and not uses_tags:
            return field_index, [self._build_channel_name("", field, "") for field in fields]
        # A group is a key of `input.telling_tags`: a measurement or a metric name.
        if config.measurement:
            series_index, groups = factorize_names(records.get_column(config.measurement))
        elif config.channel:
            series_index, groups = field_index, fields
        else:
            series_index, groups = np.zeros(len(records.items), int), [""]
        series = [(group, "") for group in groups]
        if uses_tags:
            record_groups = [groups[index] for index in series_index.tolist()]
            tags = extract_column(records.items, config.tags or "")
            suffixes = map(self._format_tag_suffix, record_groups, tags, strict=True)
            series_index, series = factorize_values(list(zip(record_groups, suffixes, strict=True)))
        pair_codes, name_index = np.unique(
            series_index[record_index] * len(fields) + field_index, return_inverse=True
        )
        names = []
        for code in pair_codes.tolist():
            group, suffix = series[code // len(fields)]
            measurement = group if config.measurement else ""
            names.append(self._build_channel_name(measurement, fields[code % len(fields)], suffix))
        return name_index, names

    def _format_tag_suffix(self, group: str, tags: Any) -> str:
        """Return the tags that identify a series of `group`, such as `[path:/var]`, or ""."""
        configured = self._config.telling_tags
        if type(tags) is not dict:
            return ""
        keys = (
            tags.keys() - self.non_series_tags if configured is None else configured.get(group, ())
        )
        pairs = [f"{key}:{to_name(tags[key])}" for key in sorted(keys) if key in tags]
        return f"[{','.join(pairs)}]"[: MAX_NAME_LENGTH + 1] if pairs else ""

    def _build_channel_name(self, measurement: str, field: str, suffix: str) -> str | None:
        if not field or field in self._ignored_fields:
            return None if field else ""
        field = field[: MAX_NAME_LENGTH + 1]
        if measurement and measurement != self._config.main_measurement:
            field = f"{measurement[:MAX_NAME_LENGTH]}.{field}"
        name = field + suffix
        return None if name in self._ignored_fields else name
