"""Infers from a sample of a topic which fields identify a device, and which describe it."""

from typing import Any

import polars as pl

from stream.autoconfig.field_heuristics import (
    IDENTIFIER_NAME,
    holds_for_majority,
    is_possible_id,
    is_text_field,
)
from stream.autoconfig.label_detection import find_label_fields
from stream.autoconfig.record_sample import RecordSample
from stream.batches.base import IntArray
from stream.config import Config
from stream.config.input import KEY_FIELD, InputConfig
from stream.sources import field_names
from stream.sources.field_names import find_path, matches_path
from stream.sources.messages.formats import MESSAGE_FORMATS, apply_field_presets


def detect_device(sample: RecordSample, known: InputConfig) -> dict[str, Any]:
    """Return `device` or `default_device`, or nothing if the record key is the device.

    In order of preference: a field with a device's name, the key, a distinguishing field.
    """
    is_explicit = known.device != MESSAGE_FORMATS[known.format].field_presets.get("device")
    if is_explicit or known.device_parts or known.default_device or known.device in sample.fields:
        return {}
    excluded = {known.time, known.channel, known.value, known.measurement, *known.ignore}
    paths = [
        path
        for path, values in sample.fields.items()
        if path not in excluded
        and (not known.tags or path.startswith(f"{known.tags}."))
        and holds_for_majority(values, is_possible_id)
    ]
    if any(path.endswith((".fstype", ".mountpoint", ".path")) for path in paths):
        # A disk's `device` tag is its block device.
        paths = [path for path in paths if path != f"{known.tags}.device"]
    if path := find_path(paths, field_names.DEVICE):
        return {"device": path}
    has_keys, key_count = holds_for_majority(sample.keys, bool), len(set(sample.keys))
    key_path = next(filter(sample.equals_key, paths), KEY_FIELD if known.device else None)
    # Unlike the key, its fields also identify the devices in a file of history.
    key_fields = _find_key_parts(sample, paths) or key_path
    key_settings = {"device": key_fields} if key_fields else {}
    if has_keys and key_count <= len(sample.keys) / 2:
        return key_settings
    # Keys that do not recur may identify messages, as a table's primary key does.
    if path := _find_distinguishing_path(sample, paths, known):
        return {"device": path}
    if not has_keys:
        return {"default_device": "device"}
    is_row_id = known.format == "debezium" and key_count == len(sample.keys)
    return {"device": [], "default_device": "device"} if is_row_id else key_settings


def detect_labels(sample: RecordSample, config: Config, device_index: IntArray) -> dict[str, Any]:
    """Return `labels`: the fields that describe a device. `device_index` is by record."""
    known = apply_field_presets(config.input)
    excluded = {known.time, known.channel, known.value, known.measurement, known.quality}
    excluded |= {*known.ignore, *config.channels}
    for tags in (known.telling_tags or {}).values():
        excluded.update(f"{known.tags}.{tag}" for tag in tags)
    fields = {
        path: pl.Series(sample.get_names(path), dtype=pl.String).replace("", None)
        for path, values in sample.fields.items()
        if path not in excluded
        and (not known.tags or path.startswith(f"{known.tags}."))
        and holds_for_majority(values[:200], is_possible_id)
        and (matches_path(path, field_names.DEVICE_LABEL) or is_text_field(values[:200]))
    }
    labels = find_label_fields(pl.Series(device_index), fields, known.device_fields)
    return {"labels": labels} if labels else {}


def _find_key_parts(sample: RecordSample, paths: list[str]) -> list[str]:
    """Return the fields whose values, joined by `/`, are every record's key, or none."""
    parts = [key.split("/") for key in sample.keys]
    if len(set(map(len, parts))) > 1 or not 1 < len(parts[0]) <= len(paths):
        return []
    path_by_values = {tuple(sample.get_names(path)): path for path in reversed(paths)}
    matches = [path_by_values.get(values, "") for values in zip(*parts, strict=True)]
    return matches if all(matches) else []


def _find_distinguishing_path(
    sample: RecordSample, paths: list[str], known: InputConfig
) -> str | None:
    """Return the path with recurring ids that best separates records of one series and time."""
    series = sample.get_names(known.channel or known.measurement)
    series_times = list(zip(series, sample.get_names(known.time), strict=True))
    distinct_counts = {}
    for path in sorted(paths, key=lambda path: matches_path(path, field_names.DEVICE_LABEL)):
        ids = sample.get_names(path)
        is_id = is_text_field(sample.fields[path]) or IDENTIFIER_NAME.search(path)
        is_status = matches_path(path, field_names.STATUS)
        if is_id and not is_status and len(set(ids)) <= max(len(ids) / 2, 1):
            distinct_counts[path] = len(set(zip(ids, series_times, strict=True))), len(set(ids))
    # A scope, such as the site, can separate more records than the name that it qualifies.
    named_paths = [
        path
        for path, (_, id_count) in distinct_counts.items()
        if id_count > 1
        and matches_path(path, field_names.POSSIBLE_DEVICE)
        and not matches_path(path, field_names.DEVICE_LABEL)
    ]
    return max(named_paths or distinct_counts, key=distinct_counts.__getitem__, default=None)
