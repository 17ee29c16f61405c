"""The interface of a message format."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from stream.config.input import InputConfig

#: The field of a record without a time that has its seconds after the Kafka timestamp.
TIME_OFFSET_FIELD = "__time_offset"


class MessageFormat(ABC):
    """Parses messages to documents, and recognizes its own messages for `init`."""

    #: Defaults for the `input` settings that locate fields. If empty, `init` infers the layout.
    field_presets: ClassVar[dict[str, Any]] = {}
    #: The format that parses the records that `matches_record` receives.
    encoding = "json"
    #: A record may have any subset of the channels, so one without a configured channel is valid.
    has_partial_records = False
    #: `parse_value` returns a record's fields in the reverse of their order in the message.
    has_reversed_fields = False

    def __init__(self, input_config: InputConfig) -> None:  # noqa: B027
        """Override to read settings, or to create clients and caches."""

    def prepare_batch(self, values: list[bytes]) -> None:  # noqa: B027
        """Override to fetch what is needed to parse the non-empty `values`."""

    @abstractmethod
    def parse_value(self, value: bytes) -> Any:
        """Return the document of a non-empty message, or raise `InvalidMessageError`.

        A document is a record (a dict), a list of records, or a dict with such a list at
        `input.records`. In a list, an `InvalidMessageError` may replace an invalid record. None
        is a control message, which has no readings by design.
        """

    def parse_batch(self, values: list[bytes]) -> list[Any]:
        """Return a document for each value. Override to provide a fast path.

        After a `ValueError` or `InvalidMessageError`, each value is passed to `parse_value`.
        """
        return list(map(self.parse_value, values))

    def parse_key(self, key: bytes) -> Any:
        """Return the document of a key that is not a JSON object, or None if it is plain text."""
        return None

    @staticmethod
    def normalize_times(raw_times: list[Any]) -> list[Any]:
        """Override to convert times whose unit is specific to the format, and not configured."""
        return raw_times

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        """Return whether a parsed `record` has this format's structure."""
        return bool(record)
