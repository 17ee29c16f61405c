"""The worker's loop: read a batch and score it, while the previous batch is being committed."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing

import numpy as np

from stream.batches.base import IntArray
from stream.batches.group_channels import GroupChannels
from stream.batches.results import PipelineResults
from stream.clock import IntervalTimer, get_wall_clock_ms
from stream.config import Config
from stream.config.base import MINUTE, SECOND
from stream.consumers.batch_sizer import AdaptiveBatchSizer
from stream.consumers.input_consumer import InputBatch, InputConsumer
from stream.consumers.partition_merger import BatchLimits
from stream.consumers.shard_manager import ShardManager, join_worker_group
from stream.consumers.topic_watcher import TopicWatcher
from stream.errors import UserError
from stream.kafka import (
    StopRequestedError,
    Topics,
    TransactionalProducer,
    check_topics_unchanged,
    create_admin_client,
    create_consumer,
    run_with_retries,
)
from stream.models.version import ModelVersion
from stream.monitor import Monitor
from stream.sources.messages import MessageDecoder, SchemaRegistryUnavailableError
from stream.state.store import StateStore
from stream.topics.device_commands import CommandTable
from stream.topics.model_registry import ModelRegistry
from stream.trainer.inline_trainer import InlineTrainer
from stream.worker.committer import Committer
from stream.worker.served_group import ServedGroup
from stream.worker.shard_loader import ShardLoader

_logger = logging.getLogger(__name__)

#: With an inline trainer, a batch has about this many rows per device.
_INLINE_TRAINING_INTERVAL_STEPS = 64


class Worker:
    """Processes the shards that the consumer group assigns to it, exactly once.

    All groups share its consumer and its transactions. By group, `initial_versions` are published
    at startup, and `histories` hold the initial state of new devices.
    """

    def __init__(
        self,
        config: Config,
        topics: Topics,
        monitor: Monitor,
        initial_versions: Mapping[str | None, ModelVersion],
        histories: Mapping[str | None, StateStore],
    ) -> None:
        self._config, self._topics, self.monitor = config, topics, monitor
        self._decoder, self._channels = MessageDecoder(config), GroupChannels(config)
        self._registry, self._commands = ModelRegistry(config, topics), CommandTable(config, topics)
        self.groups = {
            name: ServedGroup(
                group_config, monitor.groups[name], self._registry, self._commands,
                initial_versions.get(name), histories.get(name),
            )
            for name, group_config in config.resolve_groups().items()
        }  # fmt: skip
        stores = {name: group.store for name, group in self.groups.items()}
        self._batch_sizer = AdaptiveBatchSizer(
            config, max(store.bytes_per_device for store in stores.values())
        )
        self.stop_event = threading.Event()
        self.on_heartbeat: Callable[[], None] = lambda: None
        with ExitStack() as stack:
            self._admin = stack.enter_context(create_admin_client(config))
            self._membership = stack.enter_context(closing(join_worker_group(config)))
            self._shard_manager = ShardManager(
                config, topics, stores, self._membership, self._admin
            )
            self._producer = stack.enter_context(closing(TransactionalProducer(config, topics)))
            self._committer = Committer(
                config, topics, self._producer, self._shard_manager, self._batch_sizer,
                self.groups, monitor,
            )  # fmt: skip
            stack.callback(self._committer.close)
            self._clients = stack.pop_all()
        for group in self.groups.values():
            group.store.add_admit_listener(group.initializer.initialize_devices)
        self._consumer: InputConsumer | None = None
        self._topic_watcher = TopicWatcher(self._admin, config)
        self._shard_loader = ShardLoader(
            self._shard_manager, self._membership, self.groups, self._send_heartbeat
        )
        self._inline_trainer: InlineTrainer | None = None
        #: By shard, the time to which the pipelines' clocks were last advanced.
        self._clock_times: dict[int, int] = {}
        self._assignment_time_ms, self.is_ready = 0, False
        self._rebalance_timer = IntervalTimer(SECOND // 5)
        # Kafka expires the offsets of topics that a group reads without subscribing to them.
        self._offset_renewal_timer = IntervalTimer(MINUTE)

    def run(self, stop_at_end: bool = False, inline_trainer: InlineTrainer | None = None) -> None:
        """Run until `stop_event` is set, then close.

        With `stop_at_end`, also stop once all input that existed at the call has been processed.
        An `inline_trainer` learns from each batch before the next one is scored.
        """
        self._inline_trainer = inline_trainer
        stop_time_ms = get_wall_clock_ms() if stop_at_end else None
        with closing(self):
            run_with_retries(
                self._config,
                lambda: self.run_iteration(stop_time_ms),
                self._recover_from_failure,
                self.stop_event,
                SchemaRegistryUnavailableError,
            )

    def run_iteration(self, stop_time_ms: int | None = None) -> bool:
        """Score one batch and start its commit, which a later call or `close` finishes.

        Return False once the input up to `stop_time_ms` is committed.
        """
        consumer = self._ensure_consumer()
        batch = consumer.read_batch(self._get_batch_limits())
        if batch.has_consumed and self._topic_watcher.is_batch_invalid():
            self._close_consumer()
            return True
        self._process_batch(consumer, batch)
        self._train_inline(consumer)
        if stop_time_ms is not None and _has_reached(consumer, stop_time_ms):
            self._flush_open_rows(consumer)
            return False
        self._advance_clock(consumer)
        return True

    def close(self) -> None:
        with self._clients:
            self._close_consumer()

    def _get_batch_limits(self) -> BatchLimits:
        limits = self._batch_sizer.limits
        if not (self._inline_trainer and self._inline_trainer.is_active):
            return limits
        step_reading_count = sum(
            max(len(group.store), 1) * len(group.config.channels) for group in self.groups.values()
        )
        reading_count = _INLINE_TRAINING_INTERVAL_STEPS * step_reading_count
        return limits._replace(reading_count=min(limits.reading_count, reading_count))

    def _train_inline(self, consumer: InputConsumer) -> None:
        """Wait until the inline trainer, if any, has published what it learns from the new rows."""
        trainer, committer = self._inline_trainer, self._committer
        if not (trainer and trainer.is_active):
            return
        committer.finish_commit()
        if committer.rows_end_offset:
            models_offset = trainer.train_to_offset(committer.rows_end_offset, self._send_heartbeat)
            consumer.read_table(self._registry, models_offset, self._send_heartbeat)
            committer.rows_end_offset = 0

    def _process_batch(self, consumer: InputConsumer, batch: InputBatch) -> None:
        for group in self.groups.values():
            group.sync_model_registry()
        has_new_commands = self._apply_commands()
        self._committer.outbox.messages += batch.routed_messages
        self._committer.outbox.add_dead_letters(batch.rejected_records)
        if (local := batch.record_batch) is not None:
            results_by_group = {
                name: self.groups[name].pipeline.process_readings(readings)
                for name, readings in self._channels.split_readings(local.readings).items()
            }
            self._committer.queue_results(results_by_group, local.records)
        lag_records = consumer.compute_lag()
        is_caught_up = _has_reached(consumer, self._assignment_time_ms)

        def record_progress() -> None:
            self.monitor.record_input_statistics(batch.statistics)
            self.monitor.record_heartbeat(lag_records=lag_records, is_caught_up=is_caught_up)

        if (
            batch.has_consumed
            or has_new_commands
            or self._committer.outbox.messages
            or self._offset_renewal_timer.is_due()
        ):
            self._committer.start_commit(consumer, batch.arrival_time_ms, record_progress)
        else:
            self._committer.finish_commit()
            record_progress()
        self._send_heartbeat()

    def _split_shards(self, shards: Collection[int]) -> Iterator[tuple[ServedGroup, IntArray]]:
        """Yield each group with its slots in `shards`, in parts that each fit one transaction."""
        for group in self.groups.values():
            slots = np.sort(self._shard_manager.get_shard_slots(group.name, shards))
            reading_count, device_count = self._batch_sizer.limits
            size = min(device_count, max(reading_count // len(group.config.channels), 1))
            for start in range(0, len(slots), size):
                yield group, slots[start : start + size]

    def _apply_commands(self) -> bool:
        """Apply new commands, and return whether the shards' command offsets have advanced.

        Each shard applies a command exactly once, because the offset is part of its checkpoint.
        """
        offsets, end_offset = self._shard_manager.get_command_offsets(), self._commands.next_offset
        start_offset = min(offsets.values(), default=end_offset)
        if start_offset >= end_offset:
            return False
        for command_offset, command in self._commands.list_commands(start_offset):
            shards = [shard for shard, offset in offsets.items() if offset <= command_offset]
            for group, slots in self._split_shards(shards):
                results = group.pipeline.apply_command(command, slots)
                self._committer.queue_results({group.name: results})
            _logger.info("Applied %s to devices matching %r.", command.action, command.pattern)
        self._shard_manager.advance_command_offsets(end_offset)
        return True

    def _advance_clock(self, consumer: InputConsumer) -> None:
        """Advance each shard's clock to its watermark, so that a backlog is not a silence."""
        new_times = {
            shard: watermark
            for shard, watermark in consumer.get_watermarks().items()
            if watermark > self._clock_times.get(shard, 0)
        }
        self._clock_times |= new_times
        for now in sorted(set(new_times.values())):
            shards = [shard for shard, watermark in new_times.items() if watermark == now]
            for group, slots in self._split_shards(shards):
                self._committer.queue_results(
                    {group.name: group.pipeline.advance_clock(now, slots)}
                )
                self._committer.start_commit_if_large(consumer)
        if new_times and self._committer.outbox.messages:
            self._committer.start_commit(consumer)
        # Any remaining results produced no message, so they are empty.
        self._committer.outbox.results.clear()

    def _flush_open_rows(self, consumer: InputConsumer) -> None:
        for group, slots in self._split_shards(self._shard_manager.loaded_shards):
            self._committer.queue_results({group.name: group.pipeline.flush_open_rows(slots)})
            self._committer.start_commit_if_large(consumer)
        self._committer.start_commit(consumer)
        self._committer.finish_commit()
        if waiting_shards := sorted(self._shard_manager.get_waiting_devices()):
            raise UserError(
                f"Shards {waiting_shards} were not scored, because their devices exceed this "
                "worker's capacity. Raise devices.max or devices.memory."
            )
        device_count = sum(len(group.store) for group in self.groups.values())
        _logger.info("Reached the end of the input, with %d devices.", device_count)

    def _ensure_consumer(self) -> InputConsumer:
        """Return the consumer, recreated after a rebalance, a failure or a partition change."""
        if self._complete_rebalance():
            self._close_consumer()
        if self._topic_watcher.refresh_metadata() or self._shard_manager.can_load_waiting_shard():
            self._close_consumer()
        if not self._consumer:
            self._committer.finish_commit()
            self._send_heartbeat(is_caught_up=False)
            if self._assignment_time_ms:
                check_topics_unchanged(self._admin, self._config, self._topics)
            self._shard_loader.wait_for_upgrade()
            self._load_tables()
            self._topic_watcher.refresh_metadata(force=True)
            self._shard_manager.topic_ids = self._topic_watcher.topic_ids
            self._shard_loader.load_assigned_shards(self._commands.next_offset)
            self._assignment_time_ms, self._clock_times = get_wall_clock_ms(), {}
            self.is_ready = True
            self._consumer = InputConsumer(
                self._config,
                self._topics,
                self._admin,
                self._shard_manager,
                self._topic_watcher.input_partitions,
                tables=(self._registry, self._commands),
                decode=self._decoder.decode,
            )
            self.monitor.record_expired_records(self._consumer.expired_record_count)
            if alerts_by_group := self._shard_loader.update_waiting_incidents():
                for name, alerts in alerts_by_group.items():
                    self._committer.outbox.add_results(name, PipelineResults(alerts=alerts))
                self._committer.start_commit(self._consumer)
        return self._consumer

    def _complete_rebalance(self) -> bool:
        """Poll the group if that is due, and return whether it has rebalanced."""
        if not self._rebalance_timer.is_due() or (
            self._committer.has_pending_commit and not self._membership.needs_poll()
        ):
            return False
        self._committer.finish_commit()
        return self._membership.complete_rebalance(self._send_heartbeat)

    def _load_tables(self) -> None:
        """Read the commands and models topics to their ends, and publish the initial versions."""
        self._producer.ensure_connected()
        with create_consumer(self._config, fetch_max_wait_ms=10) as consumer:
            self._commands.load_records(consumer, self._send_heartbeat)
            self._registry.load_records(consumer, self._send_heartbeat)
            for group in self.groups.values():
                if messages := group.encode_initial_version():
                    end_offset = self._producer.commit_messages(messages)[self._registry.partition]
                    self._registry.load_records(consumer, self._send_heartbeat, end_offset)
                group.initial_version = None
                if not self.is_ready:
                    # Decisions made before this worker was ready do not count in its metrics.
                    group.registry.pop_events()
                group.sync_model_registry()

    def _send_heartbeat(self, **health_fields: object) -> None:
        """Report liveness and `health_fields`. Raise `StopRequestedError` after a stop request."""
        self.monitor.record_heartbeat(**health_fields)
        self.on_heartbeat()
        if self.stop_event.is_set():
            raise StopRequestedError

    def _recover_from_failure(self) -> None:
        """Discard uncommitted work, so that the next iteration resumes from the last commit."""
        self._close_consumer()
        self._committer.discard_outbox()
        self.is_ready = False
        self.monitor.record_aborted_transaction()
        self._send_heartbeat(is_ready=False)

    def _close_consumer(self) -> None:
        if self._consumer:
            self._consumer.close()
            self._consumer = None


def _has_reached(consumer: InputConsumer, time_ms: int) -> bool:
    """Return whether the watermark of every local shard is at least `time_ms`."""
    return all(watermark >= time_ms for watermark in consumer.get_watermarks().values())
