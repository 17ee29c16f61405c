"""Avro payloads, whose schemas are in the registry."""

import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from io import BytesIO
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS
from fastavro.schema import SchemaParseException

from stream.sources.messages.connect import DATE_TYPES, decode_date, decode_decimal
from stream.sources.messages.formats.confluent import PayloadReader, RegistryFormat
from stream.sources.messages.schema_registry import RegisteredSchema, UnusableSchemaError
from stream.sources.messages.validation import MAX_NESTING_DEPTH, InvalidMessageError

#: A truncated payload, a union or enum index out of range, and a string that is not UTF-8.
_PAYLOAD_ERRORS = (EOFError, IndexError, UnicodeDecodeError)
#: `parse_schema` does not check the structure of the JSON, so it also raises built-in exceptions.
_SCHEMA_ERRORS = (SchemaParseException, ValueError, KeyError, TypeError, AttributeError)
_LOGICAL_TYPE_PREFIX = "sensorcast-"


def _make_timestamp_reader(epoch: datetime, nanoseconds_per_unit: int) -> Callable[..., Any]:
    def read_timestamp(count: int, *_: Any) -> datetime | None:
        try:
            return epoch + timedelta(0, 0, count * nanoseconds_per_unit // 1000)
        except OverflowError:
            return None

    return read_timestamp


def _read_decimal(data: bytes, writer_schema: Any, _reader_schema: Any) -> Any:
    return decode_decimal(data, writer_schema.get("scale", 0))


#: By type and logical type. fastavro's own readers reject the whole message for one value that is
#: out of range, even in an unused field, and take quadratic time for a long decimal.
_LOGICAL_READERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("int", "date"): lambda days, *_: decode_date(days),
    # A time of day is neither a reading nor a timestamp.
    ("int", "time-millis"): lambda *_: None,
    ("long", "time-micros"): lambda *_: None,
    ("bytes", "decimal"): _read_decimal,
    ("fixed", "decimal"): _read_decimal,
    **{
        ("long", f"{kind}-{unit}"): _make_timestamp_reader(datetime(1970, 1, 1, tzinfo=zone), size)
        for kind, zone in (("timestamp", UTC), ("local-timestamp", None))
        for unit, size in (("millis", 10**6), ("micros", 10**3), ("nanos", 1))
    },
}
LOGICAL_READERS.update(
    (f"{base}-{_LOGICAL_TYPE_PREFIX}{logical}", reader)
    for (base, logical), reader in _LOGICAL_READERS.items()
)


class AvroFormat(RegistryFormat):
    schema_type = "AVRO"

    @staticmethod
    def create_reader(
        schema: RegisteredSchema, references: list[RegisteredSchema]
    ) -> PayloadReader:
        named_types: dict[str, Any] = {}
        try:
            *dependencies, root = (
                json.loads(entry.schema, object_hook=_normalize_node)
                for entry in (*references, schema)
            )
            # Only a parsed record carries its named types, so a union or a reference at the top
            # level is wrapped in one. That does not change the encoding.
            fields = [{"name": "root", "type": root}]
            for node in (*dependencies, {"type": "record", "name": "_Root", "fields": fields}):
                parsed_schema = fastavro.parse_schema(node, named_types)
        except (*_SCHEMA_ERRORS, RecursionError) as error:
            raise UnusableSchemaError(f"it is invalid Avro: {error}") from None
        _validate_schema(parsed_schema, named_types, set(), 0)
        return partial(_read_payload, parsed_schema)


def _normalize_node(node: dict[str, Any]) -> dict[str, Any]:
    """Select `_LOGICAL_READERS`, and remove what reading with the writer's schema does not use.

    Java accepts a default of the wrong type, which fastavro rejects.
    """
    node.pop("default", None)
    logical_type = node.pop("logicalType", "date" if node.get("connect.name") in DATE_TYPES else "")
    if (str(node.get("type")), str(logical_type)) in _LOGICAL_READERS:
        node["logicalType"] = _LOGICAL_TYPE_PREFIX + logical_type
    return node


def _read_payload(schema: Any, payload: bytes) -> Any:
    stream = BytesIO(payload)
    try:
        wrapper: Any = fastavro.schemaless_reader(stream, schema)
    except _PAYLOAD_ERRORS:
        raise InvalidMessageError("malformed", "the body does not match its Avro schema") from None
    if stream.read(1):
        raise InvalidMessageError("malformed", "the Avro body has trailing bytes")
    return wrapper["root"]


def _validate_schema(
    schema: Any, named_types: dict[str, Any], validated_names: set[str], depth: int
) -> None:
    """Raise `UnusableSchemaError` if a small body could take unbounded time or stack."""
    if depth > MAX_NESTING_DEPTH + 1:
        raise UnusableSchemaError(f"it is recursive or exceeds {MAX_NESTING_DEPTH} nesting levels")
    if isinstance(schema, str):
        if schema in named_types and schema not in validated_names:
            _validate_schema(named_types[schema], named_types, validated_names, depth)
            validated_names.add(schema)
    elif isinstance(schema, list):
        for branch in schema:
            _validate_schema(branch, named_types, validated_names, depth)
    elif schema["type"] == "array" and _has_zero_size(schema["items"], named_types):
        raise UnusableSchemaError("it has an array of zero-size items")
    else:
        field_types = [field["type"] for field in schema.get("fields", ())]
        for child in field_types + [schema[key] for key in ("items", "values") if key in schema]:
            _validate_schema(child, named_types, validated_names, depth + 1)


def _has_zero_size(schema: Any, named_types: dict[str, Any]) -> bool:
    if isinstance(schema, str):
        return (
            _has_zero_size(named_types[schema], named_types)
            if schema in named_types
            else schema == "null"
        )
    if isinstance(schema, list):
        return False
    if schema["type"] == "record":
        return all(_has_zero_size(field["type"], named_types) for field in schema["fields"])
    return bool(schema["type"] == "null" or schema.get("size") == 0)


FORMAT = AvroFormat
