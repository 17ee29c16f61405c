"""The base of the formats whose schemas are in a schema registry."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from stream.config.input import InputConfig
from stream.sources.messages.formats.base import MessageFormat
from stream.sources.messages.schema_registry import (
    RegisteredSchema,
    SchemaAccessDeniedError,
    SchemaRegistryClient,
    UnusableSchemaError,
    format_schema_id,
)
from stream.sources.messages.validation import InvalidMessageError
from stream.sources.messages.wire_format import get_schema_prefix

#: Returns the document of a payload, or raises `InvalidMessageError`.
PayloadReader = Callable[[bytes], Any]

_MAX_CACHED_SCHEMAS = 1000
#: An unknown or unusable schema id is requested again after this time.
_FAILURE_CACHE_SECONDS = 10


class RegistryFormat(MessageFormat):
    """Parses each value and key with the subclass for the type of its own schema."""

    #: The registry's `schemaType`.
    schema_type: ClassVar[str]

    def __init__(self, input_config: InputConfig) -> None:
        self._registry = SchemaRegistryClient(input_config.registry)
        #: By schema prefix.
        self._readers: dict[bytes, PayloadReader] = {}
        #: By schema prefix: the monotonic expiry time, and the detail of the rejection.
        self._failures: dict[bytes, tuple[float, str]] = {}

    @staticmethod
    def create_reader(
        schema: RegisteredSchema, references: list[RegisteredSchema]
    ) -> PayloadReader:
        """Return a reader, or raise `UnusableSchemaError`. Each reference follows its own."""
        raise NotImplementedError

    def prepare_batch(self, values: list[bytes]) -> None:
        """Fetch the batch's schemas: a readable one shows that a 403 applies to one subject."""
        for start in {value[:17] if value[0] else value[:5] for value in values}:
            if (prefix := get_schema_prefix(start)) not in self._readers:
                with suppress(InvalidMessageError, SchemaAccessDeniedError):
                    self._load_reader(prefix)

    def parse_value(self, value: bytes) -> Any:
        prefix = get_schema_prefix(value)
        return (self._readers.get(prefix) or self._load_reader(prefix))(value[len(prefix) :])

    def parse_key(self, key: bytes) -> Any:
        return self.parse_value(key) if get_schema_prefix(key) else None

    def find_format_name(self, values: list[bytes]) -> str | None:
        """Return the format of the first of `values` whose schema can be read."""
        self.prepare_batch(values)
        for prefix in self._readers:
            format_class = _get_format_class(self._registry.fetch_schema(prefix))
            return format_class.__module__.rpartition(".")[2]
        return None

    def _load_reader(self, prefix: bytes) -> PayloadReader:
        """Fetch, cache and return the reader for `prefix`. Failures are cached temporarily."""
        if not prefix:
            raise InvalidMessageError(
                "malformed",
                "invalid Confluent prefix: expected a version byte and a schema id",
            )
        expiry_time, detail = self._failures.get(prefix, (0.0, ""))
        if time.monotonic() < expiry_time:
            raise InvalidMessageError("unknown_schema", detail)
        for cache in (self._readers, self._failures):
            if len(cache) >= _MAX_CACHED_SCHEMAS:
                del cache[next(iter(cache))]
        try:
            schema = self._registry.fetch_schema(prefix)
            references = self._registry.fetch_references(schema)
            self._readers[prefix] = _get_format_class(schema).create_reader(schema, references)
        except UnusableSchemaError as error:
            detail = f"cannot use schema {format_schema_id(prefix)}: {str(error)[:200]}"
            self._failures[prefix] = (time.monotonic() + _FAILURE_CACHE_SECONDS, detail)
            raise InvalidMessageError("unknown_schema", detail) from None
        return self._readers[prefix]


def _get_format_class(schema: RegisteredSchema) -> type[RegistryFormat]:
    for format_class in RegistryFormat.__subclasses__():
        if format_class.schema_type == schema.schema_type:
            return format_class
    raise UnusableSchemaError(f"its type, {schema.schema_type}, is not supported")
