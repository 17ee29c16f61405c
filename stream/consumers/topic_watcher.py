"""Detects input topics that were created, recreated or given more partitions."""

import logging

from kafka import KafkaAdminClient

from stream.clock import IntervalTimer
from stream.config import Config
from stream.config.base import SECOND
from stream.consumers.checkpoints import TopicIds
from stream.errors import UserError
from stream.kafka import (
    InputPartitions,
    find_missing_input_topics,
    get_topic_name,
    list_input_partitions,
)

_logger = logging.getLogger(__name__)

#: Shorter than it takes to delete a topic, create it and refill it past a consumer's position.
_ID_CHECK_INTERVAL_MS = 100


class TopicWatcher:
    """Holds the input partitions, and the ids of the topics that stored offsets refer to."""

    def __init__(self, admin: KafkaAdminClient, config: Config) -> None:
        self._admin, self._config = admin, config
        self._internal_topics = [get_topic_name(config, kind) for kind in ("routed", "commands")]
        self.input_partitions: InputPartitions = []
        self.topic_ids: TopicIds = {}
        self._refresh_timer = IntervalTimer(2 * SECOND)
        self._id_check_timer = IntervalTimer(_ID_CHECK_INTERVAL_MS)

    def refresh_metadata(self, force: bool = False) -> bool:
        """Update the attributes if that is due or forced. Return whether they have changed."""
        if not (force or self._refresh_timer.is_due() or not self.topic_ids):
            return False
        partitions, ids = list_input_partitions(self._admin, self._config), self._fetch_topic_ids()
        if (partitions, ids) == (self.input_partitions, self.topic_ids):
            return False
        for topic in self.topic_ids.keys() & self._internal_topics:
            if ids[topic] != self.topic_ids[topic]:
                raise UserError(f"Topic {topic} was recreated while in use. Restart the worker.")
        self.input_partitions, self.topic_ids = partitions, ids
        if missing_topics := find_missing_input_topics(self._config, self.input_partitions):
            _logger.warning("Waiting for topic %s to be created.", ", ".join(missing_topics))
        return True

    def is_batch_invalid(self) -> bool:
        """Return whether records that were just fetched may be from a recreated topic."""
        return (
            self._id_check_timer.is_due()
            and self._fetch_topic_ids() != self.topic_ids
            and self.refresh_metadata(force=True)
        )

    def _fetch_topic_ids(self) -> TopicIds:
        """Return the ids. A missing topic keeps its last one. Before Kafka 2.8 they are empty."""
        topics = self._admin.describe_topics([*self._config.input.topics, *self._internal_topics])
        return self.topic_ids | {
            topic["name"]: str(topic.get("topic_id") or "")
            for topic in topics
            if topic["partitions"]
        }
