"""Finds the fields or columns that describe a device rather than measure it."""

from collections.abc import Mapping, Sequence

import polars as pl

from stream.autoconfig.field_heuristics import METADATA_NAME
from stream.config.input import BUILTIN_MATCH_KEYS, MAX_LABEL_BYTES, MAX_LABELS
from stream.sources import field_names
from stream.sources.field_names import matches_path

#: Without a conventional name, a field needs this many records per device to count as constant.
_MIN_RECORDS_PER_DEVICE = 3
#: The fraction of the devices that must have a value.
_MIN_COVERAGE = 0.8
_EXCLUDED_NAMES = field_names.STATUS + field_names.QUALITY + field_names.UNIT + field_names.LABEL


def find_label_fields(
    device: pl.Series, fields: Mapping[str, pl.Series], device_fields: Sequence[str]
) -> list[str]:
    """Return the `fields` that are constant for each device, those with conventional names first.

    `device` and each field have one entry per record; fields are text, with null for no value. A
    number is a label only under a conventional name, since a set point is constant too.
    """
    device_count = device.n_unique()
    # One of the device fields is the device's own name. The others are its scope.
    names = [path for path in device_fields if not matches_path(path, field_names.DEVICE_LABEL)]
    excluded = {*(names or device_fields)[-1:], *BUILTIN_MATCH_KEYS}
    conventional, others = [], []
    for path, values in fields.items():
        pairs = pl.DataFrame({"device": device, "value": values}).drop_nulls().unique()
        distinct = pairs["value"].unique()
        if (
            path in excluded
            or len(path) > MAX_LABEL_BYTES
            or not _MIN_COVERAGE * device_count <= len(pairs) == pairs["device"].n_unique()
            or (distinct.str.len_bytes() > MAX_LABEL_BYTES).any()
        ):
            continue
        is_number = distinct.str.contains(r"(?i)^(?:[-+]?[\d.,]+(?:e[-+]?\d+)?|true|false)$")
        if matches_path(path, field_names.DEVICE_LABEL):
            if distinct.filter(is_number).str.contains(r"^\d+$").all():
                conventional.append(path)
        elif (
            not is_number.all()
            and not matches_path(path, _EXCLUDED_NAMES)
            and not METADATA_NAME.search(path)
            and 1 < len(distinct) < device_count
            and values.count() >= _MIN_RECORDS_PER_DEVICE * device_count
        ):
            others.append(path)
    return (conventional + others)[:MAX_LABELS]
