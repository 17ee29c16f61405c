"""Parses message values to documents and message keys to device ids, in any `MessageFormat`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from stream.batches.readings import InputStatistics, Rejection
from stream.config.input import InputConfig
from stream.sources.messages.field_extraction import to_name
from stream.sources.messages.formats import MESSAGE_FORMATS
from stream.sources.messages.formats.json import parse_json
from stream.sources.messages.validation import REJECTED_DOCUMENT, InvalidMessageError
from stream.sources.messages.wire_format import remove_json_prefix

#: The values or the keys of a batch of Kafka messages.
RawMessages = Sequence[bytes | None]
#: Larger than a device id, to allow for the schema in a Kafka Connect envelope.
_MAX_KEY_BYTES = 2**14
#: The sizes of binary keys: the integers of Kafka's serializers, and a UUID.
_INTEGER_KEY_BYTES, _UUID_KEY_BYTES = (4, 8), 16


class MessageParser:
    """Applies size limits and error accounting around the format that `input.format` selects."""

    def __init__(self, input_config: InputConfig) -> None:
        self._max_bytes = int(input_config.max_bytes)
        self._format = MESSAGE_FORMATS[input_config.format](input_config)

    def parse_values(self, values: RawMessages, statistics: InputStatistics) -> list[Any]:
        """Return a document for each value: None for a tombstone, or `REJECTED_DOCUMENT`."""
        nonempty = list(filter(None, values))
        self._format.prepare_batch(nonempty)
        if len(nonempty) == len(values) and max(map(len, nonempty), default=0) <= self._max_bytes:
            with suppress(ValueError, InvalidMessageError):
                return self._format.parse_batch(nonempty)
        return [self._parse_value(index, value, statistics) for index, value in enumerate(values)]

    def _parse_value(self, index: int, value: bytes | None, statistics: InputStatistics) -> Any:
        try:
            if value and len(value) > self._max_bytes:
                raise InvalidMessageError(
                    "too_large",
                    f"the size, {len(value)} bytes, exceeds input.max_bytes ({self._max_bytes})",
                )
            return self._format.parse_value(value) if value else None
        except InvalidMessageError as error:
            statistics.reading_counts[error.reason] += 1
            statistics.rejections.append(Rejection(index, error.reason, error.detail))
            return REJECTED_DOCUMENT

    def parse_key(self, key: bytes | None) -> str:
        """Return the device id in `key`: its decoded values joined by `/`, or else its text."""
        if not key:
            return ""
        document = None
        with suppress(InvalidMessageError):
            if len(key) <= _MAX_KEY_BYTES:
                document = self._format.parse_key(key)
                if document is None and remove_json_prefix(key).startswith((b"{", b'"')):
                    document = parse_json(key)
        parts = list(map(to_name, document.values() if type(document) is dict else [document]))
        if parts and all(parts):
            return "/".join(parts)
        text = key[:_MAX_KEY_BYTES].decode(errors="backslashreplace")
        is_text = text.isprintable() and text.encode() == key
        if len(key) in _INTEGER_KEY_BYTES and not is_text:
            return str(int.from_bytes(key, signed=True))
        return str(UUID(bytes=key)) if len(key) == _UUID_KEY_BYTES and not is_text else text
