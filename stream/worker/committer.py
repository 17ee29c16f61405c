"""Commits the outbox on a background thread, and reports committed results to the monitor.

At most one transaction is open. The next one starts only after it has succeeded, so a batch that
was scored meanwhile is never committed on top of a failed one.
"""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from stream.batches.results import PipelineResults
from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.config.base import SECOND
from stream.consumers.batch_sizer import MAX_TRANSACTION_BYTES, AdaptiveBatchSizer
from stream.consumers.input_consumer import InputConsumer
from stream.consumers.shard_manager import ShardManager
from stream.kafka import (
    EndOffsets,
    KafkaError,
    Message,
    OffsetCommit,
    Topics,
    TransactionalProducer,
    get_topic_name,
)
from stream.monitor import Monitor
from stream.worker.outbox import Outbox
from stream.worker.served_group import ServedGroup

_logger = logging.getLogger(__name__)


class _PendingCommit(NamedTuple):
    #: Gives the end offsets and the wall-clock time of the commit.
    future: Future[tuple[EndOffsets, int]]
    results: list[tuple[str | None, PipelineResults]]
    arrival_time_ms: int | None
    on_committed: Callable[[], None] | None


class Committer:
    """Only the worker's thread may call its methods, or use `outbox`."""

    def __init__(
        self,
        config: Config,
        topics: Topics,
        producer: TransactionalProducer,
        manager: ShardManager,
        batch_sizer: AdaptiveBatchSizer,
        groups: Mapping[str | None, ServedGroup],
        monitor: Monitor,
    ) -> None:
        self._producer, self._manager, self._batch_sizer = producer, manager, batch_sizer
        self._groups, self._monitor = groups, monitor
        self.outbox = Outbox(config, topics)
        self._rows_partition = get_topic_name(config, "rows"), 0
        #: The end of the committed training rows in the rows topic. The caller may reset it to 0.
        self.rows_end_offset = 0
        self._executor = ThreadPoolExecutor(1, "committer")
        self._pending: _PendingCommit | None = None

    @property
    def has_pending_commit(self) -> bool:
        return self._pending is not None

    def queue_results(
        self, results_by_group: Mapping[str | None, PipelineResults], source_records: object = ()
    ) -> None:
        """Add the outputs, training rows and state changes of the results to the outbox."""
        manager = self._manager
        for name, results in results_by_group.items():
            group = self._groups[name]
            # A later reading must not restore an evicted device's history, even before the commit.
            group.initializer.discard_history(results.evicted_devices)
            self.outbox.add_results(name, results, source_records)
            if group.needs_training_rows and results.scored_batches:
                fleet_size = len(group.store) * manager.shard_count / len(manager.loaded_shards)
                self.outbox.add_training_rows(name, results, round(fleet_size))
        self.outbox.messages += manager.encode_state_changes()

    def start_commit(
        self,
        consumer: InputConsumer,
        arrival_time_ms: int | None = None,
        on_committed: Callable[[], None] | None = None,
    ) -> None:
        """Finish the pending commit, then start that of the outbox and the offsets of `consumer`.

        `arrival_time_ms` is that of the oldest record. `finish_commit` calls `on_committed`.
        """
        self.finish_commit()
        (messages, results), offset_commit = self.outbox.pop_contents(), None
        if self._manager.owned_shards:
            progress_messages, offset_commit = self._manager.begin_commit(
                consumer.get_next_offsets()
            )
            messages += progress_messages
        future = self._executor.submit(self._commit_messages, messages, offset_commit)
        self._pending = _PendingCommit(future, results, arrival_time_ms, on_committed)

    def start_commit_if_large(self, consumer: InputConsumer) -> None:
        byte_count = sum(len(message.value or b"") for message in self.outbox.messages)
        if byte_count > self._batch_sizer.scale * MAX_TRANSACTION_BYTES / 8:
            self.start_commit(consumer)

    def finish_commit(self) -> None:
        """Wait for the pending commit, if any. Record its results, or raise its error."""
        pending, self._pending = self._pending, None
        if not pending:
            return
        end_offsets, commit_time_ms = pending.future.result()
        self._manager.confirm_commit(end_offsets)
        self.rows_end_offset = end_offsets.get(self._rows_partition, self.rows_end_offset)
        latency_seconds = None
        if pending.arrival_time_ms and pending.results:
            latency_seconds = (commit_time_ms - pending.arrival_time_ms) / SECOND
            self._monitor.record_latency(latency_seconds)
        for name, results in pending.results:
            group = self._groups[name]
            drift_events = group.monitor.observe_results(results, latency_seconds)
            if drift_events and group.config.learning.enabled:
                self.outbox.add_drift_notification(name)
        if pending.on_committed:
            pending.on_committed()

    def discard_outbox(self) -> None:
        """Finish the pending commit, only logging a `KafkaError`, and drop all later work."""
        try:
            self.finish_commit()
        except KafkaError as error:
            _logger.warning("The last commit failed, so its input will be read again: %s", error)
        self.outbox.pop_contents()

    def close(self) -> None:
        with self._executor:
            self.discard_outbox()

    def _commit_messages(
        self, messages: list[Message], offset_commit: OffsetCommit | None
    ) -> tuple[EndOffsets, int]:
        """Run on the background thread. A worker without shards has no `offset_commit`."""
        end_offsets = {}
        if offset_commit:
            with self._batch_sizer.measure_commit():
                end_offsets = self._producer.commit_messages(messages, offset_commit)
        return end_offsets, get_wall_clock_ms()
