"""The trainer's main loop. Only the group member that is assigned the rows topic is active."""

import logging
import threading
from contextlib import closing
from typing import TYPE_CHECKING

from kafka.errors import KafkaError

from stream.config import Config
from stream.config.base import HOUR
from stream.kafka import (
    SINGLE_PARTITION_KINDS,
    GroupMembership,
    StopRequestedError,
    create_admin_client,
    get_topic_name,
    prepare_topics,
    run_with_retries,
    translate_kafka_errors,
)
from stream.topics.pipeline_identity import check_pipeline_identity
from stream.topics.upgrade_barrier import has_outdated_members

if TYPE_CHECKING:
    from stream.trainer.active_trainer import ActiveTrainer

_logger = logging.getLogger(__name__)

#: If one training run takes longer, another trainer takes over.
_MAX_POLL_INTERVAL_MS = 6 * HOUR
_STANDBY_POLL_SECONDS = 0.5


def run_trainer(config: Config, stop_event: threading.Event, is_standalone: bool = True) -> None:
    """Train until `stop_event` is set or, with learning disabled, until a network exists.

    A standalone trainer does not receive the workers' config, so it completes its own as they do.
    """
    with (
        translate_kafka_errors(config),
        closing(TrainerService(config, stop_event, is_standalone)) as service,
    ):
        run_with_retries(config, service.run_iteration, service.deactivate, stop_event)
        service.save_state()


class TrainerService:
    """A member of the trainers' group. It has an `ActiveTrainer` while it is the leader."""

    def __init__(
        self,
        config: Config,
        stop_event: threading.Event,
        is_standalone: bool = True,
        is_inline: bool = False,
    ) -> None:
        self._config = config
        self._base_configs = self._group_configs = config.resolve_groups()
        self._stop_event, self._is_standalone = stop_event, is_standalone
        self._is_inline = is_inline
        with create_admin_client(config) as admin:
            self._topics = prepare_topics(admin, config, SINGLE_PARTITION_KINDS)
        if is_standalone:
            check_pipeline_identity(config, self._topics)
        group_id, rows_topic = get_topic_name(config, "trainer"), get_topic_name(config, "rows")
        self._membership = GroupMembership(config, group_id, rows_topic, _MAX_POLL_INTERVAL_MS)
        self.active_trainer: ActiveTrainer | None = None

    def run_iteration(self, rows_end_offset: int = 0) -> bool:
        """Train if this is the leader, else wait briefly. Return False when training is over."""
        self._membership.complete_rebalance(self._raise_if_stopped)
        if not self._membership.assigned_partitions or self._is_awaiting_upgrade():
            self.deactivate()
            self._stop_event.wait(0 if self._is_inline else _STANDBY_POLL_SECONDS)
            return True
        if not self.active_trainer:
            # Imported late, so that a standby trainer does not load torch and uses little memory.
            from stream.trainer.active_trainer import ActiveTrainer

            self.active_trainer = ActiveTrainer(
                self._config, self._group_configs, self._topics, self._membership, self._is_inline
            )
            self.active_trainer.restore_state(self._raise_if_stopped)
            _logger.info("This trainer is now active.")
        if self._is_standalone and (
            (configs := self.active_trainer.resolve_configs(self._base_configs))
            != self._group_configs
        ):
            _logger.info("Completing unset config keys from the workers' model.")
            self._group_configs = configs
            self.deactivate()
            return True
        return self.active_trainer.run_iteration(self._raise_if_stopped, rows_end_offset)

    def save_state(self) -> None:
        """Save the active trainer's state before an exit. A failure loses nothing."""
        try:
            if self.active_trainer:
                self.active_trainer.save_state()
        except KafkaError as error:
            _logger.warning(
                "Cannot save the replay buffer, so its newest rows will be reread: %s", error
            )

    def deactivate(self) -> None:
        """Close the active trainer without saving. The next one restores the last saved state."""
        if self.active_trainer:
            self.active_trainer.close()
            self.active_trainer = None

    def close(self) -> None:
        self.deactivate()
        self._membership.close()

    def _is_awaiting_upgrade(self) -> bool:
        if self.active_trainer:
            return False
        with create_admin_client(self._config) as admin:
            return has_outdated_members(admin, self._config, trainers=True)

    def _raise_if_stopped(self) -> None:
        if self._stop_event.is_set():
            raise StopRequestedError
