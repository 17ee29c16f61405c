"""The format of a changelog entry. The records in it have their own: see `device_state`."""

from typing import Any

from stream.migrations.base import StoredFormat, rename_keys

_V1_ENTRY_NAMES = {
    "first": "oldest_required_sequence",
    "removed": "removed_devices",
    "patched": "patched_devices",
    "runs": "patch_runs",
    "words": "patch_words",
    "imaged": "snapshot_devices",
    "images": "snapshots",
    "size": "record_size",
}
_V1_LAYOUT_NAMES = {"channels": "channel_names", "places": "fields", "size": "record_size"}


def _migrate_v1(entry: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys, and mark the records as version 1 of the device state format."""
    entry = rename_keys(entry, _V1_ENTRY_NAMES)
    if layout := entry.get("layout"):
        entry["layout"] = rename_keys(layout, _V1_LAYOUT_NAMES) | {"version": 1}
    return entry


CHANGELOG_ENTRY_FORMAT = StoredFormat("changelog entry", [_migrate_v1])
