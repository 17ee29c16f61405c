"""Records which fleet a `name` belongs to, so that two fleets never share topics and a group."""

from contextlib import closing

import msgspec
from kafka import TopicPartition

from stream.config import Config
from stream.errors import UserError
from stream.kafka import (
    CompactedTable,
    Topics,
    TransactionalProducer,
    create_admin_client,
    create_consumer,
    fetch_end_offsets,
    get_topic_name,
)

#: The entry of the models topic that holds the identity.
_ENTRY_NAME = "pipeline"


class _PipelineIdentity(msgspec.Struct):
    """The input topics and all groups' channels of the last worker to start. Empty is unknown."""

    topics: frozenset[str] = frozenset()
    channels: frozenset[str] = frozenset()

    @classmethod
    def from_config(cls, config: Config) -> _PipelineIdentity:
        channels = (name for group in config.resolve_groups().values() for name in group.channels)
        return cls(frozenset(config.input.topics), frozenset(channels))

    def describe_conflict(self, other: _PipelineIdentity) -> str | None:
        """Return why `other` is another fleet, or None if it is a changed config of this one.

        Topics and channels may be added or removed freely. Where some are replaced, more than half
        of the smaller set must remain.
        """
        for key, own, others in (
            ("input.topics", self.topics, other.topics),
            ("channels", self.channels, other.channels),
        ):
            if own and others and 2 * len(own & others) <= min(len(own), len(others)):
                return f"its {key} are {sorted(own)!r:.200}, not {sorted(others)!r:.200}"
        return None


class _IdentityTable(CompactedTable):
    """A view of the models topic. Of two conflicting identities, the one written first holds."""

    def __init__(self, config: Config, topics: Topics) -> None:
        super().__init__(get_topic_name(config, "models"), topics.max_bytes)
        self._config, self._topics = config, topics
        self.identity = _PipelineIdentity()
        self._read_topic()

    def write_identity(self, identity: _PipelineIdentity) -> None:
        """Commit `identity`, and read the topic up to it."""
        messages = self.encode_value(_ENTRY_NAME, msgspec.json.encode(identity))
        with closing(TransactionalProducer(self._config, self._topics)) as producer:
            self._read_topic(producer.commit_messages(messages)[self.partition])

    def _read_topic(self, end_offset: int | None = None) -> None:
        with create_consumer(self._config, fetch_max_wait_ms=10) as consumer:
            self.load_records(consumer, end_offset=end_offset)

    def _on_value_read(self, name: str) -> None:
        if name == _ENTRY_NAME and (value := self.get_value(name)):
            identity = msgspec.json.decode(value, type=_PipelineIdentity)
            if not self.identity.describe_conflict(identity):
                self.identity = identity


def check_pipeline_identity(config: Config, topics: Topics) -> None:
    """Raise `UserError` if the recorded identity of `config.name` is that of another fleet."""
    _raise_on_conflict(config, _IdentityTable(config, topics).identity)


def claim_pipeline(config: Config, topics: Topics) -> None:
    """Record the identity of `config`, or raise `UserError` if another fleet has its name."""
    table, identity = _IdentityTable(config, topics), _PipelineIdentity.from_config(config)
    if table.identity == identity:
        return
    _raise_on_conflict(
        config, table.identity if table.identity.topics else _infer_identity(config, topics)
    )
    table.write_identity(identity)
    if table.identity.describe_conflict(identity):
        # Another fleet wrote in between. Compaction retains the last value, so restore its own.
        table.write_identity(table.identity)
        _raise_on_conflict(config, table.identity)


def _infer_identity(config: Config, topics: Topics) -> _PipelineIdentity:
    """Return the identity of a pipeline without a record, from its group's committed offsets."""
    state_topic = get_topic_name(config, "state")
    shards = [TopicPartition(state_topic, shard) for shard in range(topics.partitions[state_topic])]
    with create_admin_client(config) as admin:
        if not any(fetch_end_offsets(admin, shards).values()):
            return _PipelineIdentity()
        partitions = admin.list_group_offsets(config.name)[config.name]
    names = frozenset(topic for topic, _ in partitions) - {get_topic_name(config, "routed")}
    # Offsets of topics that an earlier config listed remain for a while.
    return _PipelineIdentity(names.intersection(config.input.topics) or names)


def _raise_on_conflict(config: Config, identity: _PipelineIdentity) -> None:
    if conflict := identity.describe_conflict(_PipelineIdentity.from_config(config)):
        raise UserError(
            f"The name {config.name!r} belongs to another pipeline: {conflict}. Set a different "
            "`name`. If it is the same fleet, run once with both the old and the new entries."
        )
