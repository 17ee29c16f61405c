"""All per-device state of the pipeline, as arrays whose first axis is the device's slot."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stream.batches.base import IntArray, NameArray
from stream.config import Config
from stream.migrations.device_state import DEVICE_STATE_FORMAT
from stream.state.record_layout import (
    CHANNEL_AXIS,
    WORD_BYTES,
    FieldLayout,
    RecordBytes,
    RecordLayout,
    index_channels,
    resolve_shape,
)
from stream.state.slot_allocator import SlotAllocator

__all__ = ["CHANNEL_AXIS", "StateField", "StateGroup", "StateStore"]

#: From this size on, NumPy requests huge pages, and half of each array's last page would be unused.
_MIN_MMAP_BYTES = 2**22


@dataclass(frozen=True)
class StateField:
    """The shape and dtype of one device's entry in an array, and its initial value `fill`."""

    shape: tuple[int | str, ...] = ()
    dtype: DTypeLike = np.float64
    fill: float = 0
    #: Declares the first axis of `shape` a ring buffer, by naming an int64 field of the same group
    #: that counts the entries ever written. Only those entries may change, so that the changelog
    #: can skip the others.
    write_count_field: str | None = None


@dataclass
class StateGroup[Arrays: tuple[Any, ...]]:
    """One stage's arrays. Read `arrays` for each batch: it is replaced when the store grows."""

    arrays: Arrays
    fields: dict[str, StateField]
    compatibility_key: str


class StateStore:
    """Holds the state groups that stages declare, and assigns devices their slots in them."""

    def __init__(self, config: Config) -> None:
        self.channel_names = config.channel_names
        #: A channel that was stored with another key is reset along every `CHANNEL_AXIS`. A group
        #: that holds per-channel values without that axis must include these in its own key.
        self.channel_keys = tuple(channel.compatibility_key for channel in config.channels.values())
        self.groups: dict[str, StateGroup[Any]] = {}
        self._limits = config.devices
        self._allocator = SlotAllocator()
        self._modify_listeners: list[Callable[[IntArray], None]] = []
        self._admit_listeners: list[Callable[[IntArray], None]] = []

    def declare_group[Arrays: tuple[Any, ...]](
        self, name: str, array_type: type[Arrays], compatibility_key: str = "", **fields: StateField
    ) -> StateGroup[Arrays]:
        """Add and return a group, whose `array_type` is a NamedTuple that kernels can take.

        `compatibility_key` lists the settings on which the values depend. A group that was stored
        with another key, or with other fields, is reset when it is restored.
        """
        fields = {key: fields[key] for key in array_type._fields}  # type: ignore[attr-defined]
        arrays = (self._allocate_array(field, self._allocator.size) for field in fields.values())
        self.groups[name] = StateGroup(array_type(*arrays), fields, compatibility_key)
        return self.groups[name]

    def add_modify_listener(self, listener: Callable[[IntArray], None]) -> None:
        """Call `listener` with slots before their values change."""
        self._modify_listeners.append(listener)

    def add_admit_listener(self, listener: Callable[[IntArray], None]) -> None:
        """Call `listener` with the initialized slots of new devices, after earlier listeners."""
        self._admit_listeners.append(listener)

    @property
    def device_names(self) -> NameArray:
        """By slot; None if the slot is free."""
        return self._allocator.device_names

    @property
    def bytes_per_device(self) -> int:
        return sum(math.prod(array.shape[1:]) * array.itemsize for _, array in self._list_arrays())

    @property
    def capacity(self) -> int:
        """The maximum device count under `devices.max` and `devices.memory`."""
        return min(self._limits.max, self._limits.memory // max(self.bytes_per_device, 1))

    def __len__(self) -> int:
        return len(self._allocator)

    def list_devices(self) -> list[str]:
        return list(self._allocator)

    def get_occupied_slots(self) -> IntArray:
        return self._allocator.get_occupied_slots()

    def find_slots(self, devices: Sequence[str]) -> IntArray:
        """Return the slot of each device, or -1 if it has none."""
        return self._allocator.find_slots(devices)

    def admit_devices(self, devices: Sequence[str]) -> IntArray:
        """Return slots for distinct `devices`. New ones are initialized, or get -1 if full."""
        slots, new_slots = self._allocate_slots(devices)
        if len(new_slots):
            for listener in self._admit_listeners:
                listener(new_slots)
        return slots

    def mark_modified(self, slots: IntArray) -> None:
        """Announce a change to `slots`. Call it before the change; repeated calls are harmless."""
        for listener in self._modify_listeners:
            listener(slots)

    def evict_slots(self, slots: IntArray) -> list[str]:
        """Delete the state of distinct `slots`, also from the changelog. Return their devices."""
        self.mark_modified(slots)
        return self.release_slots(slots)

    def release_slots(self, slots: IntArray) -> list[str]:
        """Free `slots` without notifying listeners, as in a rebalance. Return their devices."""
        devices: list[str] = self.device_names[slots].tolist()
        self._allocator.release_devices(devices)
        return devices

    def get_layout(self) -> RecordLayout:
        """Return the record layout. Ring buffers come last, so the other fields are contiguous."""
        declarations = [
            (group_name, group.compatibility_key, name, field)
            for has_ring_buffer in (False, True)
            for group_name, group in self.groups.items()
            for name, field in group.fields.items()
            if bool(field.write_count_field) == has_ring_buffer
        ]
        fields, offset = [], 0
        for group_name, compatibility_key, name, field in declarations:
            shape = tuple(axis if axis == CHANNEL_AXIS else int(axis) for axis in field.shape)
            dtype = np.dtype(field.dtype)
            fields.append(
                FieldLayout(group_name, compatibility_key, name, shape, dtype.str, offset)
            )
            byte_count = math.prod(resolve_shape(shape, len(self.channel_names))) * dtype.itemsize
            offset += -(-byte_count // WORD_BYTES) * WORD_BYTES
        return RecordLayout(
            tuple(self.channel_names),
            tuple(fields),
            offset,
            DEVICE_STATE_FORMAT.version,
            self.channel_keys,
        )

    def get_array(self, group_name: str, field_name: str) -> NDArray[Any]:
        return getattr(self.groups[group_name].arrays, field_name)

    def export_records(self, slots: IntArray) -> RecordBytes:
        """Return one record for each slot, in the layout of `get_layout`."""
        layout = self.get_layout()
        records = np.zeros((len(slots), layout.record_size), np.uint8)
        for field in layout.fields:
            layout.view_field(records, field)[...] = self.get_array(field.group, field.name)[slots]
        return records

    def restore_records(
        self,
        devices: Sequence[str],
        records: RecordBytes,
        stored_layout: RecordLayout | None = None,
    ) -> IntArray:
        """Load exported `records`. Return the slots of `devices`, with -1 where the store is full.

        Records in another `stored_layout` are migrated. Incompatible groups, and new or
        incompatible channels, then keep their initial values.
        """
        layout, (slots, _) = self.get_layout(), self._allocate_slots(devices)
        stored_layout, restored_slots = stored_layout or layout, slots[slots >= 0]
        names, stored_names = layout.channel_names, stored_layout.channel_names
        records = records if len(restored_slots) == len(slots) else records[slots >= 0]
        kept_names = layout.find_restored_channels(stored_layout)
        has_same_channels = tuple(kept_names) == stored_names == names
        stored_groups = stored_layout.read_groups(records)
        for group_name in self.groups.keys() - layout.find_reset_groups(stored_layout):
            for field_name, field in stored_groups[group_name].fields.items():
                array, values = self.get_array(group_name, field_name), field.values
                if field.channel_axes and not has_same_channels:
                    shared_values = values[index_channels(field, stored_names, kept_names)]
                    values = array[restored_slots]
                    values[index_channels(field, names, kept_names)] = shared_values
                array[restored_slots] = values
        return slots

    def _list_arrays(self) -> list[tuple[StateField, NDArray[Any]]]:
        return [
            pair
            for group in self.groups.values()
            for pair in zip(group.fields.values(), group.arrays, strict=True)
        ]

    def _allocate_array(self, field: StateField, slot_count: int) -> NDArray[Any]:
        """Return an array of zero pages, which take no memory until they are written."""
        shape = slot_count, *resolve_shape(field.shape, len(self.channel_names))
        byte_count = math.prod(shape) * np.dtype(field.dtype).itemsize
        if byte_count < _MIN_MMAP_BYTES:
            return np.zeros(shape, field.dtype)
        return np.ndarray(shape, field.dtype, mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY))

    def _allocate_slots(self, devices: Sequence[str]) -> tuple[IntArray, IntArray]:
        """Return the slots of `devices`, and those among them that were newly initialized."""
        slots = self.find_slots(devices)
        new_indices = np.flatnonzero(slots < 0)
        if len(new_indices):
            new_indices = new_indices[: self.capacity - len(self)]
            if len(new_indices) > self._allocator.free_count:
                self._grow_arrays(len(self) + len(new_indices))
            new_devices = [devices[index] for index in new_indices.tolist()]
            slots[new_indices] = self._allocator.allocate_slots(new_devices)
            for field, array in self._list_arrays():
                array[slots[new_indices]] = field.fill
        return slots, slots[new_indices]

    def _grow_arrays(self, min_size: int) -> None:
        """Grow at least fourfold, or to `capacity`, so that copying hardly raises peak memory."""
        size = max(min_size, 4 * self._allocator.size, 16)
        size = self.capacity if 4 * size > self.capacity else size
        self._allocator.grow_to(size)
        for group in self.groups.values():
            new_arrays = [self._allocate_array(field, size) for field in group.fields.values()]
            for new_array, array in zip(new_arrays, group.arrays, strict=True):
                new_array[: len(array)] = array
            group.arrays = type(group.arrays)(*new_arrays)
