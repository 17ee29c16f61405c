from contextlib import closing

import pytest
from kafka import TopicPartition

from stream.kafka.consumer_group import GroupMembership
from testkit.token_server import TokenServer
from testkit.workers import prepare_all_topics


@pytest.fixture
def config(broker):
    return broker.make_config(kafka={"partitions": 2})


@pytest.fixture
def topics(config):
    return prepare_all_topics(config)


@pytest.fixture
def routed_partitions(config, topics):
    return [TopicPartition(f"{config.name}.routed", index) for index in range(2)]


@pytest.fixture
def membership(config, routed_partitions):
    """The only member of its group, after its first rebalance."""
    topic = routed_partitions[0].topic
    with closing(GroupMembership(config, config.name, topic, 60_000)) as membership:
        membership.complete_rebalance(lambda: None)
        yield membership


@pytest.fixture
def token_server():
    with TokenServer() as server:
        yield server
