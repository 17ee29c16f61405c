"""The mapping between device names and array indices."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat

import numpy as np

from stream.batches.base import IntArray, NameArray


class SlotAllocator(dict[str, int]):
    """Maps each device to its slot: its index into arrays that the caller owns.

    The most recently released slot is reused first, and unused slots follow in ascending order.
    Iteration yields the devices in order of allocation. Modify it only through the methods below.
    """

    def __init__(self, size: int = 0) -> None:
        #: By slot; None if the slot is free. `grow_to` replaces the array.
        self.device_names: NameArray = np.empty(size, object)
        self._free_slots = array("i", reversed(range(size)))

    @property
    def size(self) -> int:
        return len(self.device_names)

    @property
    def free_count(self) -> int:
        return len(self._free_slots)

    def find_slots(self, devices: Collection[str] | NameArray) -> IntArray:
        """Return the slot of each device, or -1 if it has none. The loop runs in C."""
        return np.fromiter(map(self.get, devices, repeat(-1)), np.int64, len(devices))

    def get_occupied_slots(self) -> IntArray:
        return np.fromiter(self.values(), np.int64, len(self))

    def grow_to(self, size: int) -> None:
        """Add free slots up to a total of `size`. The caller grows its own arrays."""
        self._free_slots[:0] = array("i", reversed(range(self.size, size)))
        self.device_names = np.concatenate([self.device_names, np.empty(size - self.size, object)])

    def allocate_slots(self, devices: Sequence[str]) -> IntArray:
        """Return new slots for distinct `devices` that have none, at most `free_count` of them."""
        slots = [self._free_slots.pop() for _ in devices]
        self.update(zip(devices, slots, strict=True))
        self.device_names[slots] = np.array(devices, object)
        return np.array(slots, np.int64)

    def release_devices(self, devices: Iterable[str]) -> IntArray:
        """Free and return the slots of `devices`. Devices that have none are ignored."""
        slots = [self.pop(device) for device in devices if device in self]
        self._free_slots.extend(slots)
        self.device_names[slots] = None
        return np.array(slots, np.int64)

    def move_to_end(self, device: str) -> None:
        """Make `device` the last in iteration order, as an LRU policy requires."""
        self[device] = self.pop(device)
