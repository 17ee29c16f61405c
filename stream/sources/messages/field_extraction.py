"""Extracts columns from lists of records.

The batch functions first try a fast path for homogeneous input, which loops in C, and fall back to
converting each value in Python. Both paths return the same result.
"""

from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.sources.messages.validation import (
    MAX_NAME_LENGTH,
    MAX_NESTING_DEPTH,
    InvalidMessageError,
)
from stream.sources.value_codes import is_bad_in_any_convention, is_good_quality, parse_number

#: An index for each entry, and the distinct names that it refers to.
FactorizedNames = tuple[IntArray, list[str]]

_VALUE_KEYS = frozenset(("value", "Value", "v"))
_QUALITY_KEYS = frozenset(("quality", "Quality", "q", "statusCode", "StatusCode"))


def get_path_value(record: Any, path: str) -> Any:
    """Return the value at a dotted `path`, or None. A key may itself contain dots."""
    while type(record) is dict:
        if path in record:
            return record[path]
        head, _, path = path.partition(".")
        record = record.get(head) if path else None
    return None


def extract_column(records: Sequence[dict[str, Any]], path: str) -> list[Any]:
    """Return `get_path_value` of each record."""
    try:
        return list(map(itemgetter(path), records))
    except KeyError:
        head, dot, tail = path.partition(".")
    if not dot:
        return [record.get(path) for record in records]
    try:
        return [record[path] if path in record else record[head][tail] for record in records]
    except KeyError, TypeError:
        return [get_path_value(record, path) for record in records]


def factorize_values(values: Sequence[Hashable]) -> tuple[IntArray, list[Any]]:
    """Return each value's index into the distinct values, and those in order of appearance."""
    distinct = list(dict.fromkeys(values))
    index_by_value = dict(zip(distinct, range(len(distinct)), strict=True))
    return np.fromiter(map(index_by_value.__getitem__, values), np.int64, len(values)), distinct


def to_name(value: Any) -> str:
    """Return an id or a name as a string, which is empty if `value` cannot be a name."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and value.bit_length() > MAX_NAME_LENGTH:
        return ""
    return str(value) if isinstance(value, str | int | float | UUID) else ""


def factorize_names(values: Sequence[Any]) -> FactorizedNames:
    """Return `factorize_values` of `values` converted by `to_name`."""
    types = set(map(type, values))
    if types not in ({str}, {int}, {bool}):
        return factorize_values(list(map(to_name, values)))
    value_index, distinct = factorize_values(values)
    if types == {str}:
        return value_index, distinct
    name_index, names = factorize_values(list(map(to_name, distinct)))
    return name_index[value_index], names


def parse_numbers(values: NDArray[np.object_]) -> FloatArray:
    """Return `values` as floats: booleans as 1 and 0, strings parsed, and NaN for the rest."""
    try:
        return values.astype(np.float64)
    except ValueError, TypeError, OverflowError:
        return np.fromiter(map(parse_number, values), np.float64, len(values))


def get_good_quality_mask(qualities: Sequence[Any]) -> BoolArray:
    """Return `is_good_quality` of each value. None is good."""
    index, distinct = factorize_names(qualities)
    return np.array(list(map(is_good_quality, distinct)), bool)[index]


def _mask_bad_value(fields: dict[str, Any]) -> dict[str, Any]:
    """Apply the quality in a nested object such as `{"value": 0, "quality": "Bad"}`."""
    if any(is_bad_in_any_convention(to_name(fields.get(key))) for key in _QUALITY_KEYS):
        return fields | dict.fromkeys(_VALUE_KEYS.intersection(fields))
    return fields


def flatten_fields(fields: dict[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Return the leaves of nested objects by dotted path, or raise `InvalidMessageError`."""
    if depth > MAX_NESTING_DEPTH or len(prefix) > MAX_NAME_LENGTH:
        raise InvalidMessageError(
            "too_deep",
            f"a field path exceeds {MAX_NESTING_DEPTH} levels or {MAX_NAME_LENGTH} characters",
        )
    if depth and not _QUALITY_KEYS.isdisjoint(fields):
        fields = _mask_bad_value(fields)
    leaves = {}
    for key, value in fields.items():
        if type(value) is dict:
            leaves.update(flatten_fields(value, f"{prefix}{key}.", depth + 1))
        else:
            leaves[prefix + key] = value
    return leaves
