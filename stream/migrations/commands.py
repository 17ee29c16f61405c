"""Entries of the commands topic. A document is an entry's name and its JSON value.

A migration may change the value only, because the name is the key that Kafka compacts by.
"""

from stream.migrations.base import StoredFormat

COMMANDS_FORMAT = StoredFormat[tuple[str, bytes]]("device command")
