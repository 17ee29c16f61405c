"""Decodes Kafka messages to readings.

A `MessageFormat` parses each message to a document of dicts and lists. The format-independent
modules then extract records, and their devices, times and values, by the `input` settings.
"""

from stream.sources.messages.decoder import MessageDecoder
from stream.sources.messages.schema_registry import SchemaRegistryUnavailableError

__all__ = ["MessageDecoder", "SchemaRegistryUnavailableError"]
