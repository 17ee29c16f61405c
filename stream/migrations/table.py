"""Entries of the models and sample topics. A document is an entry's name and its value.

A migration may change the value only, because the name is the key that Kafka compacts by. Values
that are model files or trainer state have their own formats.
"""

from stream.migrations.base import StoredFormat

TABLE_FORMAT = StoredFormat[tuple[str, bytes]]("table entry")
