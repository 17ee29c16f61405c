"""No row is lost or scored twice when offsets, topics, capacity or the release change."""

import threading
from contextlib import closing

import pytest
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor

from stream.clock import get_wall_clock_ms
from stream.config.base import HOUR
from stream.errors import UserError
from stream.kafka import create_consumer, create_producer
from stream.kafka.admin import fetch_partition_counts
from stream.trainer.inline_trainer import InlineTrainer
from stream.trainer.leader_election import TrainerService
from testkit.waiting import wait_until
from testkit.workers import (
    assert_outputs_equal,
    create_worker,
    invoke_cli,
    prepare_all_topics,
    prepare_config,
    read_outputs,
    run_worker_to_end,
    send_fleet_rows,
    write_config_file,
)

pytestmark = pytest.mark.service


def assert_each_row_once(broker, config, fleet, step_count):
    outputs = read_outputs(broker, config, ["scores", "dead-letter"])
    expected_times = [fleet.start_time + step * fleet.step_ms for step in range(step_count)]
    assert {key: [score["time"] for score in scores] for key, scores in outputs.items()} == {
        ("scores", device): expected_times for device in fleet.devices
    }


def recreate_topic(broker, topic, **settings):
    with broker.create_admin_client() as admin:
        admin.delete_topics([topic])
        wait_until(lambda: not fetch_partition_counts(admin, [topic]))
    broker.create_topic(topic, 1, **settings)


def run_until_scored(worker, row_count):
    wait_until(lambda: worker.run_iteration() and worker.monitor.row_count >= row_count)


@pytest.mark.parametrize("is_rewound", [False, True], ids=["deleted", "rewound"])
def test_lost_offsets_after_device_reset_give_each_row_once(broker, fleet, tmp_path, is_rewound):
    config = prepare_config(broker, fleet)
    config_file = write_config_file(config, tmp_path)
    send_fleet_rows(broker, config, fleet, 0, 10)
    run_worker_to_end(config)
    invoke_cli("device", "reset", config_file, "*")
    assert not run_worker_to_end(config).pipeline.device_count
    with broker.create_admin_client() as admin:
        if is_rewound:
            offsets = admin.list_group_offsets(config.name)[config.name]
            rewound = {key: value._replace(offset=0, metadata="") for key, value in offsets.items()}
            admin.alter_group_offsets(config.name, rewound)
        else:
            assert admin.delete_groups([config.name]) == {config.name: "OK"}
    send_fleet_rows(broker, config, fleet, 10, 20)
    run_worker_to_end(config)
    assert_each_row_once(broker, config, fleet, 20)


def test_input_topic_recreated_during_pause_is_read_from_its_start(broker, fleet, caplog):
    config = prepare_config(broker, fleet, 1)
    send_fleet_rows(broker, config, fleet, 0, 10)
    with closing(create_worker(config)) as worker:
        run_until_scored(worker, 60)
        recreate_topic(broker, config.input.topics[0])
        send_fleet_rows(broker, config, fleet, 10, 30)
        # The periodic refresh has not noticed yet, so the consumer fetches at its old position.
        worker._topic_watcher._refresh_timer.is_due = lambda: False
        run_until_scored(worker, 180)
    assert "was recreated" in caplog.text
    assert_each_row_once(broker, config, fleet, 30)


def test_commands_in_recreated_topic_are_applied(broker, fleet, tmp_path):
    config = prepare_config(broker, fleet)
    config_file = write_config_file(config, tmp_path)
    invoke_cli("device", "mute", config_file, "a*", "b*", "c*")
    send_fleet_rows(broker, config, fleet, 0, 3)
    run_worker_to_end(config)
    recreate_topic(broker, f"{config.name}.commands", cleanup_policy="compact")
    invoke_cli("device", "reset", config_file, fleet.devices[0])
    assert run_worker_to_end(config).pipeline.device_count == len(fleet.devices) - 1


def test_shards_beyond_capacity_wait_with_an_alert_and_keep_their_state(broker, fleet):
    config = prepare_config(broker, fleet, 1)
    send_fleet_rows(broker, config, fleet, 0, 150)
    run_worker_to_end(config)
    send_fleet_rows(broker, config, fleet, 150, 160)
    for _ in range(2):
        worker = create_worker(config.with_overrides({"devices": {"max": 4}}))
        with pytest.raises(UserError, match="exceed this worker's capacity"):
            worker.run(stop_at_end=True)
        waiting_devices = set(fleet.devices) - set(worker.pipeline.store.list_devices())
        assert 0 < worker.monitor.health.waiting_device_count == len(waiting_devices) < 6
        assert worker.monitor.groups[None].incidents.open_by_device.keys() == waiting_devices
    run_worker_to_end(config)

    reference_config = config.with_overrides({"name": f"{config.name}-reference"})
    run_worker_to_end(reference_config)
    assert_outputs_equal(
        read_outputs(broker, config, ["scores", "dead-letter"]),
        read_outputs(broker, reference_config, ["scores"]),
    )
    alerts = read_outputs(broker, config, ["alerts"])
    assert {device for _, device in alerts} == waiting_devices
    for opened, resolved in alerts.values():
        assert (opened["event"], resolved["event"]) == ("opened", "resolved")
        assert opened["id"] == resolved["id"] and "no capacity" in opened["summary"]


def test_routed_readings_of_removed_channel_are_counted(broker, fleet):
    config = prepare_config(broker, fleet, 1)
    send_fleet_rows(broker, config, fleet, 0, 3)
    run_worker_to_end(config)
    send_fleet_rows(broker, config, fleet, 3, 5)
    # The readings of shards that do not fit stay in the routed topic.
    with pytest.raises(UserError):
        (router := create_worker(config.with_overrides({"devices": {"max": 1}}))).run(True)
    worker = run_worker_to_end(config.with_overrides({"channels": config.channel_names[:-1]}))
    routed_row_count = 2 * router.monitor.health.waiting_device_count
    assert worker.monitor.reading_counts["unknown_channel"] == routed_row_count > 0


def test_slow_producer_clock_does_not_inflate_latency(broker, fleet):
    config = prepare_config(broker, fleet, 1)
    with closing(create_worker(config)) as worker, create_producer(config) as producer:
        wait_until(lambda: worker.run_iteration() and worker.monitor.health.is_caught_up)
        for key, value in zip(*fleet.generate_messages(0, 3), strict=True):
            timestamp = get_wall_clock_ms() - HOUR
            producer.send(config.input.topics[0], value, key, timestamp_ms=timestamp)
        run_until_scored(worker, 18)
    assert worker.monitor.latency_counts and worker.monitor.latency_sum_seconds < 600


def test_worker_and_trainer_wait_for_members_of_release_1(broker, fleet):
    config = prepare_config(broker, fleet)
    prepare_all_topics(config)
    send_fleet_rows(broker, config, fleet, 0, 3)
    # It joins the group as a worker of that release does.
    old_member = create_consumer(
        config,
        client_id=config.name,
        group_id=config.name,
        partition_assignment_strategy=[CooperativeStickyAssignor],
        heartbeat_interval_ms=200,
    )
    old_member.subscribe([f"{config.name}.routed"])
    wait_until(lambda: old_member.poll(1000) or old_member.assignment())
    worker = create_worker(config)
    thread = threading.Thread(target=worker.run, args=[True], daemon=True)
    thread.start()
    health = lambda: worker.monitor.health  # noqa: E731
    wait_until(lambda: old_member.poll(1000) or health().upgrade_waiting_shard_count)
    with closing(TrainerService(config, threading.Event())) as service:
        assert service.run_iteration() and not service.active_trainer
    assert health().is_ready and not broker.read_records(f"{config.name}.state")
    old_member.close(autocommit=False)
    thread.join(90)
    assert not health().upgrade_waiting_shard_count
    assert_each_row_once(broker, config, fleet, 3)


def test_replay_serves_each_trained_version_before_later_rows(broker, fleet):
    config = prepare_config(broker, fleet, 1, learning={"enabled": True, "every": 100})
    send_fleet_rows(broker, config, fleet, 0, 450)
    worker = create_worker(config)
    with closing(InlineTrainer(config, worker.stop_event)) as trainer:
        worker.run(stop_at_end=True, inline_trainer=trainer)
    scores = read_outputs(broker, config, ["scores"])["scores", fleet.devices[0]]
    assert len(scores) == 450 and len({score["model"] for score in scores}) >= 3
    assert worker.monitor.has_network
