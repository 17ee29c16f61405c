import pytest
from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError

from stream.errors import UserError
from stream.topics import pipeline_identity
from stream.topics.cli_session import open_topic_session
from stream.topics.pipeline_identity import check_pipeline_identity, claim_pipeline
from testkit.waiting import wait_until
from testkit.workers import ForkedCliProcess, prepare_all_topics, write_config_file

pytestmark = pytest.mark.service


@pytest.fixture
def config(broker):
    return broker.make_config(step="1m", channels=["a", "b", "c"], http={"port": 0})


def change_config(config, topics=None, channels=None):
    settings = {"input": {"topics": topics or config.input.topics}}
    return config.with_overrides(settings | {"channels": channels or config.channel_names})


def test_config_changes_are_accepted_and_other_fleets_refused(config):
    topics, (topic,) = prepare_all_topics(config), config.input.topics
    claim_pipeline(config, topics)
    for other in (change_config(config, ["fans"]), change_config(config, None, ["a", "x", "y"])):
        with pytest.raises(UserError, match="belongs to another pipeline"):
            claim_pipeline(other, topics)
        with pytest.raises(UserError, match="another"), open_topic_session(other, "commands"):
            pass
    for names, channels in [([topic, "new"], "abcdefgh"), (["new"], "cba"), (["new"], "abx")]:
        claim_pipeline(change_config(config, names, list(channels)), topics)
    with pytest.raises(UserError, match=r"input\.topics are \['new'\]"):
        check_pipeline_identity(config, topics)


def test_other_fleet_exits_with_status_2(broker, config, tmp_path):
    claim_pipeline(config, prepare_all_topics(config))
    config_file = write_config_file(change_config(config, ["fans"]), tmp_path)
    with ForkedCliProcess(tmp_path / "log", "run", config_file) as worker:
        assert wait_until(worker.poll) == 2
    assert "belongs to another pipeline" in worker.log_file.read_text()


def test_first_of_two_simultaneous_claims_holds(config, monkeypatch):
    topics, infer_identity = prepare_all_topics(config), pipeline_identity._infer_identity

    def claim_in_between(*arguments):
        monkeypatch.undo()
        claim_pipeline(config, topics)
        return infer_identity(*arguments)

    monkeypatch.setattr(pipeline_identity, "_infer_identity", claim_in_between)
    with pytest.raises(UserError, match="belongs to another pipeline"):
        claim_pipeline(change_config(config, ["fans"]), topics)
    check_pipeline_identity(config, topics)


def test_pipeline_without_record_is_adopted_only_by_its_own_fleet(broker, config):
    topics, (topic,) = prepare_all_topics(config), config.input.topics
    broker.create_topic(topic)
    broker.send_messages(f"{config.name}.state", [("0/0/1", "entry")])
    offsets = {TopicPartition(topic, 0): OffsetAndMetadata(0)}
    with broker.create_admin_client() as admin:
        wait_until(
            lambda: (
                admin.alter_group_offsets(config.name, offsets)
                and admin.list_group_offsets(config.name)[config.name]
            ),
            ignored_errors=[KafkaError],
        )
    with pytest.raises(UserError, match="belongs to another pipeline"):
        claim_pipeline(change_config(config, ["fans"]), topics)
    claim_pipeline(config, topics)
