"""Messages of the routed topic: MessagePack with readings or watermarks."""

from typing import Any

from stream.migrations.base import StoredFormat, rename_keys


def _migrate_v1(document: dict[str, Any]) -> dict[str, Any]:
    column_names = {"device": "device_index", "origin": "source_index"}
    columns = rename_keys(document.get("columns", {}), column_names)
    return rename_keys(document, {"through": "watermarks"}) | {"columns": columns}


ROUTED_FORMAT = StoredFormat("routed message", [_migrate_v1])
