"""The worker's response to slow commits, invalid input, and deleted topics or records."""

from contextlib import closing

import pytest
from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError

from stream.errors import UserError
from stream.kafka import admin, transactions
from stream.kafka.messages import Message
from testkit.waiting import wait_until
from testkit.workers import create_worker, prepare_config, run_worker_to_end, send_fleet_rows

pytestmark = pytest.mark.service


def test_batches_shrink_until_commits_succeed(broker, fleet, monkeypatch):
    config, score_counts = prepare_config(broker, fleet), []
    send_fleet_rows(broker, config, fleet, 0, 100)
    worker, run_transaction = create_worker(config), transactions._run_transaction

    def run_throttled_transaction(producer, messages, offset_commit):
        score_counts.append(sum(message.topic.endswith(".scores") for message in messages))
        assert len(score_counts) < 50
        if score_counts[-1] > 300:
            worker._batch_sizer._timeout_seconds = 0
            raise KafkaTimeoutError("The transaction timed out")
        worker._batch_sizer._timeout_seconds = 60
        return run_transaction(producer, messages, offset_commit)

    monkeypatch.setattr(transactions, "_run_transaction", run_throttled_transaction)
    worker.run(stop_at_end=True)
    assert max(score_counts) > 300
    assert len(broker.read_records(f"{config.name}.scores")) == 600


def test_dead_letters_are_logged_once_per_reason(broker, fleet, caplog):
    config = prepare_config(broker, fleet).with_overrides({"input": {"time": "when"}})
    send_fleet_rows(broker, config, fleet, 0, 5)
    run_worker_to_end(config)
    assert caplog.text.count(f"Sending input to {config.name}.dead-letter with reason no_time") == 1


def test_deleted_topic_is_reported_and_not_auto_created(broker, fleet, monkeypatch):
    config = prepare_config(broker, fleet)
    state_topic = f"{config.name}.state"
    monkeypatch.setattr(admin, "_METADATA_PROPAGATION_SECONDS", 0.1)
    with closing(create_worker(config)) as worker:
        worker.run_iteration()
        worker._admin.delete_topics([state_topic])
        wait_until(lambda: not admin.fetch_partition_counts(worker._admin, [state_topic]))
        worker._producer.ensure_connected().config["max_block_ms"] = 500
        with pytest.raises(KafkaTimeoutError):
            worker._producer.commit_messages([Message(state_topic, 0, b"key", b"value")])
        worker._recover_from_failure()
        with pytest.raises(UserError, match=f"{state_topic} was deleted"):
            worker.run_iteration()
        assert not admin.fetch_partition_counts(worker._admin, [state_topic])


def test_input_that_expires_during_run_is_logged(broker, fleet, caplog):
    config = prepare_config(broker, fleet, 1)
    worker = create_worker(config)
    worker._committer.start_commit(worker._ensure_consumer())
    worker._committer.finish_commit()
    send_fleet_rows(broker, config, fleet, 0, 10)
    worker._admin.delete_records({TopicPartition(config.input.topics[0], 0): 30})
    worker.run(stop_at_end=True)
    assert f"30 offsets of {config.input.topics[0]}-0 expired" in caplog.text
    assert worker.monitor.health.expired_record_count == 30
    assert worker.monitor.row_count == 30


def test_input_shorter_than_committed_offset_is_reread(broker, fleet, caplog):
    config = prepare_config(broker, fleet, 1)
    send_fleet_rows(broker, config, fleet, 0, 5)
    worker = create_worker(config)
    worker._ensure_consumer()
    offsets = {TopicPartition(config.input.topics[0], 0): 1000}
    worker._producer.commit_messages([], worker._shard_manager.build_offset_commit(offsets))
    worker._close_consumer()
    worker.run(stop_at_end=True)
    assert "was truncated or recreated" in caplog.text
    assert worker.monitor.row_count == 30
