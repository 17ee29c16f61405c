"""Each `test_library_*` test fails once kafka-python no longer needs the matching workaround."""

import inspect
import logging
import random
import socket
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from kafka import KafkaConsumer, KafkaProducer, codec
from kafka.errors import KafkaTimeoutError, SaslAuthenticationFailedError
from kafka.net.compat import KafkaNetClient
from kafka.record import default_records

from stream.kafka import patches
from stream.kafka.clients import create_consumer, create_producer
from stream.kafka.messages import Message
from stream.kafka.transactions import TransactionalProducer
from testkit.waiting import wait_until
from testkit.workers import fetch_topic_bytes


@pytest.fixture
def refusing_address():
    """The address of a socket that is bound but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def has_io_thread(client_id):
    return any(thread.name == f"kafka-io-{client_id}" for thread in threading.enumerate())


def test_library_has_no_zstd_level_option():
    assert list(inspect.signature(codec.zstd_encode).parameters) == ["payload"]
    assert default_records.zstd_encode is not codec.zstd_encode
    assert codec.zstd_decode(default_records.zstd_encode(b"1.5," * 99)) == b"1.5," * 99


def test_library_commit_has_no_timeout():
    assert list(inspect.signature(KafkaProducer.commit_transaction).parameters) == ["self"]


def test_library_ignores_allow_auto_create_topics():
    with closing(KafkaNetClient(allow_auto_create_topics=False)) as network:
        assert network.cluster.config["allow_auto_create_topics"]


def test_library_hides_cause_and_leaks_thread_when_bootstrap_fails(refusing_address):
    networks = []

    def create_network_client(**configs):
        networks.append(KafkaNetClient(**configs))
        return networks[-1]

    with pytest.raises(KafkaTimeoutError) as error:
        KafkaConsumer(
            bootstrap_servers=refusing_address,
            client_id="unpatched",
            bootstrap_timeout_ms=300,
            kafka_client=create_network_client,
        )
    with closing(networks[0]):
        assert "ECONNREFUSED" not in str(error.value)
        assert has_io_thread("unpatched")


def test_failed_bootstrap_records_cause_and_stops_thread(refusing_address):
    settings = {"bootstrap_servers": refusing_address, "client_id": "patched"}
    with pytest.raises(KafkaTimeoutError):
        patches.bootstrap_client(KafkaConsumer, settings, 500)
    assert "ECONNREFUSED" in patches.connection_errors.last_cause
    assert not has_io_thread("patched")


@pytest.mark.parametrize("is_own_error", [True, False])
def test_login_failure_is_inferred_only_from_own_connection(is_own_error):
    def log_error():
        logging.getLogger("kafka.net").error("Connection failed: SaslAuthenticationFailedError")

    def fail_to_connect(kafka_client, **_):
        kafka_client()
        other_thread = threading.Thread(target=log_error)
        other_thread.start()
        other_thread.join()
        if is_own_error:
            log_error()
        raise KafkaTimeoutError

    with pytest.raises(SaslAuthenticationFailedError if is_own_error else KafkaTimeoutError):
        patches.bootstrap_client(fail_to_connect, {"sasl_mechanism": "PLAIN"}, 100)


@pytest.mark.service
def test_allow_auto_create_topics_reaches_metadata_requests(config):
    with create_consumer(config) as consumer:
        assert not consumer._client.cluster.config["allow_auto_create_topics"]


@pytest.mark.service
def test_client_log_does_not_propagate(broker, caplog):
    caplog.set_level("DEBUG")
    with create_producer(broker.make_config()) as producer:
        producer.send("logged", b"private reading").get(20)
    assert "private reading" not in caplog.text


@pytest.mark.service
def test_close_without_flush_drops_unsent_messages(broker, config, topics):
    topic, producer = f"{config.name}.scores", create_producer(config, linger_ms=20_000)
    producer.send(topic, b"1")
    patches.close_without_flush(producer)
    wait_until(lambda: not producer._sender.is_alive())
    assert broker.read_records(topic) == []


@pytest.mark.service
def test_directly_appended_messages_arrive_complete_and_in_order(broker, config, topics):
    topic, rng = f"{config.name}.forecasts", random.Random(0)
    values = [rng.randbytes(rng.choice([1, 5000, 50_000])).hex().encode() for _ in range(300)]
    messages = [
        Message(topic, index % 2, b"%d" % index, value if index % 7 else None)
        for index, value in enumerate(values)
    ]
    with closing(TransactionalProducer(config, topics)) as producer:
        assert producer.commit_messages(messages) == {(topic, 0): 150, (topic, 1): 150}
    wait_until(lambda: len(broker.read_records(topic)) == 300)
    actual = [
        Message(record.topic, record.partition, record.key, record.value)
        for record in broker.read_records(topic)
    ]
    assert actual == messages[::2] + messages[1::2]
    uncompressed_bytes = sum(len(message.value or b"") for message in messages)
    with broker.create_admin_client() as admin:
        assert fetch_topic_bytes(admin, topic) < 0.6 * uncompressed_bytes


def test_library_fails_on_empty_control_batch():
    script = """
from kafka.consumer.fetcher import Fetcher
from kafka.record.default_records import DefaultRecordBatch as Batch
header = Batch.HEADER_STRUCT.pack(0, 49, 0, 2, 0, Batch.CONTROL_MASK, 0, 0, 0, 1, 0, -1, 0)
Fetcher.PartitionRecords._contains_abort_marker(None, Batch(header))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("StopIteration\n")
