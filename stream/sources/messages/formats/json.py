"""JSON with any field layout. Dialects with a fixed layout subclass `JsonFormat`."""

import codecs
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from stream.sources.messages.connect import (
    FieldConverter,
    convert_fields,
    iter_field_converters,
    unwrap_connect_envelope,
)
from stream.sources.messages.formats.base import MessageFormat
from stream.sources.messages.validation import InvalidMessageError
from stream.sources.messages.wire_format import remove_json_prefix

#: How Kafka Connect starts an envelope, and separates the schema from the payload.
_SCHEMA_START, _PAYLOAD_START = b'{"schema":', b',"payload":'


def parse_json(value: bytes) -> Any:
    """Return the document, without a Connect envelope or a schema registry prefix.

    `NaN` and `1e999` are accepted, so the other fields are not lost.
    """
    if value.startswith(_SCHEMA_START) and value.endswith(b"}"):
        with suppress(ValueError):
            schema, _, payload = value[len(_SCHEMA_START) : -1].partition(_PAYLOAD_START)
            return convert_fields(from_json(payload), _get_field_converters(schema))
    if not value.startswith((b"{", b"[")):
        value = remove_json_prefix(value).removeprefix(codecs.BOM_UTF8)
    try:
        return unwrap_connect_envelope(from_json(value))
    except ValueError as error:
        # The parser raises one exception type, so only its text identifies the depth limit.
        reason = "too_deep" if "recursion limit" in str(error) else "malformed"
        raise InvalidMessageError(reason, f"invalid JSON: {error}") from None


@lru_cache(32)
def _get_field_converters(schema: bytes) -> list[FieldConverter]:
    """Parse each Connect `schema` once: it is repeated in every message, and dominates its size."""
    return list(iter_field_converters(from_json(schema)))


class JsonFormat(MessageFormat):
    def parse_value(self, value: bytes) -> Any:
        return parse_json(value)

    def parse_batch(self, values: list[bytes]) -> list[Any]:
        if values and not values[0].startswith((b"{", b"[")):
            values = list(map(remove_json_prefix, values))
        if values and values[0].startswith(_SCHEMA_START):
            return list(map(parse_json, values))
        # No Python bytecode runs between messages.
        return list(map(from_json, values))


FORMAT = JsonFormat
