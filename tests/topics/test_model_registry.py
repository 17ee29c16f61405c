from contextlib import closing

import pytest

from stream.kafka import TransactionalProducer, create_consumer
from stream.topics.active_model import ActiveModelTracker
from stream.topics.cli_session import commit_messages, load_model_registry
from stream.topics.model_registry import MAX_RETAINED_VERSIONS, PINNED_ALIAS
from testkit.workers import prepare_all_topics, prepare_config, run_worker_to_end

pytestmark = pytest.mark.service


def test_old_versions_are_deleted_unless_pinned(broker):
    config = broker.make_config()
    topics = prepare_all_topics(config)
    version_ids = [f"v{index}" for index in range(MAX_RETAINED_VERSIONS + 3)]
    for version_id in version_ids:
        registry = load_model_registry(config, topics)
        messages = registry.encode_version({"id": version_id}, b"weights")
        commit_messages(config, topics, messages + registry.encode_alias(PINNED_ALIAS, "v0"))
    registry = load_model_registry(config, topics)
    assert list(registry.get_descriptions()) == ["v0", *version_ids[3:]]
    assert registry.get_version_bytes("v1") is None
    assert registry.get_version_bytes("v0") == b"weights"


def test_initial_version_replaces_incompatible_successor(broker, fleet, version):
    config = prepare_config(broker, fleet, learning={"enabled": True})
    topics = prepare_all_topics(config)
    registry = load_model_registry(config, topics)
    messages = ActiveModelTracker(config, registry).encode_initial_version(version)
    messages += registry.encode_version({"id": "successor"}, b"not a model")
    commit_messages(config, topics, messages)
    assert run_worker_to_end(config, version).pipeline.version_id == version.id


def test_refits_displace_only_refits(broker):
    config = broker.make_config()
    topics = prepare_all_topics(config)
    registry = load_model_registry(config, topics)
    refit_ids = [f"refit{index}" for index in range(MAX_RETAINED_VERSIONS + 2)]
    with (
        closing(TransactionalProducer(config, topics)) as producer,
        create_consumer(config) as consumer,
    ):
        for version_id in ["published", "network", *refit_ids]:
            source = "refitted" if version_id in refit_ids else "published"
            messages = registry.encode_version({"id": version_id}, b"w", source)
            end_offset = producer.commit_messages(messages)[registry.partition]
            registry.load_records(consumer, end_offset=end_offset)
    assert list(registry.get_descriptions()) == ["published", "network", *refit_ids[2:]]
