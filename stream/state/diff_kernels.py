"""Kernels that compute and apply patches to records.

A patch is an array of `PatchRun` records, and an array with the new words of all runs in order.
"""

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray
from stream.jit import Int32, Record, RecordArray, inner_kernel, kernel
from stream.state.record_layout import WORD_BYTES, RecordBytes

WordArray = NDArray[np.uint64]


class PatchRun(Record):
    """Consecutive changed words of one record. This layout is stored in the changelog."""

    #: The index among the patched devices.
    device_index: Int32
    first_word: Int32
    #: In words.
    length: Int32


@inner_kernel
def _copy_prefix(source: NDArray[np.unsignedinteger], target: NDArray[np.unsignedinteger]) -> None:
    """Copy `source` to the start of `target`. Slice assignment could allocate a temporary."""
    for index in range(len(source)):
        target[index] = source[index]


@kernel
def gather_field(field: RecordBytes, slots: IntArray, records: RecordBytes, offset: int) -> None:
    """Copy the bytes of `field` [slot, byte] for `slots` into `records`, at byte `offset`."""
    for row, slot in enumerate(slots):
        _copy_prefix(field[slot], records[row, offset:])


@kernel
def diff_records(
    before: WordArray, after: WordArray, rows: IntArray, runs: RecordArray, words: WordArray
) -> tuple[int, int]:
    """Write the patch from `before[rows]` to `after[rows]`. Return its run and word counts."""
    record_words, run_count, word_count = before.shape[1], 0, 0
    for device_index in range(len(rows)):
        old, new, word = before[rows[device_index]], after[rows[device_index]], 0
        while word < record_words:
            if old[word] == new[word]:
                word += 1
                continue
            first_word, last_word = word, word
            # A run continues across up to two unchanged words, to save the cost of a new one.
            while word < record_words and word <= last_word + 3:
                if old[word] != new[word]:
                    last_word = word
                word += 1
            _copy_prefix(new[first_word : last_word + 1], words[word_count:])
            run, length = runs[run_count], last_word + 1 - first_word
            run.device_index, run.first_word, run.length = device_index, first_word, length
            run_count, word_count = run_count + 1, word_count + length
    return run_count, word_count


@kernel
def diff_ring_buffer(
    field: RecordBytes, length: int, offset: int, slots: IntArray,
    old_write_counts: IntArray, new_write_counts: IntArray,
    runs: RecordArray, word_bytes: NDArray[np.uint8], run_count: int, word_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Append the newly written entries of a ring buffer to a patch. Return its new counts.

    `field` [slot, byte] has `length` entries and lies at byte `offset` of a record. The patch so
    far has `run_count` runs and `word_count` words, and `word_bytes` is a byte view of the words.
    """
    entry_size = field.shape[1] // length
    for device_index, slot in enumerate(slots):
        position = old_write_counts[device_index] % length
        remaining = new_write_counts[device_index] - old_write_counts[device_index]
        if remaining < 0 or remaining > length:
            position, remaining = 0, length
        while remaining:
            entry_count = min(remaining, length - position)
            first_word = position * entry_size // WORD_BYTES
            end_word = ((position + entry_count) * entry_size + WORD_BYTES - 1) // WORD_BYTES
            source = field[slot, first_word * WORD_BYTES : end_word * WORD_BYTES]
            target = word_bytes[word_count * WORD_BYTES :]
            _copy_prefix(source, target)
            target[len(source) : (end_word - first_word) * WORD_BYTES] = 0
            run = runs[run_count]
            run.device_index, run.length = device_index, end_word - first_word
            run.first_word = offset // WORD_BYTES + first_word
            run_count, word_count = run_count + 1, word_count + end_word - first_word
            position, remaining = 0, remaining - entry_count
    return run_count, word_count


@kernel
def apply_patch(
    records: WordArray, record_starts: IntArray, runs: RecordArray, words: WordArray
) -> None:
    """Patch `records`. `record_starts` has each patched device's first word, or -1 to skip it."""
    position = 0
    for run in runs:
        record_start = record_starts[run.device_index]
        if record_start >= 0:
            source = words[position : position + run.length]
            _copy_prefix(source, records[record_start + run.first_word :])
        position += run.length
