import threading
import time
from contextlib import closing

import pytest

from stream.kafka.consumer_group import GroupMembership
from testkit.waiting import wait_until

pytestmark = pytest.mark.service


def make_deadline_heartbeat(first_delay_seconds=0, timeout_seconds=45):
    """Return a heartbeat that raises `TimeoutError` after `timeout_seconds`."""
    deadline, delays = time.monotonic() + timeout_seconds, iter([first_delay_seconds])

    def check_deadline():
        if time.monotonic() > deadline:
            raise TimeoutError("The rebalance did not complete.")
        time.sleep(next(delays, 0))

    return check_deadline


def test_rebalance_completes_with_short_polls(config, membership, routed_partitions):
    first, topic = membership, routed_partitions[0].topic
    with closing(GroupMembership(config, config.name, topic, 60_000)) as second:

        def is_balanced():
            return (
                first.group_metadata.generation_id == second.group_metadata.generation_id
                and len(first.assigned_partitions) == len(second.assigned_partitions) == 1
            )

        def poll_until_balanced(member):
            wait_until(
                lambda: (
                    member.complete_rebalance(make_deadline_heartbeat()) is None or is_balanced()
                )
            )

        thread = threading.Thread(target=poll_until_balanced, args=[first])
        thread.start()
        poll_until_balanced(second)
        thread.join()
        assert first.assigned_partitions | second.assigned_partitions == {0, 1}


def test_rebalance_is_noticed_without_polling(config, membership, routed_partitions):
    """This depends on `patches.needs_rejoin`."""
    membership._liveness_timer.is_due = lambda: False
    assert not membership.needs_poll()
    with closing(GroupMembership(config, config.name, routed_partitions[0].topic, 60_000)) as other:
        is_done = threading.Event()

        def poll_other():
            while not is_done.wait(0.05):
                other.complete_rebalance(make_deadline_heartbeat())

        thread = threading.Thread(target=poll_other, daemon=True)
        thread.start()
        assert wait_until(membership.needs_poll)
        membership.complete_rebalance(make_deadline_heartbeat())
        is_done.set()
        while thread.is_alive():
            membership.complete_rebalance(make_deadline_heartbeat())


def test_single_member_gets_all_partitions_on_first_join(config, routed_partitions):
    """With an empty assignment, `run --stop-at-end` would exit without reading any input."""
    topic = routed_partitions[0].topic
    for index in range(10):
        with closing(GroupMembership(config, f"{config.name}-{index}", topic, 60_000)) as member:
            member.complete_rebalance(make_deadline_heartbeat())
            assert member.assigned_partitions == {0, 1}


def test_rebalance_after_metadata_change_completes(broker, membership, routed_partitions):
    """This depends on `patches.request_rejoin`."""
    with broker.create_admin_client() as admin:
        admin.create_partitions({routed_partitions[0].topic: 3})

    def has_all_partitions():
        membership._consumer.topics()
        # The delay lets the join complete between two polls.
        membership.complete_rebalance(make_deadline_heartbeat(first_delay_seconds=0.5))
        return membership.assigned_partitions == {0, 1, 2}

    assert wait_until(has_all_partitions)
