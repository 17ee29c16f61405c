"""Reads everything that a worker consumes under one shard assignment, and forms batches.

Input is decoded and merged. Readings of local shards go directly into the batch. The rest go to
the routed topic, in the same transaction.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import compress
from statistics import median_high
from typing import NamedTuple

import numpy as np
from kafka import IsolationLevel, KafkaAdminClient, OffsetSpec, TopicPartition
from kafka.consumer.fetcher import ConsumerRecord

from stream.batches.base import BoolArray
from stream.batches.readings import InputStatistics, Readings, Rejection
from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.consumers.batch_sizer import get_batch_scale
from stream.consumers.partition_merger import BatchLimits, PartitionMerger
from stream.consumers.record_batch import RecordBatch, SourceRecord, get_decoder_input
from stream.consumers.repartitioner import Repartitioner
from stream.consumers.shard_manager import ShardManager
from stream.kafka import (
    CompactedTable,
    Heartbeat,
    InputPartitions,
    Message,
    Topics,
    create_consumer,
    fetch_end_offsets,
    get_position,
)

_logger = logging.getLogger(__name__)

#: Takes the values, keys, timestamps and topics of records.
type _DecodeFunction = Callable[
    [list[bytes | None], list[bytes | None], list[int], list[str]], tuple[Readings, InputStatistics]
]
#: The interval at which watermarks, and so the pipeline's clock, can advance.
_WATERMARK_INTERVAL_MS = 1000
_IDLE_POLL_TIMEOUT_MS, _BUSY_POLL_TIMEOUT_MS, _FOLLOW_UP_POLL_TIMEOUT_MS = 200, 20, 10
#: Limits how long one batch waits for a lagging partition.
_MAX_POLLS_PER_BATCH = 50


@dataclass
class InputBatch:
    """The input of one transaction."""

    #: The readings of local shards, or None if there are none.
    record_batch: RecordBatch | None = None
    #: Readings and watermarks for other workers.
    routed_messages: list[Message] = field(default_factory=list)
    #: The decoder's outcomes, and the records that it rejected.
    statistics: InputStatistics = field(default_factory=InputStatistics)
    rejected_records: list[tuple[Rejection, SourceRecord]] = field(default_factory=list)
    #: Whether input or routed readings were consumed, so that offsets must be committed.
    has_consumed: bool = False
    #: An estimate of when the oldest record of `record_batch` reached Kafka.
    arrival_time_ms: int | None = None


class _PendingWatermark(NamedTuple):
    """`time_ms` becomes the watermark once all input before `end_offsets` has been batched."""

    time_ms: int
    end_offsets: dict[TopicPartition, int]


class InputConsumer:
    """Consumes this worker's input partitions and routed partitions, and keeps `tables` current."""

    def __init__(
        self,
        config: Config,
        topics: Topics,
        admin: KafkaAdminClient,
        shard_manager: ShardManager,
        input_partitions: InputPartitions,
        tables: Collection[CompactedTable],
        decode: _DecodeFunction,
    ) -> None:
        self._admin, self._decode = admin, decode
        self._repartitioner = Repartitioner(config, topics)
        self._local_shards = shard_manager.loaded_shards
        #: The shards whose input this worker reads. That goes on while a shard waits for capacity.
        input_shards = range(shard_manager.input_shard_count)
        self._owned_input_shards = shard_manager.owned_shards.intersection(input_shards)
        self._input_partitions = [
            partition
            for partition in input_partitions
            if partition.partition % len(input_shards) in self._owned_input_shards
        ]
        self._merger = PartitionMerger(self._input_partitions, get_batch_scale(config))
        self._tables = {table.partition: table for table in tables}
        self._routed_queues: dict[TopicPartition, deque[ConsumerRecord]] = {
            shard_manager.get_routed_partition(shard): deque() for shard in self._local_shards
        }
        committed_offsets = shard_manager.fetch_committed_offsets(
            [
                *self._input_partitions,
                *map(shard_manager.get_routed_partition, shard_manager.owned_shards),
            ]
        )
        #: To preserve order, no input is released until the routed partitions reach these offsets.
        self._barriers = fetch_end_offsets(
            admin, self._routed_queues, IsolationLevel.READ_UNCOMMITTED
        )
        self._input_end_offsets: dict[TopicPartition, int] = {}
        self._pending_watermark: _PendingWatermark | None = None
        self._last_watermark_check_ms = 0
        #: By local shard and input shard: all input sent before this time has been batched.
        self._watermarks = {shard: dict.fromkeys(input_shards, 0) for shard in self._local_shards}
        self._reading_counts: Counter[str] = Counter()
        #: The offsets that expired between the committed position and the oldest record.
        self.expired_record_count = 0
        table_offsets = {table.partition: table.next_offset or None for table in tables}
        start_offsets = self._resolve_start_offsets(committed_offsets | table_offsets)
        self._positions = {
            partition: start_offsets[partition]
            for partition in (*self._input_partitions, *self._routed_queues)
        }
        #: Of the routed partitions that are not read, because their shards wait for capacity.
        self._waiting_offsets = {
            partition: start_offsets.pop(partition)
            for partition in committed_offsets.keys() - self._positions.keys()
        }
        # An expired offset raises, so that the next `InputConsumer` logs the loss.
        self._consumer = create_consumer(config, fetch_max_wait_ms=50, auto_offset_reset="none")
        self._consumer.assign(list(start_offsets))
        for partition, offset in start_offsets.items():
            self._consumer.seek(partition, offset)

    def read_batch(self, limits: BatchLimits) -> InputBatch:
        """Return the next batch, which is empty if nothing arrives within a short timeout."""
        self._refresh_end_offsets()
        self._fill_queues()
        batch, offsets = InputBatch(), self.get_next_offsets()
        self._barriers = {
            partition: end for partition, end in self._barriers.items() if offsets[partition] < end
        }
        watermark = min(self.get_watermarks().values(), default=0)
        parts = self._dequeue_routed(batch, limits)
        if not self._barriers:
            parts += self._dequeue_input(batch, limits)
            self._advance_watermarks(batch)
        if parts := [part for part in parts if len(part)]:
            batch.record_batch = RecordBatch.concatenate(parts)
            batch.arrival_time_ms = _estimate_arrival_time(batch.record_batch, watermark)
        if unknown_count := self._repartitioner.unknown_channel_count:
            batch.statistics.reading_counts["unknown_channel"] += unknown_count
            self._repartitioner.unknown_channel_count = 0
        return batch

    def read_table(self, table: CompactedTable, end_offset: int, heartbeat: Heartbeat) -> None:
        """Poll until `table` has reached `end_offset`, which must follow a committed message."""
        while table.next_offset < end_offset:
            heartbeat()
            self._poll_records(_BUSY_POLL_TIMEOUT_MS)

    def get_next_offsets(self) -> dict[TopicPartition, int]:
        """Return the first unbatched offset of each input partition and routed partition."""
        routed_heads = {
            partition: queue[0].offset for partition, queue in self._routed_queues.items() if queue
        }
        head_offsets = routed_heads | self._merger.get_head_offsets()
        return self._waiting_offsets | self._positions | head_offsets

    def get_watermarks(self) -> dict[int, int]:
        """Return, by shard, the wall-clock time before which all input has been batched, or 0."""
        return {shard: min(times.values()) for shard, times in self._watermarks.items()}

    def compute_lag(self) -> int:
        """Return the number of unbatched offsets in the input partitions and routed partitions."""
        end_offsets = self._input_end_offsets | {
            partition: self._consumer.highwater(partition) or 0 for partition in self._routed_queues
        }
        return sum(
            max(end_offsets.get(partition, 0) - offset, 0)
            for partition, offset in self.get_next_offsets().items()
        )

    def close(self) -> None:
        self._consumer.close(autocommit=False)

    def _resolve_start_offsets(
        self, offsets: dict[TopicPartition, int | None]
    ) -> dict[TopicPartition, int]:
        """Return `offsets`, with the oldest retained offset for any that is None or invalid."""
        oldest = self._admin.list_partition_offsets(dict.fromkeys(offsets, OffsetSpec.EARLIEST))
        ends, starts = fetch_end_offsets(self._admin, offsets, IsolationLevel.READ_UNCOMMITTED), {}
        for partition, offset in offsets.items():
            starts[partition] = max(offset or 0, oldest[partition].offset)
            if starts[partition] > ends[partition]:
                starts[partition] = oldest[partition].offset
                _logger.warning(
                    "%s-%d was truncated or recreated. Reading from its oldest offset.", *partition
                )
            elif offset is not None and offset < starts[partition]:
                self.expired_record_count += starts[partition] - offset
                _logger.warning(
                    "%d offsets of %s-%d expired before they were read.",
                    starts[partition] - offset,
                    *partition,
                )
        return starts

    def _refresh_end_offsets(self) -> None:
        now_ms = get_wall_clock_ms()
        is_due = abs(now_ms - self._last_watermark_check_ms) >= _WATERMARK_INTERVAL_MS
        if is_due or (self._merger.devices_span_partitions and self._merger.message_count):
            self._input_end_offsets = fetch_end_offsets(self._admin, self._input_partitions)
        if is_due:
            self._last_watermark_check_ms = now_ms
            self._pending_watermark = self._pending_watermark or _PendingWatermark(
                now_ms, self._input_end_offsets
            )

    def _get_unfetched_mask(self) -> BoolArray:
        """Return, for each input partition, whether the broker has records that are not fetched."""
        return np.array(
            [
                self._positions[partition] < self._input_end_offsets[partition]
                for partition in self._input_partitions
            ],
            bool,
        )

    def _needs_more_input(self) -> bool:
        """Return whether an input partition has both unfetched records and queue capacity."""
        return bool((self._get_unfetched_mask() & ~self._merger.get_full_mask()).any())

    def _fill_queues(self) -> None:
        timeout_ms = self._get_poll_timeout_ms()
        # Prefetched records are as old as the previous batch. Newer ones need a second poll.
        if self._poll_records(0):
            timeout_ms = min(timeout_ms, _FOLLOW_UP_POLL_TIMEOUT_MS)
        for _ in range(_MAX_POLLS_PER_BATCH):
            self._poll_records(timeout_ms)
            if self._barriers or not self._needs_more_input():
                return
            timeout_ms = _BUSY_POLL_TIMEOUT_MS

    def _get_poll_timeout_ms(self) -> int:
        """Return 0 if queued records can be released, and a short timeout if work is pending."""
        queued_count = self._merger.message_count
        is_input_delayed = self._barriers or self._merger.devices_span_partitions
        if any(self._routed_queues.values()) or (queued_count and not is_input_delayed):
            return 0
        is_busy = queued_count or self._barriers or self._pending_watermark
        return _BUSY_POLL_TIMEOUT_MS if is_busy else _IDLE_POLL_TIMEOUT_MS

    def _poll_records(self, timeout_ms: int) -> bool:
        """Poll the partitions that have queue capacity. Return whether any record arrived."""
        full_partitions = set(compress(self._input_partitions, self._merger.get_full_mask()))
        full_partitions |= {partition for partition, queue in self._routed_queues.items() if queue}
        paused_partitions = self._consumer.paused()
        self._consumer.pause(*full_partitions - paused_partitions)
        self._consumer.resume(*paused_partitions - full_partitions)
        is_batch_ready = full_partitions and not self._barriers and not self._needs_more_input()
        input_records = []
        records_by_partition = self._consumer.poll(0 if is_batch_ready else timeout_ms)
        for partition, records in records_by_partition.items():
            if partition in self._tables:
                self._tables[partition].apply_records(records)
            elif partition in self._routed_queues:
                self._routed_queues[partition] += records
            else:
                input_records += records
        self._positions = {
            partition: get_position(self._consumer, partition) for partition in self._positions
        }
        if input_records:
            topics = [record.topic for record in input_records]
            readings, statistics = self._decode(*get_decoder_input(input_records), topics)
            self._reading_counts += statistics.reading_counts
            self._merger.add_batch(
                RecordBatch(readings, np.fromiter(input_records, object)), statistics.rejections
            )
        return bool(records_by_partition)

    def _dequeue_routed(self, batch: InputBatch, limits: BatchLimits) -> list[RecordBatch]:
        """Return routed readings in timestamp order, up to `limits`, and apply watermarks."""
        parts, reading_count, devices = [], 0, set[str]()
        while queues := [queue for queue in self._routed_queues.values() if queue]:
            if reading_count >= limits.reading_count or len(devices) >= limits.device_count:
                break
            record = min(queues, key=lambda queue: queue[0].timestamp).popleft()
            part, watermarks = self._repartitioner.decode_value(record.value)
            self._watermarks[record.partition].update(watermarks)
            if part is not None:
                batch.has_consumed, reading_count = True, reading_count + len(part)
                devices.update(part.readings.device_names)
                parts.append(part)
        return parts

    def _dequeue_input(self, batch: InputBatch, limits: BatchLimits) -> list[RecordBatch]:
        """Return merged input of local shards, and add the remainder to `batch`."""
        released = self._merger.release_batch(
            self._get_unfetched_mask(), get_wall_clock_ms(), limits
        )
        if not released:
            return []
        merged, rejections = released
        batch.has_consumed, batch.statistics = (
            True,
            InputStatistics(self._reading_counts, rejections),
        )
        batch.rejected_records = [
            (rejection, merged.records[rejection.source_index]) for rejection in rejections
        ]
        self._reading_counts = Counter()
        local, batch.routed_messages = self._repartitioner.route_batch(merged, self._local_shards)
        return [local]

    def _advance_watermarks(self, batch: InputBatch) -> None:
        """Apply the pending watermark if it was reached, and add it to `batch` for other shards."""
        pending, offsets = self._pending_watermark, self.get_next_offsets()
        if pending and all(
            offsets[partition] >= end for partition, end in pending.end_offsets.items()
        ):
            watermarks = dict.fromkeys(self._owned_input_shards, pending.time_ms)
            for times in self._watermarks.values():
                times.update(watermarks)
            if watermarks:
                batch.routed_messages += self._repartitioner.encode_watermarks(
                    watermarks, self._local_shards
                )
            self._pending_watermark = None


def _estimate_arrival_time(batch: RecordBatch, watermark: int) -> int:
    """Return about when the oldest record reached Kafka, although producers' clocks may be slow.

    All records arrived after `watermark`, so an earlier timestamp is wrong. Before the first
    watermark, only the majority can tell a backlog from a slow clock.
    """
    timestamps = [record.timestamp for record in batch.records]
    if not watermark:
        return median_high(timestamps)
    return min((time for time in timestamps if time >= watermark), default=watermark)
