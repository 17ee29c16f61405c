"""What a worker holds for each group: its pipeline, its monitor and its serving model version."""

import logging

from stream.config import Config
from stream.kafka import Message
from stream.models.version import ModelVersion
from stream.monitor import GroupMonitor
from stream.pipeline import Pipeline
from stream.process.log_setup import get_group_logger
from stream.state.store import StateStore
from stream.topics.active_model import ActiveModelTracker
from stream.topics.device_commands import CommandTable
from stream.topics.model_registry import PINNED_ALIAS, ModelRegistry
from stream.worker.device_initializer import DeviceInitializer


class ServedGroup:
    """`initial_version` is published at startup. `history` holds the initial state of devices."""

    def __init__(
        self,
        config: Config,
        monitor: GroupMonitor,
        registry: ModelRegistry,
        commands: CommandTable,
        initial_version: ModelVersion | None,
        history: StateStore | None,
    ) -> None:
        self.config, self.monitor, self.pipeline = config, monitor, Pipeline(config)
        self.name, self.store = config.group_name, self.pipeline.store
        self.initializer = DeviceInitializer(config, self.pipeline, commands, history)
        self.registry, self.initial_version = registry.select_group(config), initial_version
        self._model_tracker = ActiveModelTracker(config, self.registry)
        self._logger = get_group_logger(logging.getLogger(__name__), self.name)
        monitor.get_recent_rows = self.pipeline.get_recent_rows

    @property
    def needs_training_rows(self) -> bool:
        return self.config.learning.enabled or not self.monitor.has_network

    def encode_initial_version(self) -> list[Message]:
        """Return the messages that publish `initial_version`, if it needs any."""
        version = self.initial_version
        return self._model_tracker.encode_initial_version(version) if version else []

    def sync_model_registry(self) -> None:
        """Activate a changed serving version, and pass the trainer's status to the monitor."""
        monitor = self.monitor
        if version := self._model_tracker.load_changed_version():
            self.pipeline.activate_version(version)
            monitor.record_model_version(version.describe())
            self._logger.info(
                "Serving model %s (network: %s).", version.id, version.network or "none"
            )
        for event in self.registry.pop_events():
            monitor.record_learning_event(event)
        if self.registry.get_alias(PINNED_ALIAS):
            monitor.reset_trainer_staleness()
        progress = 1.0 if monitor.has_network else self.registry.warm_up_progress
        if int(progress * 10) != int(monitor.warm_up_progress * 10) and progress < 1:
            self._logger.info(
                "No network yet: %.0f%% of the rows required for training received.", 100 * progress
            )
        monitor.warm_up_progress = progress
