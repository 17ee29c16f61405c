"""Debezium's change events, in JSON or in any format of the schema registry."""

from typing import Any

from stream.config.input import InputConfig
from stream.sources.messages.connect import decode_decimal
from stream.sources.messages.formats.base import MessageFormat
from stream.sources.messages.formats.confluent import RegistryFormat
from stream.sources.messages.formats.json import parse_json
from stream.sources.messages.wire_format import get_schema_prefix

#: The time of the change in the database, as Debezium names it in a flattened event.
COMMIT_TIME_FIELD = "__source_ts_ms"
#: Create, update, and read in a snapshot.
_ROW_OPERATIONS = ("c", "u", "r")


class DebeziumFormat(MessageFormat):
    def __init__(self, input_config: InputConfig) -> None:
        self._registry_format = RegistryFormat(input_config) if input_config.registry.url else None

    def prepare_batch(self, values: list[bytes]) -> None:
        if self._registry_format:
            self._registry_format.prepare_batch(list(filter(get_schema_prefix, values)))

    def parse_value(self, value: bytes) -> Any:
        """Return the row after the change, or None for a delete, a truncate or a message."""
        if self._registry_format and get_schema_prefix(value):
            event = self._registry_format.parse_value(value)
        else:
            event = parse_json(value)
        if type(event) is not dict or "op" not in event:
            return event
        if event["op"] not in _ROW_OPERATIONS:
            return None
        row, source = event.get("after"), event.get("source")
        if type(row) is str:
            # MongoDB's connector encodes the document as a string.
            row = parse_json(row.encode())
        if type(row) is not dict:
            return row
        if dict in map(type, row.values()):
            row = {name: _decode_struct(field) for name, field in row.items()}
        row[COMMIT_TIME_FIELD] = (source if type(source) is dict else event).get("ts_ms")
        return row

    def parse_key(self, key: bytes) -> Any:
        return self._registry_format.parse_key(key) if self._registry_format else None

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        return record.keys() >= {"op", "source"} and ("after" in record or "before" in record)


def _decode_struct(field: Any) -> Any:
    """Return the value of a VariableScaleDecimal or of a typed MongoDB value such as `$date`."""
    if type(field) is not dict:
        return field
    if field.keys() == {"scale", "value"}:
        return decode_decimal(field["value"], field["scale"])
    if len(field) == 1 and next(iter(field)).startswith("$"):
        return _decode_struct(next(iter(field.values())))
    return field


FORMAT = DebeziumFormat
