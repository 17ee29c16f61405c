"""Protobuf payloads, whose schemas are in the registry: message indexes, then the message."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from stream.sources.messages.connect import decode_decimal
from stream.sources.messages.formats.confluent import PayloadReader, RegistryFormat
from stream.sources.messages.protobuf_schema import build_file_descriptor
from stream.sources.messages.schema_registry import RegisteredSchema
from stream.sources.messages.validation import MAX_NESTING_DEPTH, InvalidMessageError

_Converter = Callable[[Any], Any]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_WRAPPER_TYPES = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String")
#: The message types that represent one value.
_SCALAR_CONVERTERS: dict[str, _Converter] = {
    "google.protobuf.Timestamp": lambda t: _EPOCH + timedelta(0, t.seconds, t.nanos // 1000),
    "google.protobuf.Duration": lambda duration: duration.seconds + duration.nanos / 1e9,
    "google.type.Date": lambda date: datetime(date.year, date.month, date.day),
    "google.type.Decimal": attrgetter("value"),
    "confluent.type.Decimal": lambda decimal: decode_decimal(decimal.value, decimal.scale),
    **{f"google.protobuf.{name}Value": attrgetter("value") for name in _WRAPPER_TYPES},
}


class ProtobufFormat(RegistryFormat):
    schema_type = "PROTOBUF"

    @staticmethod
    def create_reader(
        schema: RegisteredSchema, references: list[RegisteredSchema]
    ) -> PayloadReader:
        return _PayloadReader(build_file_descriptor(schema, references)).read_payload


class _PayloadReader:
    """Converts messages to dicts. Unlike `MessageToDict`, it keeps the types of all numbers."""

    def __init__(self, file: FileDescriptor) -> None:
        self._file = file
        #: By the encoded message indexes.
        self._classes: dict[bytes, type[Message]] = {}
        #: For each field: its name, whether it can be absent, and its converter if it needs one.
        self._fields: dict[Descriptor, list[tuple[str, bool, _Converter | None]]] = {}

    def read_payload(self, payload: bytes) -> Any:
        indexes, length = _read_message_indexes(payload) if payload[:1] != b"\0" else ([0], 1)
        if (message_class := self._classes.get(payload[:length])) is None:
            message_class = self._classes[payload[:length]] = self._find_class(indexes)
        try:
            return self._convert_message(message_class.FromString(payload[length:]))
        except DecodeError, UnicodeDecodeError:
            detail = "the body does not match its Protobuf schema"
            raise InvalidMessageError("malformed", detail) from None

    def _find_class(self, indexes: list[int]) -> type[Message]:
        descriptors: list[Any] = list(self._file.message_types_by_name.values())
        for index in indexes:
            if index >= len(descriptors):
                raise InvalidMessageError("malformed", f"the schema has no message {indexes}")
            descriptor = descriptors[index]
            descriptors = list(descriptor.nested_types)
        return GetMessageClass(descriptor)

    def _convert_message(self, message: Any) -> Any:
        descriptor = message.DESCRIPTOR
        if (fields := self._fields.get(descriptor)) is None:
            fields = self._fields[descriptor] = [
                (field.name, field.has_presence, self._make_field_converter(field))
                for field in descriptor.fields
            ]
        document = {}
        # A field without presence is not encoded when it is 0, which is still a reading.
        for name, has_presence, convert in fields:
            if not has_presence or message.HasField(name):
                value = getattr(message, name)
                document[name] = convert(value) if convert else value
        return document

    def _make_field_converter(self, field: Any) -> _Converter | None:
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            convert_value = self._make_item_converter(value_field) or (lambda value: value)
            return lambda items: {
                str(key): convert_value(items[key]) for key in sorted(items, key=str)
            }
        convert = self._make_item_converter(field)
        if field.is_repeated:
            return (lambda items: list(map(convert, items))) if convert else list
        return convert

    def _make_item_converter(self, field: FieldDescriptor) -> _Converter | None:
        if field.enum_type:
            return {value.number: value.name for value in field.enum_type.values}.get
        if not field.message_type:
            return None
        type_name = field.message_type.full_name
        if type_name == "google.protobuf.Struct":
            return lambda struct: self._convert_message(struct)["fields"]
        if type_name == "google.protobuf.Value":
            return lambda value: next(iter(self._convert_message(value).values()), None)
        if (convert_scalar := _SCALAR_CONVERTERS.get(type_name)) is None:
            return self._convert_message

        def convert_if_in_range(message: Message) -> Any:
            try:
                return convert_scalar(message)
            except OverflowError, ValueError:
                return None

        return convert_if_in_range


def _read_message_indexes(payload: bytes) -> tuple[list[int], int]:
    """Return the path to the message type in its file, and the number of bytes that encode it.

    The path is a count and that many indexes, as zigzag varints.
    """
    numbers: list[int] = []
    number = shift = 0
    for length, byte in enumerate(payload[: 2 * MAX_NESTING_DEPTH], 1):
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            # An odd number is negative. A trailing zero byte is redundant, and would let any
            # number of encodings into the cache of classes.
            if number % 2 or (shift > 7 and not byte):
                break
            numbers.append(number >> 1)
            number = shift = 0
            if len(numbers) == numbers[0] + 1:
                return numbers[1:], length
    raise InvalidMessageError("malformed", "the Protobuf message indexes are invalid")


FORMAT = ProtobufFormat
