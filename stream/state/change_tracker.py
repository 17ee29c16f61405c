"""Computes byte-level patches for modified devices, independent of what their fields mean."""

import math

import numpy as np

from stream.batches.base import IntArray
from stream.jit import RecordArray
from stream.state.diff_kernels import (
    PatchRun,
    WordArray,
    diff_records,
    diff_ring_buffer,
    gather_field,
)
from stream.state.record_layout import WORD_BYTES, FieldLayout, RecordBytes
from stream.state.store import StateStore


class ChangeTracker:
    """Copies each tracked device's record before and after its modification, and diffs the two.

    Ring buffers are not copied: their write counts identify the entries that changed.
    """

    def __init__(self, store: StateStore) -> None:
        self._store, self.layout = store, store.get_layout()
        offsets = {(field.group, field.name): field.offset for field in self.layout.fields}
        #: Each ring buffer, with the word index of its write count.
        self._ring_buffers: list[tuple[FieldLayout, int]] = []
        for field in self.layout.fields:
            if count_field := store.groups[field.group].fields[field.name].write_count_field:
                self._ring_buffers.append((field, offsets[field.group, count_field] // WORD_BYTES))
        self._copied_field_count = len(self.layout.fields) - len(self._ring_buffers)
        self._copied_size = min(
            (field.offset for field, _ in self._ring_buffers), default=self.layout.record_size
        )
        self._before, self._after = np.zeros((2, 0, self._copied_size), np.uint8)
        #: The slot of each row of `_before` that is in use.
        self._slots: IntArray = np.empty(0, np.int64)
        self._byte_views: list[RecordBytes] = []

    def export_records(self, slots: IntArray) -> RecordBytes:
        """Return the same as `StateStore.export_records`, faster for the few slots of a commit."""
        return self._gather_fields(slots, np.zeros((len(slots), self.layout.record_size), np.uint8))

    def track_slots(self, slots: IntArray) -> None:
        """Copy the current state of `slots`, which must be distinct and not yet tracked."""
        old_count, new_count = len(self._slots), len(self._slots) + len(slots)
        if new_count > len(self._before):
            before, self._after = np.zeros((2, 2 * new_count, self._copied_size), np.uint8)
            before[:old_count], self._before = self._before[:old_count], before
        self._gather_fields(slots, self._before[old_count:new_count], self._copied_field_count)
        self._slots = np.concatenate([self._slots, slots])

    def take_snapshot(self) -> IntArray:
        """Copy the modified state of the tracked slots, stop tracking them, and return them."""
        slots, self._slots = self._slots, self._slots[:0]
        self._gather_fields(slots, self._after, self._copied_field_count)
        return slots

    def compute_patch(self, rows: IntArray, slots: IntArray) -> tuple[RecordArray, WordArray]:
        """Return the runs and words of a patch. `slots` is `take_snapshot()[rows]`."""
        before, after = self._before.view(np.uint64), self._after.view(np.uint64)
        max_runs = self._copied_size // WORD_BYTES // 4 + 1 + 2 * len(self._ring_buffers)
        max_words = self.layout.record_size // WORD_BYTES + 2 * len(self._ring_buffers)
        # Only the pages that are written take memory.
        runs = np.empty(len(rows) * max_runs, PatchRun.dtype)
        words = np.empty(len(rows) * max_words, np.uint64)
        run_count, word_count = diff_records(before, after, rows, runs, words)
        ring_views = self._get_byte_views()[self._copied_field_count :]
        for view, (field, count_word) in zip(ring_views, self._ring_buffers, strict=True):
            run_count, word_count = diff_ring_buffer(
                view, self._store.get_array(field.group, field.name).shape[1], field.offset, slots,
                before[rows, count_word].view(np.int64), after[rows, count_word].view(np.int64),
                runs, words.view(np.uint8), run_count, word_count,
            )  # fmt: skip
        return runs[:run_count], words[:word_count]

    def _get_byte_views(self) -> list[RecordBytes]:
        """Return each field's array as [slot, byte]. The views are cached until the store grows."""
        if not self._byte_views or len(self._byte_views[0]) != len(self._store.device_names):
            arrays = (self._store.get_array(f.group, f.name) for f in self.layout.fields)
            self._byte_views = [
                array.reshape(len(array), math.prod(array.shape[1:])).view(np.uint8)
                for array in arrays
            ]
        return self._byte_views

    def _gather_fields(
        self, slots: IntArray, records: RecordBytes, field_count: int | None = None
    ) -> RecordBytes:
        """Copy the first `field_count` fields, or all, into `records`, and return `records`."""
        views = self._get_byte_views()[:field_count]
        for view, field in zip(views, self.layout.fields, strict=False):
            gather_field(view, slots, records, field.offset)
        return records
