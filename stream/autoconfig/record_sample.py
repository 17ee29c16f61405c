"""The sampled records of a topic, with their keys and common fields."""

from stream.autoconfig.field_heuristics import (
    find_common_fields,
    holds_for_majority,
)
from stream.config.input import KEY_FIELD
from stream.sources.messages.field_extraction import to_name
from stream.sources.messages.records import MessageRecords


class RecordSample:
    """`keys` has each record's key as a name, or "" if it has none."""

    def __init__(self, records: MessageRecords, keys: list[str]) -> None:
        self.records, self.keys = records, keys
        self.fields = find_common_fields(records)

    def get_names(self, path: str | None) -> list[str]:
        """Return each record's value at `path` as a name, or "" if it has none."""
        if not path or path == KEY_FIELD:
            return self.keys if path else [""] * len(self.keys)
        return list(map(to_name, self.records.get_column(path)))

    def equals_key(self, path: str) -> bool:
        pairs = list(zip(self.get_names(path), self.keys, strict=True))
        return holds_for_majority(pairs, lambda pair: pair[0] == pair[1] != "")
