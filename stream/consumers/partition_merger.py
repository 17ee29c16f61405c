"""Merges input partitions, so that a device that spans several is processed in event-time order.

The order within each partition is preserved. Among the partitions' head messages, the one with the
earliest send time is released first, unless another partition holds an earlier reading of its
device. Nothing is released while a partition with unfetched messages has too few queued to decide.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from kafka import TopicPartition
from numpy.typing import NDArray

from stream.batches.base import BoolArray, ColumnBatch, IntArray
from stream.batches.readings import Rejection
from stream.consumers.record_batch import RecordBatch
from stream.jit import kernel

#: Totals over all partitions: the lookahead, and the capacity of the queue beyond it.
_LOOKAHEAD_MESSAGES, _MAX_QUEUED_MESSAGES, _MAX_QUEUED_BYTES = 2048, 16_384, 2**26
#: Once a device is seen on two partitions, messages wait this long for earlier ones.
_REORDER_DELAY_MS = 500
#: For each message, at most this many earlier messages of its device are checked.
_MAX_CHECKED_PREDECESSORS = 32


class BatchLimits(NamedTuple):
    """The maximum size of a batch. A single message may exceed it."""

    reading_count: int
    device_count: int


@dataclass(frozen=True)
class _MessageQueue(ColumnBatch):
    """One entry per queued message, in order of arrival."""

    partition_index: IntArray
    #: The record's timestamp, or its arrival time if that is earlier.
    send_time: IntArray
    byte_count: IntArray
    #: The decoder's `Rejection`s of the message as a list, or None.
    rejections: NDArray[np.object_]


class _Predecessors(NamedTuple):
    """For message `m`, `messages[starts[m] : ends[m]]` are earlier messages of the same device."""

    #: Message indices, sorted by device and event time.
    messages: IntArray
    starts: IntArray
    ends: IntArray


class PartitionMerger:
    """A bounded queue of decoded messages from `partitions`, released in merged order."""

    def __init__(self, partitions: Sequence[TopicPartition], batch_scale: int = 1) -> None:
        """`batch_scale` multiplies the message capacity, for batches that span several groups."""
        self._index_by_partition = {partition: index for index, partition in enumerate(partitions)}
        partition_count = max(len(partitions), 1)
        # The next three limits apply to each partition.
        self._lookahead = (
            max(_LOOKAHEAD_MESSAGES // partition_count, 64) if partition_count > 1 else 1
        )
        self._message_capacity = self._lookahead + batch_scale * min(
            max(_MAX_QUEUED_MESSAGES // partition_count, 256), 2048
        )
        self._byte_capacity = max(_MAX_QUEUED_BYTES // partition_count, 2**20)
        self._batch: RecordBatch | None = None
        empty = np.empty(0, np.int64)
        self._queue = _MessageQueue(empty, empty, empty, np.empty(0, object))
        #: Enables reordering. Set by an unkeyed message, or a device seen on two partitions.
        self.devices_span_partitions = False

    @property
    def message_count(self) -> int:
        return len(self._queue)

    def add_batch(self, batch: RecordBatch, rejections: Sequence[Rejection]) -> None:
        """Queue the records of `batch`, with the decoder's `rejections` of them."""
        rejections_by_record = np.full(len(batch.records), None)
        for rejection in rejections:
            index = rejection.source_index
            rejections_by_record[index] = [*(rejections_by_record[index] or ()), rejection]
        metadata = [
            (
                self._index_by_partition[record.topic, record.partition],
                record.timestamp,
                record.serialized_value_size,
            )
            for record in batch.records
        ]
        partition_index, send_time, byte_count = np.array(metadata, np.int64).T
        new_messages = _MessageQueue(partition_index, send_time, byte_count, rejections_by_record)
        self._queue = _MessageQueue.concatenate([self._queue, new_messages])
        self._batch = (
            batch if self._batch is None else RecordBatch.concatenate([self._batch, batch])
        )
        self.devices_span_partitions |= (
            len(self._index_by_partition) > 1 and batch.records[0].key is None
        )

    def get_full_mask(self) -> BoolArray:
        """Return, for each partition, whether it has reached its message or byte capacity."""
        return (self._count_by_partition() >= self._message_capacity) | (
            self._count_by_partition(self._queue.byte_count) >= self._byte_capacity
        )

    def get_head_offsets(self) -> dict[TopicPartition, int]:
        """Return the offset of the first queued message of each partition that has one."""
        if self._batch is None:
            return {}
        heads = self._batch.records[np.unique(self._queue.partition_index, return_index=True)[1]]
        return {TopicPartition(record.topic, record.partition): record.offset for record in heads}

    def release_batch(
        self, has_unfetched: BoolArray, now_ms: int, limits: BatchLimits
    ) -> tuple[RecordBatch, list[Rejection]] | None:
        """Dequeue and return the next batch and its rejections, or None if no message is ready.

        `has_unfetched` marks the partitions that have more messages on the broker.
        """
        if self._batch is None:
            return None
        np.minimum(self._queue.send_time, now_ms, out=self._queue.send_time)
        order = self._compute_release_order(self._batch, has_unfetched, now_ms, limits)
        if not len(order):
            return None
        rejections = [
            rejection._replace(source_index=index)
            for index in np.flatnonzero(self._queue.rejections[order]).tolist()
            for rejection in self._queue.rejections[order[index]]
        ]
        remaining = np.delete(np.arange(len(self._queue)), order)
        released, self._queue = self._batch.select_records(order), self._queue[remaining]
        self._batch = self._batch.select_records(remaining) if len(remaining) else None
        return released, rejections

    def _count_by_partition(self, weights: IntArray | None = None) -> NDArray[Any]:
        return np.bincount(self._queue.partition_index, weights, len(self._index_by_partition))

    def _compute_release_order(
        self, batch: RecordBatch, has_unfetched: BoolArray, now_ms: int, limits: BatchLimits
    ) -> IntArray:
        """Return the queue indices of the messages to release, in merged order."""
        readings = batch.readings.merge_duplicate_devices()
        queue, message_counts = self._queue, self._count_by_partition()
        # One reading represents each message. A message without readings has device -1.
        device, event_time = np.full((2, len(queue)), -1)
        device[readings.source_index] = readings.device_index
        event_time[readings.source_index] = readings.time
        partition_by_device = np.zeros(len(readings.device_names) + 1, np.int64)
        partition_by_device[device] = queue.partition_index
        self.devices_span_partitions |= bool(
            np.any((partition_by_device[device] != queue.partition_index) & (device >= 0))
        )
        predecessors = (
            _find_predecessors(device, event_time)
            if self.devices_span_partitions
            else _Predecessors(*np.zeros((3, len(queue)), np.int64))
        )
        ends = np.cumsum(message_counts)
        min_queued = np.clip((message_counts + 1) // 2, 1, self._lookahead) * has_unfetched
        order = np.empty(len(queue), np.int64)
        release_count = _merge_partitions(
            np.argsort(queue.partition_index, kind="stable"), ends - message_counts, ends,
            min_queued, queue.partition_index, queue.send_time,
            now_ms - _REORDER_DELAY_MS * self.devices_span_partitions, predecessors,
            np.zeros(len(queue), bool), order,
        )  # fmt: skip
        return _truncate_to_limits(order[:release_count], readings.source_index, device, limits)


def _truncate_to_limits(
    order: IntArray, source_index: IntArray, device: IntArray, limits: BatchLimits
) -> IntArray:
    """Return the longest prefix of `order` within `limits`, but at least its first message."""
    reading_counts = np.maximum(np.bincount(source_index, minlength=len(device)), 1)[order]
    message_count = int(np.searchsorted(np.cumsum(reading_counts), limits.reading_count, "right"))
    first_occurrences = np.sort(np.unique(device[order[:message_count]], return_index=True)[1])
    if len(first_occurrences) > limits.device_count:
        message_count = first_occurrences[limits.device_count]
    return order[: max(message_count, 1)]


def _find_predecessors(device: IntArray, event_time: IntArray) -> _Predecessors:
    messages, rank = np.lexsort((event_time, device)), np.arange(len(device))
    current, previous = messages[1:], messages[:-1]
    is_new_device = np.append(True, device[current] != device[previous])
    is_new_time = is_new_device | np.append(True, event_time[current] != event_time[previous])
    starts, ends = np.empty((2, len(device)), np.int64)
    starts[messages] = np.maximum.accumulate(rank * is_new_device)
    ends[messages] = np.maximum.accumulate(rank * is_new_time)
    return _Predecessors(messages, np.maximum(starts, ends - _MAX_CHECKED_PREDECESSORS), ends)


@kernel
def _merge_partitions(
    messages_by_partition: IntArray,
    heads: IntArray,
    ends: IntArray,
    min_queued: IntArray,
    partition_index: IntArray,
    send_time: IntArray,
    release_cutoff_ms: int,
    predecessors: _Predecessors,
    is_released: BoolArray,
    order: IntArray,
) -> int:
    """Fill `order` with the indices of the messages to release, and return their number.

    `messages_by_partition[heads[p] : ends[p]]` is the queue of partition `p`. Merging stops when a
    queue is shorter than `min_queued[p]`, or the next message was sent after `release_cutoff_ms`.
    """
    for release_count in range(len(order)):
        best, is_best_blocked = -1, True
        for partition in range(len(heads)):
            if ends[partition] - heads[partition] < min_queued[partition]:
                return release_count
            if heads[partition] == ends[partition]:
                continue
            message, is_blocked = messages_by_partition[heads[partition]], False
            for rank in range(predecessors.starts[message], predecessors.ends[message]):
                is_blocked = is_blocked or (
                    not is_released[predecessors.messages[rank]]
                    and partition_index[predecessors.messages[rank]] != partition
                )
            # Outlier event times can block every partition. The earliest send time then wins.
            if best < 0 or (is_blocked, send_time[message]) < (is_best_blocked, send_time[best]):
                best, is_best_blocked = message, is_blocked
        if send_time[best] > release_cutoff_ms:
            return release_count
        order[release_count], is_released[best] = best, True
        heads[partition_index[best]] += 1
    return len(order)
