"""The labels of each device, as part of its stored state."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray
from stream.batches.readings import Labels, Readings
from stream.config.base import DAY
from stream.config.input import MAX_LABEL_BYTES, MAX_LABEL_CHANGES_PER_DAY
from stream.state.record_layout import RecordLayout
from stream.state.store import StateField, StateStore

_logger = logging.getLogger(__name__)

_STATE_NAME, _SEPARATOR = "labels", "\0"


class _LabelArrays(NamedTuple):
    #: [slot, byte]: the values in config order, as UTF-8, joined by `_SEPARATOR`.
    text: NDArray[np.uint8]
    #: The day of event time in which a value was last replaced, and the replacements in that day.
    change_day: IntArray
    change_count: IntArray


class DeviceLabels:
    """Holds the last value of each label of each device. Without `names`, it stores nothing."""

    def __init__(self, names: Sequence[str], store: StateStore) -> None:
        self._names, self._store = tuple(names), store
        self._has_logged_limit = False
        if names:
            self._state = store.declare_group(
                _STATE_NAME,
                _LabelArrays,
                json.dumps(self._names),
                text=StateField((len(names) * (MAX_LABEL_BYTES + 1),), np.uint8),
                change_day=StateField(dtype=np.int64),
                change_count=StateField(dtype=np.int64),
            )

    def get_labels(self, slots: IntArray) -> list[Labels]:
        """Return the labels of each of `slots`. Equal labels share one dict: do not modify it."""
        if not self._names:
            return [{}] * len(slots)
        distinct_slots, index = np.unique(slots, return_inverse=True)
        texts = self._get_texts()[distinct_slots].tolist()
        labels = [_decode_labels(self._names, text) for text in texts]
        return list(map(labels.__getitem__, index.tolist()))

    def update_labels(self, readings: Readings) -> None:
        """Store the labels of the admitted devices of `readings`. An absent label is unchanged."""
        if not self._names or readings.device_labels is None:
            return
        newest_time = np.full(len(readings.device_names), np.iinfo(np.int64).min)
        np.maximum.at(newest_time, readings.device_index, readings.time)
        slots = self._store.find_slots(readings.device_names)
        indices = np.flatnonzero((slots >= 0) & (newest_time > np.iinfo(np.int64).min))
        for index, stored in zip(indices.tolist(), self.get_labels(slots[indices]), strict=True):
            if (labels := readings.device_labels[index]) != stored:
                self._write_labels(slots[index], stored, labels, newest_time[index] // DAY)

    def set_labels(self, slots: IntArray, labels: Sequence[Labels]) -> None:
        """Store the first labels of the new devices in `slots`."""
        for slot, device_labels in zip(slots.tolist(), labels, strict=True):
            if self._names:
                self._write_labels(slot, {}, device_labels, 0)

    def _write_labels(self, slot: int, stored: Labels, labels: Labels, day: int) -> None:
        values = {
            name: truncate_label(labels.get(name, "")) or stored.get(name, "")
            for name in self._names
        }
        self._store.mark_modified(np.array([slot]))
        if any(values[name] != stored[name] for name in stored) and not self._count_change(
            slot, day
        ):
            values |= stored
        self._get_texts()[slot] = _SEPARATOR.join(values.values()).encode()

    def _count_change(self, slot: int, day: int) -> bool:
        """Count the replacement of a value, and return whether it is within the daily limit."""
        arrays = self._state.arrays
        if day != arrays.change_day[slot]:
            arrays.change_day[slot], arrays.change_count[slot] = day, 0
        if arrays.change_count[slot] < MAX_LABEL_CHANGES_PER_DAY:
            arrays.change_count[slot] += 1
            return True
        if not self._has_logged_limit:
            self._has_logged_limit = True
            _logger.warning(
                "The labels of device %r changed more than %d times in a day. Further changes are "
                "ignored for that day: input.labels must list only fields that describe a device.",
                self._store.device_names[slot], MAX_LABEL_CHANGES_PER_DAY,
            )  # fmt: skip
        return False

    def _get_texts(self) -> NDArray[Any]:
        """Return a view of `text` with one byte string per slot."""
        text = self._state.arrays.text
        return text.view(f"S{text.shape[1]}")[:, 0]


def read_stored_labels(layout: RecordLayout, record: memoryview) -> Labels:
    """Return the labels in the `record` of one device, under whichever config it was stored."""
    for field in layout.fields:
        if (field.group, field.name) == (_STATE_NAME, "text"):
            text = bytes(record[field.offset : field.offset + int(field.shape[0])]).rstrip(b"\0")
            return _decode_labels(tuple(json.loads(field.compatibility_key)), text)
    return {}


def truncate_label(value: str) -> str:
    """Return `value` as it is stored: at most `MAX_LABEL_BYTES` of UTF-8, without NUL."""
    data = value[:MAX_LABEL_BYTES].replace(_SEPARATOR, "").encode(errors="replace")
    return data[:MAX_LABEL_BYTES].decode(errors="ignore")


@lru_cache(maxsize=2**14)
def _decode_labels(names: tuple[str, ...], text: bytes) -> Labels:
    values = text.decode().split(_SEPARATOR)
    return {name: value for name, value in zip(names, values, strict=False) if value}
