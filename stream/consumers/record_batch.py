"""Decoded readings with their source records, which dead letters must quote."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray
from stream.batches.group_channels import drop_unused_devices
from stream.batches.readings import Labels, Readings


class SourceRecord(NamedTuple):
    """The fields of a `ConsumerRecord` that a dead letter needs. Routed messages store these."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


def get_decoder_input(
    records: Sequence[Any],
) -> tuple[list[bytes | None], list[bytes | None], list[int]]:
    """Return the values, keys and timestamps of `ConsumerRecord`s.

    A Confluent schema id in a header is prepended to its value or key, as in the wire format.
    """
    values, keys = [record.value for record in records], [record.key for record in records]
    payloads_by_header = {"__value_schema_id": values, "__key_schema_id": keys}
    for index, record in enumerate(records):
        if record.headers:
            for name, schema_id in dict(record.headers).items():
                payloads = payloads_by_header.get(name)
                if payloads and schema_id and payloads[index] is not None:
                    payloads[index] = schema_id + payloads[index]
    return values, keys, [record.timestamp for record in records]


def _compact_indices(indices: IntArray, upper_bound: int) -> tuple[IntArray, IntArray]:
    """Return `np.unique(indices, return_inverse=True)`, in linear time."""
    is_used = np.zeros(upper_bound, bool)
    is_used[indices] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[indices]


@dataclass(frozen=True)
class RecordBatch:
    """Readings and the Kafka records that they were decoded from."""

    readings: Readings
    #: `SourceRecord`s or `ConsumerRecord`s, indexed by `readings.source_index`.
    records: NDArray[np.object_]

    def __len__(self) -> int:
        """Return the number of readings. A batch of undecodable records has length 0."""
        return len(self.readings)

    def __getitem__(self, selection: Any) -> RecordBatch:
        """Return the selected readings, with only the devices and records that they refer to."""
        readings = drop_unused_devices(self.readings[selection])
        records, source_index = _compact_indices(readings.source_index, len(self.records))
        return RecordBatch(replace(readings, source_index=source_index), self.records[records])

    def select_records(self, record_indices: IntArray) -> RecordBatch:
        """Return the records at `record_indices`, in that order, each with its readings."""
        new_index = np.full(len(self.records), -1)
        new_index[record_indices] = np.arange(len(record_indices))
        source_index = new_index[self.readings.source_index]
        selected = np.flatnonzero(source_index >= 0)
        selected = selected[np.argsort(source_index[selected], kind="stable")]
        readings = replace(self[selected].readings, source_index=source_index[selected])
        return RecordBatch(readings, self.records[record_indices])

    @staticmethod
    def concatenate(batches: Sequence[RecordBatch]) -> RecordBatch:
        """Return one or more `batches` as one, with device and record indices renumbered."""
        if len(batches) == 1:
            return batches[0]
        has_labels = any(batch.readings.device_labels is not None for batch in batches)
        index_by_device: dict[Hashable, int] = {}
        names: list[str] = []
        all_labels: list[Labels] = []
        parts, record_count = [], 0
        for batch in batches:
            readings, new_indices = batch.readings, []
            for name, labels in zip(
                readings.device_names, readings.device_labels or repeat({}), strict=False
            ):
                key = (name, *labels.items()) if labels else name
                new_indices.append(index_by_device.setdefault(key, len(names)))
                if len(index_by_device) > len(names):
                    names.append(name)
                    all_labels.append(labels)
            device_index = np.array(new_indices, np.int64)[readings.device_index]
            parts.append(
                replace(
                    readings,
                    device_index=device_index,
                    source_index=readings.source_index + record_count,
                    fold=np.zeros_like(device_index) if readings.fold is None else readings.fold,
                )
            )
            record_count += len(batch.records)
        readings = replace(
            Readings.concatenate(parts),
            device_names=names,
            device_labels=all_labels if has_labels else None,
        )
        return RecordBatch(readings, np.concatenate([batch.records for batch in batches]))
