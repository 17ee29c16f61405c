import threading
from contextlib import closing

import pytest

from stream.errors import UserError
from stream.topics.active_model import ActiveModelTracker
from stream.topics.cli_session import commit_messages, load_model_registry
from stream.topics.training_rows import TrainingRowsCodec
from stream.trainer.leader_election import TrainerService
from testkit.waiting import wait_until
from testkit.workers import prepare_all_topics, prepare_config, run_worker_to_end, send_fleet_rows

pytestmark = pytest.mark.service


def test_one_trainer_is_active_and_its_state_survives_failover(broker, fleet):
    config = prepare_config(broker, fleet, learning={"enabled": True})
    send_fleet_rows(broker, config, fleet, 0, 20)
    run_worker_to_end(config)
    topics = prepare_all_topics(config)
    first, second = (TrainerService(config, threading.Event()) for _ in range(2))
    progress = wait_until(
        lambda: first.run_iteration() and first.active_trainer.groups[None].learner.progress
    )
    published_progress = load_model_registry(config, topics).warm_up_progress
    assert 0 < progress == pytest.approx(published_progress, abs=0.01)

    join_thread = threading.Thread(target=second.run_iteration)
    join_thread.start()
    wait_until(lambda: first.run_iteration() and not join_thread.is_alive())
    assert first.active_trainer and not second.active_trainer

    leader, drift_flags = first.active_trainer, []
    leader.groups[None].learner.add_examples = lambda _, drift_detected: drift_flags.append(
        drift_detected
    )
    commit_messages(config, topics, [TrainingRowsCodec(config, topics).encode_drift_notification()])
    wait_until(lambda: first.run_iteration() and any(drift_flags))

    leader.save_state()
    first.close()
    with broker.create_admin_client() as admin:
        admin.delete_records({leader._rows_partition: leader._saved_offset})
    wait_until(lambda: second.run_iteration() and second.active_trainer)
    assert second.active_trainer.groups[None].learner.progress == progress
    second.close()


def test_standalone_trainer_completes_config_from_workers_model(broker, fleet, version):
    config = broker.make_config(**fleet.get_settings())
    topics = prepare_all_topics(config)
    with closing(TrainerService(config, threading.Event())) as service:

        def get_learner():
            return (
                service.run_iteration()
                and service.active_trainer
                and service.active_trainer.groups[None].learner
            )

        wait_until(get_learner)
        tracker = ActiveModelTracker(config, load_model_registry(config, topics))
        commit_messages(config, topics, tracker.encode_initial_version(version))
        adopted_version = wait_until(lambda: (learner := get_learner()) and learner.version, 20)
        assert adopted_version.id == version.id


def test_rows_topic_with_several_partitions_is_refused(broker):
    config = broker.make_config()
    broker.create_topic(f"{config.name}.rows", 3)
    with pytest.raises(UserError, match=r"rows has 3 partitions, expected 1"):
        TrainerService(config, threading.Event())
