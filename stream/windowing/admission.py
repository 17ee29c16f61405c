"""Decides which devices get a slot when the store is full.

A new device that reports in a second step displaces a device that reported in only one. A flood of
single-use ids can therefore neither evict real devices nor exclude them.
"""

import zlib

import numpy as np

from stream.batches.base import BoolArray, IntArray
from stream.batches.readings import Readings, Rejection
from stream.batches.results import PipelineResults
from stream.state.store import StateGroup, StateStore
from stream.windowing.grid_state import NEVER, GridSettings, OpenRows, Timeline

#: The size of the hash table that records when each rejected device first reported.
_CANDIDATE_TABLE_SIZE = 2**18


class AdmissionPolicy:
    """Allocates slots to the devices of a batch, evicting single-step devices if necessary."""

    def __init__(
        self,
        store: StateStore,
        timeline: StateGroup[Timeline],
        open_rows: StateGroup[OpenRows],
        settings: GridSettings,
    ) -> None:
        self._store, self._settings = store, settings
        self._timeline, self._open_rows = timeline, open_rows
        self._candidate_hashes, self._first_times = np.zeros((2, _CANDIDATE_TABLE_SIZE), np.int64)

    def assign_slots(self, readings: Readings, results: PipelineResults) -> IntArray:
        """Return a slot for each of `readings.device_names`; -1 if rejected or without readings."""
        present = np.flatnonzero(np.bincount(readings.device_index))
        devices = [readings.device_names[index] for index in present.tolist()]
        slots = self._store.find_slots(devices)
        new_indices = np.flatnonzero(slots < 0)
        if len(new_indices) > (free_count := self._store.capacity - len(self._store)):
            is_recurring = self._update_candidates(readings, present[new_indices])
            if (required_slot_count := int(is_recurring.sum()) - free_count) > 0:
                self._evict_devices(required_slot_count, slots, results)
            new_indices = new_indices[np.argsort(~is_recurring, kind="stable")]
        if len(new_indices):
            slots[new_indices] = self._store.admit_devices(
                [devices[i] for i in new_indices.tolist()]
            )
        all_slots = np.full(len(readings.device_names), -1, np.int64)
        all_slots[present] = slots
        return all_slots

    def _update_candidates(self, readings: Readings, device_indices: IntArray) -> BoolArray:
        """Record new devices. Return which have reported in two steps, in this batch or before."""
        names = readings.device_names
        first_time, last_time = np.full(len(names), -NEVER), np.full(len(names), NEVER)
        np.minimum.at(first_time, readings.device_index, readings.time)
        np.maximum.at(last_time, readings.device_index, readings.time)
        first_time, last_time = first_time[device_indices], last_time[device_indices]
        keys = (names[index].encode(errors="replace") for index in device_indices.tolist())
        hashes = np.fromiter(map(zlib.crc32, keys), np.int64, len(device_indices))
        buckets = hashes % _CANDIDATE_TABLE_SIZE
        is_known = self._candidate_hashes[buckets] == hashes
        np.minimum(first_time, self._first_times[buckets], out=first_time, where=is_known)
        self._candidate_hashes[buckets], self._first_times[buckets] = hashes, first_time
        return 2 * (last_time - first_time) > self._settings.step_ms

    def _evict_devices(
        self, max_count: int, protected_slots: IntArray, results: PipelineResults
    ) -> None:
        """Evict up to `max_count` devices that reported in only one step, oldest first."""
        timeline, rows = self._timeline.arrays, self._open_rows.arrays
        slots = self._store.get_occupied_slots()
        has_pending_row = rows.step[slots, self._settings.pending_row] != NEVER
        is_single_step = (timeline.opened_row_count[slots] <= 1) & ~has_pending_row
        slots = np.setdiff1d(slots[is_single_step], protected_slots)
        slots = slots[np.argsort(timeline.newest_step[slots], kind="stable")[:max_count]]
        is_open = rows.step[slots] > timeline.closed_step[slots, None]
        lost_counts = (rows.reading_count[slots].sum(axis=2) * is_open).sum(axis=1).tolist()
        statistics = results.input_statistics
        for device, lost_count in zip(self._store.evict_slots(slots), lost_counts, strict=True):
            results.evicted_devices.append(device)
            if lost_count:
                statistics.reading_counts["too_many_devices"] += lost_count
                detail = "the device reported in one step only, and was evicted for a recurring one"
                statistics.rejections.append(Rejection(-1, "too_many_devices", detail, device))
