"""Kafka Connect's JSON envelope, and the logical types that need their schema to be decoded."""

import math
from base64 import b64decode
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from stream.sources.messages.validation import MAX_NESTING_DEPTH

#: The keys from a document to a field, and the function that decodes its value.
FieldConverter = tuple[tuple[str, ...], Callable[[Any], Any]]

DATE_TYPES = ("org.apache.kafka.connect.data.Date", "io.debezium.time.Date")
_DECIMAL_TYPE = "org.apache.kafka.connect.data.Decimal"
_MAX_DECIMAL_BYTES = 128


def decode_decimal(unscaled: Any, scale: Any) -> Any:
    """Return a two's complement integer, as bytes or base64, divided by `10**scale`.

    The result is NaN if it is invalid. A number is already decoded, and is returned unchanged.
    """
    if not isinstance(unscaled, str | bytes):
        return unscaled
    try:
        data = b64decode(unscaled, validate=True) if isinstance(unscaled, str) else unscaled
        if not 0 < len(data) <= _MAX_DECIMAL_BYTES:
            return math.nan
        return float(f"{int.from_bytes(data, signed=True)}e{-int(scale)}")
    except ValueError, TypeError, OverflowError:
        return math.nan


def decode_date(days: Any) -> datetime | None:
    """Return the local midnight `days` after 1970-01-01, or None if that is invalid."""
    try:
        return datetime(1970, 1, 1) + timedelta(days)
    except ValueError, TypeError, OverflowError:
        return None


def get_type_converter(type_name: Any, parameters: Any) -> Callable[[Any], Any] | None:
    """Return the decoder for a logical type, or None if its values can be used as they are."""
    if type_name == _DECIMAL_TYPE and type(parameters) is dict:
        return partial(decode_decimal, scale=parameters.get("scale"))
    return decode_date if type_name in DATE_TYPES else None


def iter_field_converters(schema: Any, path: tuple[str, ...] = ()) -> Iterator[FieldConverter]:
    """Yield a converter for each field of a Connect struct `schema` that has a logical type."""
    fields = schema.get("fields") if type(schema) is dict else None
    for field in fields if type(fields) is list and len(path) <= MAX_NESTING_DEPTH else ():
        if type(field) is dict and type(name := field.get("field")) is str:
            if convert := get_type_converter(field.get("name"), field.get("parameters")):
                yield (*path, name), convert
            elif "fields" in field:
                yield from iter_field_converters(field, (*path, name))


def convert_fields(document: Any, converters: list[FieldConverter]) -> Any:
    """Apply `converters` to `document` in place, and return it."""
    for path, convert in converters:
        parent = document
        for key in path[:-1]:
            parent = parent.get(key) if type(parent) is dict else None
        if type(parent) is dict and path[-1] in parent:
            parent[path[-1]] = convert(parent[path[-1]])
    return document


def unwrap_connect_envelope(document: Any) -> Any:
    """Return the decoded payload of an envelope, or any other `document` unchanged."""
    if type(document) is not dict or document.keys() != {"schema", "payload"}:
        return document
    converters = list(iter_field_converters(document["schema"]))
    # The payload is converted in place, so the schema must not be applied a second time.
    document["schema"] = None
    return convert_fields(document["payload"], converters)
