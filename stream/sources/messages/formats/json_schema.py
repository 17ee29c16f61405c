"""JSON whose JSON Schema is in the registry. It is used for Connect's types, not to validate."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from stream.sources.messages.connect import FieldConverter, convert_fields, get_type_converter
from stream.sources.messages.formats.confluent import PayloadReader, RegistryFormat
from stream.sources.messages.formats.json import parse_json
from stream.sources.messages.schema_registry import RegisteredSchema, UnusableSchemaError


class JsonSchemaFormat(RegistryFormat):
    schema_type = "JSON"

    @staticmethod
    def create_reader(
        schema: RegisteredSchema, references: list[RegisteredSchema]
    ) -> PayloadReader:
        try:
            converters = list(_iter_field_converters(from_json(schema.schema), ()))
        except ValueError as error:
            raise UnusableSchemaError(f"it is invalid JSON: {error}") from None
        return lambda payload: convert_fields(parse_json(payload), converters)


def _iter_field_converters(schema: Any, path: tuple[str, ...]) -> Iterator[FieldConverter]:
    if type(schema) is not dict:
        return
    convert = get_type_converter(schema.get("title"), schema.get("connect.parameters"))
    if convert and path:
        yield path, convert
    # Connect writes an optional field as a choice between null and its type.
    for branch in branches if type(branches := schema.get("oneOf")) is list else ():
        yield from _iter_field_converters(branch, path)
    if type(properties := schema.get("properties")) is dict:
        for name, child in properties.items():
            yield from _iter_field_converters(child, (*path, name))


FORMAT = JsonSchemaFormat
