"""The stored form of one group's changes in one shard and commit."""

import msgspec

from stream.errors import UserError
from stream.migrations.changelog_entry import CHANGELOG_ENTRY_FORMAT
from stream.state.record_layout import RecordLayout


class _EntryHeader(msgspec.Struct, kw_only=True):
    #: The version of `CHANGELOG_ENTRY_FORMAT`.
    format: int


class ChangelogEntry(_EntryHeader, kw_only=True):
    """Removals, patches and snapshots, which are applied in that order."""

    #: The entry's index in its shard's changelog.
    sequence: int
    #: Every device has a snapshot in the entry with this sequence number or in a later one.
    oldest_required_sequence: int
    #: The group of all devices below, or None if the config had no `groups`.
    group: str | None = None
    removed_devices: list[str]
    patched_devices: list[str]
    #: The patch, as `stream.state.diff_kernels` defines it, little-endian.
    patch_runs: memoryview
    patch_words: memoryview
    snapshot_devices: list[str]
    #: The concatenated full records of `snapshot_devices`.
    snapshots: memoryview
    #: In bytes.
    record_size: int
    #: Present only with snapshots. A device's patches use the layout of its last snapshot.
    layout: RecordLayout | None

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(data: bytes) -> ChangelogEntry:
        """Return the entry in `data`, migrated if it is older. Raise `UserError` if unreadable."""
        try:
            version = msgspec.msgpack.decode(data, type=_EntryHeader).format
            if version != CHANGELOG_ENTRY_FORMAT.version:
                document = CHANGELOG_ENTRY_FORMAT.migrate_document(
                    msgspec.msgpack.decode(data), version, "the state topic"
                )
                data = msgspec.msgpack.encode(document | {"format": CHANGELOG_ENTRY_FORMAT.version})
            return msgspec.msgpack.decode(data, type=ChangelogEntry)
        except msgspec.DecodeError as error:
            raise UserError(
                f"The state topic contains a message that is not a changelog entry ({error}). "
                "Set another `name` to start with empty state."
            ) from None
