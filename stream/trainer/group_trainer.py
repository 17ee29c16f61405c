"""The trainer's part for one group: its learner, and that learner's view of the topics."""

import logging
from collections.abc import Callable, Iterator, Sequence

from stream.batches.training import TrainingRows
from stream.config import Config
from stream.kafka import CompactedTable, Message, Topics
from stream.learning.learner import Learner
from stream.process.log_setup import get_group_logger
from stream.topics.active_model import ActiveModelTracker, encode_publication
from stream.topics.model_registry import PINNED_ALIAS, ModelRegistry
from stream.topics.training_rows import TrainingRowsCodec

#: The entry of the sample topic that holds the learner's state, after the group's prefix.
_STATE_ENTRY_NAME = "sample"


class GroupTrainer:
    """`commit` writes messages to the models topic, and reads them back into `registry`."""

    def __init__(
        self,
        config: Config,
        topics: Topics,
        registry: ModelRegistry,
        commit: Callable[[list[Message]], None],
    ) -> None:
        self.config, self.learner, self._commit = config, Learner(config), commit
        self._codec, self.registry = (
            TrainingRowsCodec(config, topics),
            registry.select_group(config),
        )
        self._model_tracker = ActiveModelTracker(config, self.registry)
        self._logger = get_group_logger(logging.getLogger(__name__), config.group_name)
        self.state_entry_name = self.registry.prefix + _STATE_ENTRY_NAME
        #: The learner has rows that its saved state lacks.
        self.has_unsaved_rows = False

    def restore_state(self, table: CompactedTable) -> None:
        data = table.get_value(self.state_entry_name)
        if data is None and self.registry.inherits_ungrouped_entries:
            data = table.get_value(_STATE_ENTRY_NAME)
        if data:
            self.learner.restore_state(data)
            self._logger.info("Restored the replay buffer (%d bytes).", len(data))

    def add_messages(self, values: Sequence[bytes | None]) -> None:
        """Pass the training rows and drift notifications in `values` to the learner."""
        if self.learner.is_active:
            payloads = list(map(self._codec.decode_value, values))
            batches = [rows for rows, _ in payloads if rows]
            self.learner.add_examples(
                [TrainingRows.concatenate(batches)] if batches else [],
                drift_detected=any(drift_detected for _, drift_detected in payloads),
            )
            self.has_unsaved_rows = True

    def sync_model_version(self) -> bool:
        """Adopt a version that was published or pinned externally. Return whether there was one."""
        if version := self._model_tracker.load_changed_version():
            self.learner.adopt_version(version)
        return version is not None

    def publish_progress(self) -> None:
        progress = int(self.learner.progress * 100) / 100
        if progress != self.registry.warm_up_progress:
            self._commit(self.registry.encode_warm_up_progress(progress))

    def train_and_publish(self, refresh_registry: Callable[[], None]) -> Iterator[str]:
        """Run the training that is due, and yield the action of each decision once published."""
        if self.learner.version and self.registry.get_alias(PINNED_ALIAS):
            return
        if not (decisions := self.learner.step()):
            return
        self.has_unsaved_rows = True
        refresh_registry()
        # A version that an operator selected during training takes precedence.
        if self.sync_model_version():
            return
        for event, version in decisions:
            messages = self.registry.encode_event(event)
            source = event.action + (f" ({event.reason})" if event.reason else "")
            if version:
                messages = encode_publication(self.registry, version, source) + messages
                self._model_tracker.last_version_id = version.id
            self._commit(messages)
            losses = (
                f", with loss {event.candidate_loss:.4f} against {event.serving_loss:.4f}"
                if event.candidate_loss is not None and event.serving_loss is not None
                else ""
            )
            self._logger.info("Decision: %s%s. Model %s is serving.", source, losses, event.model)
            yield event.action
