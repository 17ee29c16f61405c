import hashlib
import tracemalloc

import pytest
from kafka import TopicPartition

from stream.clock import get_wall_clock_ms
from stream.kafka.clients import create_consumer, create_producer
from testkit.waiting import wait_until
from testkit.workers import prepare_config, run_worker_to_end, send_fleet_rows

pytestmark = pytest.mark.service
LARGE_VALUE = b" " * (16 * 2**20)
#: A large value shares a batch with its neighbours.
LARGE_BATCH_SETTINGS = {"max_request_size": 2**26, "batch_size": 2**26, "linger_ms": 10_000}


@pytest.mark.parametrize("codec", ["zstd", "lz4", "gzip", "snappy"])
def test_large_value_is_truncated_and_its_neighbours_are_intact(broker, config, codec):
    broker.create_topic(config.name)
    start_time = get_wall_clock_ms()
    with create_producer(config, compression_type=codec, **LARGE_BATCH_SETTINGS) as producer:
        for index, value in enumerate([b"before", LARGE_VALUE, None, b"after"]):
            producer.send(
                config.name, value, b"%d" % index, [("a", b"b")], None, start_time - index
            )
    tracemalloc.start()
    records = broker.read_records(config.name)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [(record.offset, record.key, record.timestamp) for record in records] == [
        (index, b"%d" % index, start_time - index) for index in range(4)
    ]
    before, large, tombstone, after = (record.value for record in records)
    assert (before, tombstone, after) == (b"before", None, b"after")
    assert (len(large), large.sha256) == (len(LARGE_VALUE), hashlib.sha256(LARGE_VALUE).hexdigest())
    assert peak_bytes < len(LARGE_VALUE) * (3 if codec == "snappy" else 0.75)


def test_poll_limits_decompressed_bytes(broker, config):
    broker.create_topic(config.name)
    broker.send_messages(config.name, [(None, b" " * 10**6)] * 100)
    partition, offsets = TopicPartition(config.name, 0), []
    with create_consumer(config) as consumer:
        consumer.assign([partition])
        while len(offsets) < 100:
            records = wait_until(lambda: consumer.poll(100))[partition]
            assert len(records) <= 64
            offsets += [record.offset for record in records]
    assert offsets == list(range(100))


def test_large_message_becomes_dead_letter_with_its_size_and_hash(broker, fleet):
    config = prepare_config(broker, fleet)
    broker.send_messages(config.input.topics[0], [("pump", LARGE_VALUE)], **LARGE_BATCH_SETTINGS)
    send_fleet_rows(broker, config, fleet, 0, 5)
    run_worker_to_end(config)
    wait_until(lambda: len(broker.read_json(f"{config.name}.scores")) == 30)
    (letter,) = wait_until(lambda: broker.read_json(f"{config.name}.dead-letter"))
    assert (letter["reason"], letter["size"], letter["cut"]) == (
        "too_large",
        len(LARGE_VALUE),
        True,
    )
    assert letter["sha256"] == hashlib.sha256(LARGE_VALUE).hexdigest()
