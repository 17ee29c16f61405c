"""Detects the `MessageFormat` of a sample of messages, for `init`."""

from itertools import compress

from stream.batches.readings import InputStatistics
from stream.config.input import InputConfig
from stream.errors import UserError
from stream.sources.messages.formats import MESSAGE_FORMATS
from stream.sources.messages.formats.confluent import RegistryFormat
from stream.sources.messages.parser import MessageParser, RawMessages
from stream.sources.messages.records import extract_records
from stream.sources.messages.wire_format import get_schema_prefix, remove_json_prefix

#: A format is accepted if it matches this fraction of the messages that the best one matches.
_MIN_MATCH_FRACTION = 0.8
_MAX_MESSAGE_COUNT = 2000


def detect_message_format(values: RawMessages, input_config: InputConfig) -> str:
    """Return `input.format` if it is set, or else the first format that matches `values`.

    At least one value must be non-empty. Raises `UserError` if no format matches.
    """
    if "format" in input_config.model_fields_set:
        return input_config.format
    messages = list(filter(None, values))
    messages = messages[:: -(-len(messages) // _MAX_MESSAGE_COUNT)]
    # By format, the format that parses its messages without interpreting them.
    encodings = {
        name: format_class.encoding
        for name, format_class in MESSAGE_FORMATS.items()
        if not issubclass(format_class, RegistryFormat)
    }
    if registry_format := _detect_registry_format(messages, input_config):
        encodings = dict.fromkeys(("debezium", registry_format), registry_format)
    documents = {
        encoding: MessageParser(input_config.model_copy(update={"format": encoding})).parse_values(
            messages, InputStatistics()
        )
        for encoding in set(encodings.values())
    }
    match_counts = {}
    for name, encoding in encodings.items():
        format_class = MESSAGE_FORMATS[name]
        records_path = format_class.field_presets.get("records")
        records = extract_records(documents[encoding], records_path, InputStatistics())
        is_match = map(format_class.matches_record, records.items)
        match_counts[name] = len(set(compress(records.origin.tolist(), is_match)))
    if not (max_count := max(match_counts.values())):
        if registry_format:
            return registry_format
        raise UserError(
            f"Unrecognized message format: the messages are none of {', '.join(MESSAGE_FORMATS)}, "
            f"or exceed input.max_bytes. The first starts with {messages[0][:40]!r}."
        )
    return next(n for n, count in match_counts.items() if count >= _MIN_MATCH_FRACTION * max_count)


def _detect_registry_format(messages: list[bytes], input_config: InputConfig) -> str | None:
    """Return the format of messages that need the schema registry, or None for any others."""
    framed = list(filter(get_schema_prefix, messages))
    if len(framed) <= len(messages) / 2:
        return None
    if input_config.registry.url:
        # If no schema can be read, decoding the sample in any of these formats reports why.
        return RegistryFormat(input_config).find_format_name(framed) or "avro"
    if all(remove_json_prefix(message) != message for message in framed):
        return None
    raise UserError("The messages need a schema registry. Add --set input.registry.url=URL.")
