"""Splits a batch of documents into records. A record has one device and one time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import contains
from typing import Any

import numpy as np

from stream.batches.base import IntArray
from stream.batches.readings import InputStatistics, Rejection
from stream.sources.messages.connect import unwrap_connect_envelope
from stream.sources.messages.field_extraction import extract_column, get_path_value
from stream.sources.messages.validation import REJECTED_DOCUMENT


@dataclass(frozen=True)
class MessageRecords:
    """The records of a batch of messages."""

    items: list[dict[str, Any]]
    #: The index of each record's message.
    origin: IntArray
    #: One for each message.
    documents: Sequence[Any]

    def get_column(self, path: str) -> list[Any]:
        """Return each record's value at `path`, falling back to that of its enclosing document."""
        values = extract_column(self.items, path)
        if self.items is self.documents or None not in values:
            return values
        fallbacks = [get_path_value(document, path) for document in self.documents]
        pairs = zip(values, self.origin.tolist(), strict=True)
        return [fallbacks[origin] if value is None else value for value, origin in pairs]


def extract_records(
    documents: list[Any], records_path: str | None, statistics: InputStatistics
) -> MessageRecords:
    """Return the valid records, and add tombstones and malformed records to `statistics`.

    A document is a record or an array of records, or has such an array at `records_path`.
    """
    are_objects = set(map(type, documents)) == {dict}
    if not are_objects or any(map(contains, documents, repeat("payload"))):
        documents = list(map(unwrap_connect_envelope, documents))
        are_objects = set(map(type, documents)) == {dict}
    if are_objects and not records_path:
        return MessageRecords(documents, np.arange(len(documents)), documents)
    groups = [_get_document_records(document, records_path) for document in documents]
    items = list(chain.from_iterable(groups))
    origin = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    if set(map(type, items)) <= {dict}:
        return MessageRecords(items, origin, documents)
    is_valid = np.array([type(item) is dict for item in items], bool)
    rejections: dict[int, Rejection] = {}
    for index in np.flatnonzero(~is_valid).tolist():
        if items[index] is None:
            statistics.reading_counts["tombstone"] += 1
        elif items[index] is not REJECTED_DOCUMENT:
            statistics.reading_counts["malformed"] += 1
            detail = getattr(items[index], "detail", "a record must be an object")
            rejections.setdefault(origin[index], Rejection(int(origin[index]), "malformed", detail))
    statistics.rejections += rejections.values()
    return MessageRecords(
        [item for item in items if type(item) is dict], origin[is_valid], documents
    )


def _get_document_records(document: Any, records_path: str | None) -> Sequence[Any]:
    if type(document) is list:
        return document
    records = get_path_value(document, records_path) if records_path else None
    return records if type(records) is list else (document,)
