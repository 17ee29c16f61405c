"""The active trainer: consumes training rows, publishes versions and saves its replay buffer."""

from collections import defaultdict

from kafka import OffsetAndMetadata, TopicPartition

from stream.clock import IntervalTimer
from stream.config import Config
from stream.config.base import MINUTE, SECOND
from stream.kafka import (
    CompactedTable,
    GroupMembership,
    Heartbeat,
    Message,
    OffsetCommit,
    Topics,
    TransactionalProducer,
    create_consumer,
    get_position,
    get_topic_name,
)
from stream.topics.active_model import resolve_worker_config
from stream.topics.model_registry import ModelRegistry
from stream.topics.training_rows import read_group_name
from stream.trainer.group_trainer import GroupTrainer

_SAVE_INTERVAL_MS = 10 * MINUTE
#: Rows are read for at most this long before the learner can train.
_MAX_READ_DURATION_MS = 10 * SECOND
_POLL_TIMEOUT_MS = 500


class ActiveTrainer:
    """Connects each group's learner to the rows, models and sample topics.

    The groups train in turn. Call `restore_state` first.
    """

    def __init__(
        self,
        config: Config,
        group_configs: dict[str | None, Config],
        topics: Topics,
        membership: GroupMembership,
        is_inline: bool = False,
    ) -> None:
        self._membership, self._registry = membership, ModelRegistry(config, topics)
        self.groups = {
            name: GroupTrainer(group_config, topics, self._registry, self._commit_to_registry)
            for name, group_config in group_configs.items()
        }
        self._rows_partition = TopicPartition(get_topic_name(config, "rows"), 0)
        self._state_table = CompactedTable(get_topic_name(config, "sample"), topics.max_bytes)
        # The fixed transactional id fences a former leader that has not noticed its expulsion.
        self._producer = TransactionalProducer(config, topics, "trainer", MINUTE)
        # An inline trainer blocks its worker, so the broker must not delay a fetch.
        self._rows_consumer = create_consumer(
            config, fetch_max_wait_ms=10 if is_inline else _POLL_TIMEOUT_MS, fetch_min_bytes=2**18
        )
        self._table_consumer = create_consumer(config, fetch_max_wait_ms=10)
        #: The offsets in the rows topic that the saved state and the learner have reached.
        self._saved_offset = self._consumed_offset = 0
        self._save_timer = IntervalTimer(_SAVE_INTERVAL_MS)
        #: By group, the serving version at the last call of `resolve_configs`.
        self._config_version_ids: dict[str | None, str | None] = {}

    @property
    def models_offset(self) -> int:
        """The offset in the models topic that follows this trainer's last decision."""
        return self._registry.next_offset

    def restore_state(self, heartbeat: Heartbeat) -> None:
        """Fence the previous trainer, load its saved state and seek to the matching offset."""
        self._producer.ensure_connected()
        committed = self._membership.fetch_committed_offset(self._rows_partition)
        self._state_table.load_records(self._table_consumer, heartbeat)
        self._refresh_registry()
        for group in self.groups.values():
            group.restore_state(self._state_table)
        self._state_table.discard_values()
        self._saved_offset = self._consumed_offset = committed.offset if committed else 0
        self._rows_consumer.assign([self._rows_partition])
        self._rows_consumer.seek(self._rows_partition, self._saved_offset)

    def run_iteration(self, heartbeat: Heartbeat, rows_end_offset: int = 0) -> bool:
        """Read rows, at least to `rows_end_offset`, and train if due.

        Return False once every group has learning disabled and a network.
        """
        self._refresh_registry()
        for group in self.groups.values():
            group.sync_model_version()
        if not (active_groups := [each for each in self.groups.values() if each.learner.is_active]):
            return False
        self._consume_rows(heartbeat)
        while self._consumed_offset < rows_end_offset:
            self._consume_rows(heartbeat)
        for group in active_groups:
            group.publish_progress()
        for group in active_groups:
            for action in group.train_and_publish(self._refresh_registry):
                if action == "trained":
                    self.save_state()
            heartbeat()
        if self._save_timer.is_due():
            self.save_state()
        return True

    def resolve_configs(self, base_configs: dict[str | None, Config]) -> dict[str | None, Config]:
        """Return `base_configs` as the workers use them, which depends on the serving models."""
        self._refresh_registry()
        configs = {name: group.config for name, group in self.groups.items()}
        for name, group in self.groups.items():
            if self._config_version_ids.get(name) != group.registry.serving_version_id:
                self._config_version_ids[name] = group.registry.serving_version_id
                configs[name] = resolve_worker_config(base_configs[name], group.registry)
        return configs

    def save_state(self) -> None:
        """Commit the learners' state with its offset, so that a restart reads each row once."""
        if groups := [group for group in self.groups.values() if group.has_unsaved_rows]:
            messages_by_name = {
                group.state_entry_name: self._state_table.encode_value(
                    group.state_entry_name, group.learner.export_state()
                )
                for group in groups
            }
            self._producer.commit_messages(
                [message for messages in messages_by_name.values() for message in messages],
                self._build_offset_commit(self._consumed_offset),
            )
            for name, messages in messages_by_name.items():
                self._state_table.record_write(name, messages)
            for group in groups:
                group.has_unsaved_rows = False
            self._saved_offset = self._consumed_offset

    def close(self) -> None:
        self._producer.close()
        self._rows_consumer.close()
        self._table_consumer.close()

    def _consume_rows(self, heartbeat: Heartbeat) -> None:
        timer, partition = IntervalTimer(_MAX_READ_DURATION_MS), self._rows_partition
        while not timer.is_due():
            heartbeat()
            records = self._rows_consumer.poll(_POLL_TIMEOUT_MS).get(partition, [])
            values_by_group = defaultdict(list)
            for record in records:
                values_by_group[read_group_name(record.value)].append(record.value)
            for name, group in self.groups.items():
                # Rows from before the config had `groups` go to those with their channels and step.
                if values := values_by_group[None] + (values_by_group[name] if name else []):
                    group.add_messages(values)
            self._consumed_offset = get_position(self._rows_consumer, partition)
            if not records or self._consumed_offset >= (
                self._rows_consumer.highwater(partition) or 0
            ):
                return

    def _refresh_registry(self) -> None:
        self._registry.load_records(self._table_consumer)

    def _commit_to_registry(self, messages: list[Message]) -> None:
        """Commit `messages` to the models topic and read them back."""
        end_offset = self._producer.commit_messages(
            messages, self._build_offset_commit(self._saved_offset)
        )[self._registry.partition]
        self._registry.load_records(self._table_consumer, end_offset=end_offset)

    def _build_offset_commit(self, offset: int) -> OffsetCommit:
        return OffsetCommit(
            {self._rows_partition: OffsetAndMetadata(offset)}, self._membership.group_metadata
        )
