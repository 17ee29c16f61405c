"""Infers from a sample of a topic where its values are, and which of them are channels."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stream.autoconfig.field_heuristics import (
    FieldValues,
    collect_field_values,
    find_measurement_paths,
    get_numeric_fraction,
    holds_for_majority,
    is_text_field,
)
from stream.autoconfig.record_sample import RecordSample
from stream.config.input import InputConfig
from stream.config.root import MAX_CHANNELS
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import find_path, matches_path
from stream.sources.messages.channel_names import ValueExtractor
from stream.sources.messages.field_extraction import get_path_value, to_name
from stream.sources.messages.formats import MESSAGE_FORMATS
from stream.sources.messages.validation import MAX_NAME_LENGTH
from stream.sources.text_formatting import format_names
from stream.sources.value_codes import is_known_quality_convention

_logger = logging.getLogger(__name__)

#: A number of up to eight bytes in base64. Padding or a symbol distinguishes it from a word.
_BASE64_NUMBER = re.compile(r"(?=.*[=+/])(?:[A-Za-z0-9+/=]{4}){1,3}")
#: The decoded payload's fields in ChirpStack, and in version 2 of The Things Network.
_LORAWAN_PAYLOAD_PATH = re.compile(r"(?:object|payload_fields|decoded_payload)\.")
#: A quality field has a few codes, unlike a measurement with such a name.
_MAX_QUALITY_CODE_COUNT = 8


def detect_layout(sample: RecordSample, known: InputConfig) -> dict[str, Any]:
    """Return `channel` and `value` for one reading per record, or `fields` for nested ones."""
    if known.channel or known.fields:
        return {}
    fields, items = sample.fields, sample.records.items
    quality = find_path(fields, field_names.QUALITY)
    device = find_path(fields, field_names.DEVICE)
    excluded = {known.time, *known.device_fields, device, *known.ignore, *known.labels}
    numeric_paths = find_measurement_paths(collect_field_values(items), known)
    numeric_paths = [path for path in numeric_paths if path not in excluded]
    text_paths = [
        path
        for path, values in fields.items()
        if is_text_field(values) and path not in excluded and not sample.equals_key(path)
    ]
    channel = find_path(text_paths, field_names.POSSIBLE_CHANNEL)
    value = find_path(numeric_paths, field_names.VALUE)
    other_paths = [path for path in numeric_paths if path not in (value, quality)]
    if channel and value and (not other_paths or _is_channel_field(sample, channel, device, known)):
        if other_paths:
            _logger.info("Omitting fields beside each record's one reading: %.1000s.", other_paths)
        return {"channel": channel, "value": value}
    # Beside a LoRaWAN port number, all but the decoded payload is radio metadata.
    if find_path(fields, ("f?port",)):
        numeric_paths = list(filter(_LORAWAN_PAYLOAD_PATH.match, numeric_paths)) or numeric_paths
    parent = numeric_paths[0].rpartition(".")[0] if numeric_paths else ""
    while parent and not all(path.startswith(f"{parent}.") for path in numeric_paths):
        parent = parent.rpartition(".")[0]
    is_nested = parent and any(type(get_path_value(item, parent)) is dict for item in items)
    return {"fields": parent} if is_nested else {}


def detect_quality(sample: RecordSample, known: InputConfig) -> dict[str, Any]:
    """Return `quality`: a top-level field with such a name and known codes."""
    paths = [path for path in sample.fields if known.channel or "." not in path]
    path = find_path((path for path in paths if path not in known.ignore), field_names.QUALITY)
    if known.quality or not path:
        return {}
    codes = Counter(map(to_name, sample.fields[path]))
    is_code = known.channel or len(codes) <= _MAX_QUALITY_CODE_COUNT
    return {"quality": path} if is_code and is_known_quality_convention(codes) else {}


def detect_channels(sample: RecordSample, known: InputConfig, notes: list[str]) -> dict[str, Any]:
    """Return the top-level `channels`, and `input.ignore` for the other numeric fields."""
    extracted = ValueExtractor(known).extract_values(sample.records)
    columns = (
        extracted.record_index.tolist(),
        extracted.name_index.tolist(),
        extracted.raw_values,
    )
    entries = list(zip(*columns, strict=True))
    if MESSAGE_FORMATS[known.format].has_reversed_fields:
        # The stable sort restores the order of the records, but not of their fields.
        entries.reverse()
        entries.sort(key=lambda entry: entry[0])
    fields: FieldValues = {}
    for _, name_index, value in entries:
        name = extracted.names[name_index]
        if name and len(name) <= MAX_NAME_LENGTH and value is not None and name not in known.labels:
            fields.setdefault(name, []).append(value)
    channels = find_measurement_paths(fields, known)
    omitted = [name for name in fields if name not in channels]
    if encoded := [name for name in omitted if _is_encoded_decimal(fields[name])]:
        notes.append(
            f"Check this: {format_names(encoded)} look like Kafka Connect decimals, whose "
            "scale is unknown without a schema. To use them, set decimal.handling.mode=double "
            "in Debezium, or decimal.format=NUMERIC in the converter."
        )
        _logger.warning("%s", notes[-1])
    if not channels:
        raise UserError("The messages contain no numbers. Check input.fields and input.value.")
    if len(channels) > MAX_CHANNELS:
        raise UserError(
            f"The messages have {len(channels)} channels, but the maximum is {MAX_CHANNELS}. "
            "Select some with --set 'channels=[a, b]', or set input.device."
        )
    if omitted:
        _logger.info("Omitting fields that are text, lists, times or ids: %.1000s.", omitted)
    ignored = [name for name in omitted if get_numeric_fraction(fields[name])][:MAX_CHANNELS]
    return {"channels": channels, "input": {"ignore": ignored} if ignored else {}}


def _is_channel_field(
    sample: RecordSample, path: str, device_path: str | None, known: InputConfig
) -> bool:
    """Return whether `path` varies within a device and time, or a device if unambiguous."""
    device_path = known.device_fields[-1] if known.device_fields else device_path
    devices = sample.get_names(device_path) if device_path else sample.keys
    if matches_path(path, field_names.UNAMBIGUOUS_CHANNEL):
        groups: Sequence[Any] = devices
    elif holds_for_majority(devices, bool):
        groups = list(zip(devices, sample.get_names(known.time), strict=True))
    else:
        return False
    return len(set(zip(groups, sample.get_names(path), strict=True))) > 1.5 * len(set(groups))


def _is_encoded_decimal(values: list[Any]) -> bool:
    return holds_for_majority(values, lambda value: bool(_BASE64_NUMBER.fullmatch(to_name(value))))
