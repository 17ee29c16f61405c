"""The byte layout of a device's record, and which stored state is compatible with a config."""

import math
from functools import cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream.migrations.device_state import DEVICE_STATE_FORMAT
from stream.migrations.device_state_document import DeviceStateDocument, StoredField, StoredGroup

#: In a field's shape, an axis with one entry per channel. When the config's channels change, its
#: entries are matched by channel name and key.
CHANNEL_AXIS = "channel"
#: Fields are aligned to words, and changes are detected per word.
WORD_BYTES = 8

#: [device, byte]
RecordBytes = NDArray[np.uint8]


def resolve_shape(shape: tuple[int | str, ...], channel_count: int) -> tuple[int, ...]:
    """Return `shape` with each `CHANNEL_AXIS` replaced by `channel_count`."""
    return tuple(channel_count if axis == CHANNEL_AXIS else int(axis) for axis in shape)


class FieldLayout(msgspec.Struct, frozen=True, array_like=True):
    """The type of one field, and its location in a record."""

    group: str
    compatibility_key: str
    name: str
    shape: tuple[int | str, ...]
    dtype: str
    #: In bytes from the start of the record.
    offset: int


class RecordLayout(msgspec.Struct, frozen=True):
    """Describes the records that it is stored with, so that any later config can read them."""

    channel_names: tuple[str, ...]
    fields: tuple[FieldLayout, ...]
    #: In bytes.
    record_size: int
    #: The version of `DEVICE_STATE_FORMAT`.
    version: int
    #: The compatibility key of each channel. Version 1 has none: its migration derives them.
    channel_keys: tuple[tuple[str, ...], ...] = ()

    def view_field(self, records: RecordBytes, field: FieldLayout) -> NDArray[Any]:
        """Return a typed view [device, ...] of `field` in `records`."""
        shape, dtype = resolve_shape(field.shape, len(self.channel_names)), np.dtype(field.dtype)
        field_bytes = records[:, field.offset : field.offset + math.prod(shape) * dtype.itemsize]
        return field_bytes.view(dtype).reshape(len(records), *shape)

    def read_groups(self, records: RecordBytes) -> DeviceStateDocument:
        """Return the state groups in `records`, migrated to the current version."""
        groups: DeviceStateDocument = {}
        channel_keys = dict(zip(self.channel_names, self.channel_keys, strict=False))
        for field in self.fields:
            group = groups.setdefault(
                field.group,
                StoredGroup(field.compatibility_key, {}, self.channel_names, channel_keys),
            )
            axes = tuple(axis for axis, size in enumerate(field.shape, 1) if size == CHANNEL_AXIS)
            group.fields[field.name] = StoredField(self.view_field(records, field), axes)
        return DEVICE_STATE_FORMAT.migrate_document(groups, self.version, "the state topic")

    def find_reset_groups(self, stored_layout: RecordLayout) -> list[str]:
        """Return the groups that cannot be restored from records in `stored_layout`.

        The fields of a group depend on each other, so one difference resets all of them.
        """
        stored, current = _get_group_signatures(stored_layout), _get_group_signatures(self)
        return [name for name, signature in current.items() if stored.get(name) != signature]

    def find_restored_channels(self, stored_layout: RecordLayout) -> list[str]:
        """Return the channels that are in both layouts with the same key, in config order.

        A stored key may be shorter than the current one. Only the entries in both are compared.
        """
        stored_keys = _get_channel_keys(stored_layout)
        return [
            name
            for name, key in zip(self.channel_names, self.channel_keys, strict=True)
            if name in stored_keys and stored_keys[name] == key[: len(stored_keys[name])]
        ]

    def describe_changes(self, stored_layout: RecordLayout) -> dict[str, list[str]]:
        """Return the reset groups and the reset, new and dropped channels, omitting empty lists."""
        names, stored_names = self.channel_names, stored_layout.channel_names
        reset_names = set(stored_names).difference(self.find_restored_channels(stored_layout))
        changes = {
            "reset": self.find_reset_groups(stored_layout),
            "reset_channels": [name for name in names if name in reset_names],
            "new_channels": [name for name in names if name not in stored_names],
            "dropped_channels": [name for name in stored_names if name not in names],
        }
        return {kind: items for kind, items in changes.items() if items}


@cache
def _get_group_signatures(layout: RecordLayout) -> dict[str, Any]:
    """Return, by group, all that must be equal for its migrated state to be restored."""
    groups = layout.read_groups(np.empty((0, layout.record_size), np.uint8))
    return {
        name: (group.compatibility_key, {key: _get_type(group.fields[key]) for key in group.fields})
        for name, group in groups.items()
    }


@cache
def _get_channel_keys(layout: RecordLayout) -> dict[str, tuple[str, ...]]:
    """Return the migrated key of each channel. It is empty if unknown, and then matches any."""
    keys: dict[str, tuple[str, ...]] = dict.fromkeys(layout.channel_names, ())
    for group in layout.read_groups(np.empty((0, layout.record_size), np.uint8)).values():
        keys |= group.channel_keys
    return keys


def _get_type(field: StoredField) -> tuple[Any, ...]:
    """Return the dtype and the shape of `field`, independent of the channel count."""
    return field.values.dtype.str, [
        CHANNEL_AXIS if axis in field.channel_axes else size
        for axis, size in enumerate(field.values.shape)
    ]


def index_channels(
    field: StoredField, channel_names: tuple[str, ...], selected_names: list[str]
) -> tuple[Any, ...]:
    """Return an index of the cells of `field` that belong to `selected_names`, in that order.

    `channel_names` labels the channel axes of the array to be indexed.
    """
    index_by_name = {name: index for index, name in enumerate(channel_names)}
    selected = [index_by_name[name] for name in selected_names]
    sizes = enumerate(field.values.shape[1:], 1)
    axes = (selected if axis in field.channel_axes else range(size) for axis, size in sizes)
    return (slice(None), *np.ix_(*(np.array(axis, np.int64) for axis in axes)))
