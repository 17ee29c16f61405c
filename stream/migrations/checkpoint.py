"""The shard checkpoint: JSON in the metadata of a committed offset of the routed topic."""

from typing import Any

from stream.migrations.base import StoredFormat, rename_keys


def _migrate_v1(document: dict[str, Any]) -> dict[str, Any]:
    field_names = {
        "shards": "shard_count",
        "entries": "entry_count",
        "start": "changelog_start_offset",
        "command": "next_command_offset",
    }
    document.pop("writer", None)
    return rename_keys(document, field_names)


CHECKPOINT_FORMAT = StoredFormat("shard checkpoint", [_migrate_v1])
