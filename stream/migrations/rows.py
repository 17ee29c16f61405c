"""Messages of the rows topic: MessagePack with training rows or a drift notification."""

from typing import Any

from stream.migrations.base import StoredFormat, rename_keys


def _migrate_v1(document: dict[str, Any]) -> dict[str, Any]:
    return rename_keys(document, {"schema": "schema_hash", "drift": "drift_detected"})


ROWS_FORMAT = StoredFormat("training rows message", [_migrate_v1])
