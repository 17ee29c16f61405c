"""Resolves the config's `overrides` for each device. Nothing is stored."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray, NameArray
from stream.batches.readings import Labels
from stream.config import Config
from stream.config.groups import matches_device
from stream.config.overrides import check_override_channels
from stream.errors import UserError
from stream.state.store import StateStore


class DeviceOverrides:
    """A variant is the config with the overrides that one device matches. Variant 0 has none."""

    def __init__(
        self,
        config: Config,
        store: StateStore,
        get_labels: Callable[[IntArray], list[Labels]] | None = None,
    ) -> None:
        self._config, self._store = config, store
        self.variants = [config]
        self._variant_indices: dict[tuple[int, ...], int] = {(): 0}
        # By slot: the variant, and the device and labels for which it was resolved.
        self._slot_variants: IntArray = np.zeros(0, np.int64)
        self._slot_devices: NameArray = np.full(0, None)
        self._slot_labels: NameArray = np.full(0, None)
        uses_labels = any(key != "device" for each in config.overrides for key in each.match)
        self._get_labels = get_labels if uses_labels else None
        # A group inherits overrides for other groups' channels, which the root config has checked.
        if config.group_name is None:
            try:
                check_override_channels(config.overrides, config.channels)
            except ValueError as error:
                raise UserError(f"Invalid config: {error}") from None
        # Each entry is a variant from the start, so that an invalid one fails at startup.
        for index in range(len(config.overrides)):
            self._get_variant_index((index,))

    def find_variants(self, slots: IntArray) -> IntArray:
        """Return the index in `variants` of each of `slots`. This may append to `variants`."""
        if not self._config.overrides:
            return np.zeros(len(slots), np.int64)
        devices = self._store.device_names
        if len(self._slot_devices) != len(devices):
            self._slot_variants = np.zeros(len(devices), np.int64)
            self._slot_devices, self._slot_labels = np.full((2, len(devices)), None)
        distinct_slots = np.unique(slots)
        is_stale = self._slot_devices[distinct_slots] != devices[distinct_slots]
        if self._get_labels:
            labels = np.array(self._get_labels(distinct_slots), object)
            is_stale |= self._slot_labels[distinct_slots] != labels
            self._slot_labels[distinct_slots] = labels
        for slot in distinct_slots[is_stale].tolist():
            self._slot_devices[slot] = devices[slot]
            matched_indices = tuple(
                index
                for index, override in enumerate(self._config.overrides)
                if matches_device(
                    override.match, devices[slot], None, self._slot_labels[slot] or {}
                )
            )
            self._slot_variants[slot] = self._get_variant_index(matched_indices)
        return self._slot_variants[slots]

    def create_table(self, build_entry: Callable[[Config], Any]) -> Callable[[], NDArray[Any]]:
        """Return a function that returns `build_entry` of all current variants, as one array."""
        entries: list[Any] = []

        @lru_cache(maxsize=1)
        def stack_entries(count: int) -> NDArray[Any]:
            entries.extend(map(build_entry, self.variants[len(entries) : count]))
            # `np.stack` would drop the alignment of a record dtype.
            return np.array(entries, getattr(entries[0], "dtype", None))

        stack_entries(len(self.variants))
        return lambda: stack_entries(len(self.variants))

    def _get_variant_index(self, override_indices: tuple[int, ...]) -> int:
        if override_indices not in self._variant_indices:
            variant = self._config.model_copy(update={"overrides": ()})
            variant.model_fields_set.discard("overrides")
            for index in override_indices:
                override = self._config.overrides[index]
                absent_channels = override.channels.keys() - variant.channels.keys()
                variant = variant.with_overrides(
                    override.model_dump(
                        exclude_unset=True, exclude={"match": True, "channels": absent_channels}
                    )
                )
            self._variant_indices[override_indices] = len(self.variants)
            self.variants.append(variant)
        return self._variant_indices[override_indices]
