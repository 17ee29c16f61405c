"""Classifies the fields of a sample of records by their names and values."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from stream.config.input import InputConfig
from stream.sources.field_names import TIMESTAMP, matches_path
from stream.sources.messages.field_extraction import flatten_fields, parse_numbers, to_name
from stream.sources.messages.records import MessageRecords
from stream.sources.messages.validation import MAX_NAME_LENGTH, InvalidMessageError
from stream.sources.timestamps import INVALID_TIME, parse_times

#: By dotted path, the values that are not null.
FieldValues = dict[str, list[Any]]

#: The fraction of a sample that must have a property. The remainder may be arbitrary.
_MIN_AGREEMENT = 0.8
#: Names that a timestamp may have, but also a gauge or a counter.
_TIME_LIKE_NAME = re.compile(
    r"(?i:(?<!up)(?<!run)time|date|epoch|stamp|(^|[._])(ts?|at|ts_[mun]s)$)|[a-z](At|Ts)$"
)
IDENTIFIER_NAME = re.compile(r"(?i:(^|[._])(id|uuid)$)|[a-z]I[dD]$")
#: Names of identifiers, sequence numbers, versions, status codes and Kafka Connect's fields.
METADATA_NAME = re.compile(
    IDENTIFIER_NAME.pattern
    + r"|(?i:(^|[._])(seq(uence)?_?(no|num|number)?|f_?cnt|lsn|version)$)|[a-z]Version$|^__"
    + r"|(?i:\.statuscode$)"
)
#: The starts of the years 2000 and 2100.
_MIN_PLAUSIBLE_TIME, _MAX_PLAUSIBLE_TIME = 946_684_800_000, 4_102_444_800_000


def collect_field_values(items: Iterable[Any]) -> FieldValues:
    fields: FieldValues = {}
    for item in items:
        with suppress(InvalidMessageError):
            for path, value in flatten_fields(item if type(item) is dict else {}).items():
                if value is not None and len(path) <= MAX_NAME_LENGTH:
                    fields.setdefault(path, []).append(value)
    return fields


def find_common_fields(records: MessageRecords) -> FieldValues:
    """Return the fields that most records have, or that most enclosing messages have."""
    documents = [document for document in records.documents if type(document) is dict]
    common_fields: FieldValues = {}
    for items in (records.items, documents):
        for path, values in collect_field_values(items).items():
            if len(values) >= _MIN_AGREEMENT * len(items):
                common_fields.setdefault(path, values)
    return common_fields


def holds_for_majority(values: Sequence[Any], predicate: Callable[[Any], bool]) -> bool:
    return sum(map(predicate, values)) >= _MIN_AGREEMENT * len(values)


def is_possible_id(value: Any) -> bool:
    return type(value) not in (float, bool) and to_name(value) != ""


def get_numeric_fraction(values: list[Any]) -> float:
    return float(np.isfinite(parse_numbers(np.fromiter(values, object, len(values)))).mean())


def is_text_field(values: list[Any]) -> bool:
    is_string = holds_for_majority(values, lambda value: type(value) is str)
    return is_string and get_numeric_fraction(values) < 1 - _MIN_AGREEMENT


def is_time_field(path: str, values: list[Any], input_config: InputConfig) -> bool:
    """Return whether `values` are timestamps.

    A number could be a duration or an uptime, so it must be a plausible date, unless the field has
    a timestamp's name and `input_config` specifies the unit or format.
    """
    unit, time_format = input_config.time_unit, input_config.time_format
    has_time_name = matches_path(path, TIMESTAMP)
    is_configured = has_time_name and bool(unit or time_format)
    is_unambiguous = is_configured or isinstance(values[0], datetime) or is_text_field(values)
    if not (is_unambiguous or has_time_name or _TIME_LIKE_NAME.search(path)):
        return False
    times, _ = parse_times(values[:200], "UTC", unit, time_format)
    is_plausible = (times >= _MIN_PLAUSIBLE_TIME) & (times < _MAX_PLAUSIBLE_TIME)
    is_valid = times != INVALID_TIME if is_unambiguous else is_plausible
    return bool(is_valid.mean() >= _MIN_AGREEMENT)


def find_measurement_paths(fields: FieldValues, input_config: InputConfig) -> list[str]:
    """Return the paths of the numeric fields, except times, ids and sequence numbers."""
    return [
        path
        for path, values in fields.items()
        if get_numeric_fraction(values) > 1 - _MIN_AGREEMENT
        and not METADATA_NAME.search(path)
        and not is_time_field(path, values, input_config)
    ]
