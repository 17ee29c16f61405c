import threading
from contextlib import closing

import pytest
from kafka.errors import KafkaError, KafkaTimeoutError
from kafka.structs import OffsetAndMetadata

from stream.kafka import transactions
from stream.kafka.messages import Message
from stream.kafka.transactions import OffsetCommit, TransactionalProducer
from testkit.waiting import wait_until

pytestmark = pytest.mark.service


def make_wrong_generation(membership):
    metadata = membership.group_metadata
    return metadata._replace(generation_id=metadata.generation_id + 1)


def test_library_resends_rejected_offsets(config, topics, membership, routed_partitions):
    """This is why `TransactionalProducer` never reuses a producer after a failure."""
    first, second = routed_partitions
    with closing(TransactionalProducer(config, topics)) as producer:
        client = producer.ensure_connected()
        client.begin_transaction()
        with pytest.raises(KafkaError):
            client.send_offsets_to_transaction(
                {first: OffsetAndMetadata(7)}, make_wrong_generation(membership)
            )
        client.abort_transaction()
        offset_commit = OffsetCommit({second: OffsetAndMetadata(1)}, membership.group_metadata)
        producer.commit_messages([], offset_commit)
    assert membership.fetch_committed_offset(first).offset == 7


def test_wrong_generation_commits_nothing(broker, config, topics, membership, routed_partitions):
    (first, second), topic = routed_partitions, f"{config.name}.scores"
    with closing(TransactionalProducer(config, topics)) as producer:
        with pytest.raises(KafkaError):
            producer.commit_messages(
                [Message(topic, 0, b"k", b"1")],
                OffsetCommit({first: OffsetAndMetadata(7)}, make_wrong_generation(membership)),
            )
        offset_commit = OffsetCommit({second: OffsetAndMetadata(1)}, membership.group_metadata)
        producer.commit_messages([Message(topic, 0, b"k", b"2")], offset_commit)
    assert wait_until(lambda: broker.read_json(topic)) == [2]
    assert membership.fetch_committed_offset(first) is None


def test_new_producer_fences_old_one_with_same_id(broker, config, topics):
    topic = f"{config.name}.scores"
    old_producer, new_producer = (
        TransactionalProducer(config, topics, "trainer") for _ in range(2)
    )
    old_producer.ensure_connected()
    with closing(new_producer):
        new_producer.commit_messages([Message(topic, 0, b"k", b"1")])
    with pytest.raises(KafkaError):
        old_producer.commit_messages([Message(topic, 0, b"k", b"2")])
    assert wait_until(lambda: broker.read_json(topic)) == [1]


def test_hanging_commit_times_out_and_closes_producer(config, topics, monkeypatch):
    producer, unblock = TransactionalProducer(config, topics, timeout_ms=1000), threading.Event()
    client = producer.ensure_connected()
    client.commit_transaction = unblock.wait
    monkeypatch.setattr(transactions, "_COMMIT_GRACE_MS", -900)
    with pytest.raises(KafkaTimeoutError):
        producer.commit_messages([])
    unblock.set()
    assert producer._producer is None
    wait_until(lambda: not client._sender.is_alive())
