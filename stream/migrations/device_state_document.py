"""The form in which migrations receive the stored state of a set of devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stream.migrations.base import rename_keys


class StoredField(NamedTuple):
    """One array of a state group."""

    #: [device, ...], with zero or more devices. It is a view of the records: do not write to it.
    values: NDArray[Any]
    #: The axes of `values` that have one entry per channel. Axis 0 is the device axis.
    channel_axes: tuple[int, ...] = ()


@dataclass
class StoredGroup:
    """One stage's arrays. They are restored only if key, names, shapes and dtypes all match."""

    compatibility_key: str
    fields: dict[str, StoredField]
    #: The labels of every channel axis, as stored.
    channel_names: tuple[str, ...]
    #: By channel name: the settings that defined its values. The same in every group that has it.
    channel_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


#: By group name. Any group may be absent, since the config determines which ones are declared.
DeviceStateDocument = dict[str, StoredGroup]


def rename_group(
    document: DeviceStateDocument,
    old_name: str,
    new_name: str,
    field_names: Mapping[str, str] | None = None,
) -> None:
    """Rename a group of `document`, if present, and its fields by `field_names`, in place."""
    if old_name in document:
        group = document[new_name] = document.pop(old_name)
        group.fields = rename_keys(group.fields, field_names or {})
