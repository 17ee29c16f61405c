import signal
import subprocess
import sys

import pytest
from kafka.consumer.fetcher import Fetcher

from stream.kafka.clients import create_producer
from testkit.waiting import wait_until

pytestmark = pytest.mark.service
KILLED_PRODUCER_SCRIPT = """
import os, signal, sys
from kafka import KafkaProducer
producer = KafkaProducer(
    bootstrap_servers=sys.argv[1], transactional_id=sys.argv[2], transaction_timeout_ms=5000
)
producer.init_transactions()
producer.begin_transaction()
producer.send(sys.argv[2], b"aborted", b"aborted").get()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_partition_is_read_across_abort_marker_emptied_by_compaction(broker, config, monkeypatch):
    topic = f"{config.name}.state"
    broker.create_topic(
        topic, cleanup_policy="compact", segment_ms=1, delete_retention_ms=0,
        min_cleanable_dirty_ratio=0,
    )  # fmt: skip
    broker.send_messages(topic, [("before", "1")])
    process = subprocess.run([sys.executable, "-c", KILLED_PRODUCER_SCRIPT, broker.address, topic])
    assert process.returncode == -signal.SIGKILL

    empty_marker_offsets = []
    contains_abort_marker = Fetcher.PartitionRecords._contains_abort_marker

    def record_empty_markers(batch):
        if batch.is_control_batch and not batch.records_count:
            empty_marker_offsets.append(batch.base_offset)
        return contains_abort_marker(batch)

    monkeypatch.setattr(
        Fetcher.PartitionRecords, "_contains_abort_marker", staticmethod(record_empty_markers)
    )
    with create_producer(config) as producer:

        def read_after_compaction():
            # Each record rolls a segment, which gives the cleaner another pass.
            producer.send(topic, b"2", b"after").get(30)
            values = {record.key: record.value for record in broker.read_records(topic)}
            return empty_marker_offsets and values

        assert wait_until(read_after_compaction) == {b"before": b"1", b"after": b"2"}
