import pytest
from kafka.errors import IncompatibleBrokerVersion

from stream.errors import UserError
from stream.kafka import admin as admin_module
from stream.kafka.admin import (
    check_topics_unchanged,
    fetch_partition_counts,
    fetch_topic_settings,
    prepare_topics,
)
from testkit.waiting import wait_until
from testkit.workers import prepare_all_topics, prepare_config, run_worker_to_end, send_fleet_rows

pytestmark = pytest.mark.service


def test_topics_are_created_with_their_settings(broker):
    config = broker.make_config(kafka={"retention": "2d"})
    broker.create_topic(config.input.topics[0], 8)
    topics = prepare_all_topics(config)
    assert [topics.partitions[f"{config.name}.{kind}"] for kind in ("state", "models")] == [8, 1]
    with broker.create_admin_client() as admin:
        settings = fetch_topic_settings(admin, topics.partitions)
    assert settings[f"{config.name}.scores"]["retention.ms"] == "172800000"
    assert settings[f"{config.name}.state"]["cleanup.policy"] == "compact"


def test_uncompacted_state_topic_is_rejected(broker, config):
    broker.create_topic(f"{config.name}.state", 2)
    with pytest.raises(UserError, match=r"cleanup\.policy=delete.*Set it to compact"):
        prepare_all_topics(config)


def test_partitions_added_to_sharded_topic_are_rejected(broker, config, topics):
    with broker.create_admin_client() as admin:
        admin.create_partitions({f"{config.name}.routed": 3})
        wait_until(lambda: 3 in fetch_partition_counts(admin, topics.partitions).values())
        with pytest.raises(UserError, match="now has 3 partitions"):
            check_topics_unchanged(admin, config, topics)


def test_topic_creation_waits_for_metadata_propagation(broker, config, monkeypatch):
    stale_responses = [{}] * 3

    def fetch_stale_counts(*arguments):
        return stale_responses.pop() if stale_responses else fetch_partition_counts(*arguments)

    monkeypatch.setattr(admin_module, "fetch_partition_counts", fetch_stale_counts)
    with broker.create_admin_client() as admin:
        assert prepare_topics(admin, config, ["models"]).partitions


@pytest.mark.parametrize(
    ("service", "expected_segment_ms"), [("confluent", "600000"), ("serverless", "604800000")]
)
def test_first_start_omits_only_rejected_settings(broker, fleet, service, expected_segment_ms):
    config = prepare_config(broker, fleet, name=service, kafka={"retention": "2d"})
    send_fleet_rows(broker, config, fleet, 0, 5)
    run_worker_to_end(config)
    wait_until(lambda: len(broker.read_json(f"{service}.scores")) == 30)
    with broker.create_admin_client() as admin:
        state, routed = fetch_topic_settings(
            admin, [f"{service}.state", f"{service}.routed"]
        ).values()
    assert (state["cleanup.policy"], state["segment.ms"]) == ("compact", expected_segment_ms)
    assert routed["retention.ms"] == "172800000"


def test_required_setting_is_never_omitted(broker):
    with pytest.raises(
        UserError, match=r"Cannot create topic uncompacted\..*cleanup\.policy is not"
    ):
        prepare_all_topics(broker.make_config("uncompacted"))


def test_replication_factor_is_explicit_for_old_protocol_versions(broker, config, monkeypatch):
    def create_with_explicit_counts(specs, **options):
        if any("replication_factor" not in spec for spec in specs.values()):
            raise IncompatibleBrokerVersion
        return create_topics(specs, **options)

    with broker.create_admin_client() as admin:
        create_topics = admin.create_topics
        monkeypatch.setattr(admin, "create_topics", create_with_explicit_counts)
        assert prepare_topics(admin, config, ["state"]).partitions == {f"{config.name}.state": 2}
