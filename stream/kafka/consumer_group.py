"""Consumer group membership, used only for partition assignment and fencing, not for reading."""

from typing import Any

from kafka import ConsumerRebalanceListener, TopicPartition, errors
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.structs import ConsumerGroupMetadata, MemberState, OffsetAndMetadata

from stream.clock import IntervalTimer
from stream.config import Config
from stream.errors import UserError
from stream.kafka.clients import REQUEST_TIMEOUT_MS, create_consumer
from stream.kafka.partition_reader import Heartbeat
from stream.kafka.patches import needs_rejoin, request_rejoin

_JOIN_POLL_TIMEOUT_MS = 100
#: Without a rebalance, a poll only shows that the member is alive, and raises heartbeat errors.
_LIVENESS_POLL_INTERVAL_MS = 5000


class _PartitionAssignor(CooperativeStickyAssignor, ConsumerRebalanceListener):
    def __init__(self, protocol_suffix: str) -> None:
        super().__init__()
        self.name = CooperativeStickyAssignor.name + protocol_suffix

    def on_partitions_lost(self, lost: Any) -> None:
        # The library would keep claiming lost partitions, which can leave one without an owner.
        self.member_assignment = None

    def on_partitions_revoked(self, revoked: Any) -> None:
        """Do nothing: listeners run on the I/O thread, so `complete_rebalance` reports changes."""

    on_partitions_assigned = on_partitions_revoked


class GroupMembership:
    """One member of the group `group_id`, which divides the partitions of `topic`.

    The member is expelled if `complete_rebalance` is not called for `max_poll_interval_ms`.
    Members with different values of `protocol_suffix` cannot join the same group.
    """

    def __init__(
        self,
        config: Config,
        group_id: str,
        topic: str,
        max_poll_interval_ms: int,
        protocol_suffix: str = "",
    ) -> None:
        assignor = _PartitionAssignor(protocol_suffix)
        self._consumer = create_consumer(
            config,
            group_id=group_id,
            # Members of release 0.1 have the client id `name`, which identifies them in an upgrade.
            client_id=f"{config.name}.member",
            partition_assignment_strategy=[assignor],
            session_timeout_ms=config.kafka.session_timeout,
            heartbeat_interval_ms=min(config.kafka.session_timeout // 6, 1000),
            max_poll_interval_ms=max_poll_interval_ms,
        )
        self._consumer.subscribe([topic], listener=assignor)
        self._topic, self.group_metadata = topic, ConsumerGroupMetadata(group_id)
        self.assigned_partitions: set[int] = set()
        self._liveness_timer = IntervalTimer(_LIVENESS_POLL_INTERVAL_MS)

    def needs_poll(self) -> bool:
        """Return whether `complete_rebalance` should be called now. A transaction may be open."""
        return needs_rejoin(self._consumer) or self._liveness_timer.is_due()

    def complete_rebalance(self, heartbeat: Heartbeat) -> bool:
        """Block until any pending rebalance has finished. Return whether there was one.

        No transaction may be open during the call. Each commit then carries the generation in
        which its input was read, and fails if the group has rebalanced without this member.
        """
        if not self.group_metadata.member_id:
            # This fetches the topic's metadata. A leader that joins without it assigns nothing.
            self._consumer.beginning_offsets([TopicPartition(self._topic, 0)], REQUEST_TIMEOUT_MS)
        self._poll_coordinator(0)
        while (metadata := self._consumer.group_metadata()).state != MemberState.STABLE:
            heartbeat()
            request_rejoin(self._consumer)
            # The library discards a join that completes between two polls, so poll without delay.
            self._poll_coordinator(_JOIN_POLL_TIMEOUT_MS)
        has_changed, self.group_metadata = metadata != self.group_metadata, metadata
        self.assigned_partitions = {
            partition.partition for partition in self._consumer.assignment()
        }
        return has_changed

    def fetch_committed_offset(self, partition: TopicPartition) -> OffsetAndMetadata | None:
        """Return the group's offset, after waiting for any open transaction that includes it."""
        return self._consumer.committed(partition, True, REQUEST_TIMEOUT_MS)

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=2000)

    def _poll_coordinator(self, timeout_ms: int) -> None:
        self._consumer.pause(*self._consumer.assignment())
        try:
            self._consumer.poll(timeout_ms, max_records=1)
        except errors.InconsistentGroupProtocolError:
            raise UserError(
                f"Consumer group {self.group_metadata.group_id} has members that are not "
                "sensorcast workers, or that use a different kafka.keyed. Stop all of them first, "
                "or choose another `name`."
            ) from None
        except errors.InvalidSessionTimeoutError:
            raise UserError(
                "The broker rejected kafka.session_timeout. Its default range is 6s to 30m."
            ) from None
