import base64
import hashlib
import json
import logging
import threading
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from kafka.errors import KafkaTimeoutError

from stream import api
from stream.clock import get_wall_clock_ms
from stream.consumers.partition_merger import BatchLimits
from stream.kafka import transactions
from stream.sources.files.reader import read_table
from stream.warm_start import build_warm_pipeline
from testkit.waiting import wait_until
from testkit.workers import (
    FAULT_STEPS,
    assert_outputs_equal,
    create_worker,
    prepare_config,
    read_outputs,
    run_worker_in_thread,
    run_worker_to_end,
    send_fleet_rows,
)

pytestmark = pytest.mark.service
STEP_COUNT = 400


@pytest.fixture(scope="module")
def reference_outputs(broker, fleet, version):
    """The outputs of one uninterrupted worker."""
    config = prepare_config(broker, fleet)
    send_fleet_rows(broker, config, fleet, 0, STEP_COUNT)
    run_worker_to_end(config, version)
    return read_outputs(broker, config)


def count_scored_rows(*workers):
    return sum(worker.monitor.row_count for worker in workers)


def test_kafka_outputs_equal_backtest(broker, fleet, version, reference_outputs):
    config, outputs = prepare_config(broker, fleet), reference_outputs
    expected = api.backtest(fleet.generate_frame(0, STEP_COUNT), config, version, forecasts=True)
    for device in fleet.devices:
        scores, rows = outputs["scores", device], expected.scores.filter(device=device)
        assert [message["time"] for message in scores] == rows["time"].dt.epoch("ms").to_list()
        assert [message["status"] for message in scores] == rows["status"].to_list()
        assert {message["model"] for message in scores} == {version.id}
        actual_scores = np.array([message["score"] for message in scores], float)
        np.testing.assert_allclose(actual_scores, rows["score"].to_numpy(), rtol=1e-5)
        assert np.isfinite(actual_scores[-100:]).all()
        for channel in config.channels:
            expected_forecasts = expected.forecasts.filter(device=device, channel=channel).sort(
                "origin", "lead"
            )
            max_width = (expected_forecasts["upper"] - expected_forecasts["lower"]).max()
            for column in ("value", "lower", "upper"):
                actual_values = [
                    message["channels"][channel][column] for message in outputs["forecasts", device]
                ]
                np.testing.assert_allclose(
                    np.ravel(actual_values),
                    expected_forecasts[column].to_numpy(),
                    0,
                    max_width / 200,
                )
    assert "opened" in [alert["event"] for alert in outputs["alerts", fleet.devices[1]]]


def test_restarts_during_incident_do_not_change_outputs(broker, fleet, version, reference_outputs):
    config, start_step = prepare_config(broker, fleet), 0
    for end_step in (150, FAULT_STEPS.start + 15, STEP_COUNT):
        send_fleet_rows(broker, config, fleet, start_step, end_step)
        run_worker_to_end(config, version)
        start_step = end_step
    assert_outputs_equal(read_outputs(broker, config), reference_outputs)


@pytest.mark.parametrize("keyed", [False, True])
def test_joining_and_leaving_workers_do_not_change_outputs(
    broker, fleet, version, reference_outputs, keyed
):
    config, device_count = (
        prepare_config(broker, fleet, 4, kafka={"keyed": keyed}),
        len(fleet.devices),
    )
    with run_worker_in_thread(config, version) as first:
        send_fleet_rows(broker, config, fleet, 0, 200)
        with run_worker_in_thread(config, version) as second:
            wait_until(lambda: second._shard_manager.loaded_shards and second._consumer)
            send_fleet_rows(broker, config, fleet, 200, 340)
            wait_until(lambda: count_scored_rows(first, second) == 340 * device_count)
            assert first.pipeline.device_count + second.pipeline.device_count == device_count
            assert first._shard_manager.loaded_shards and count_scored_rows(second)
            wait_until(
                lambda: first.monitor.health.is_caught_up and second.monitor.health.is_caught_up
            )
            send_fleet_rows(broker, config, fleet, 340, STEP_COUNT)
        wait_until(lambda: count_scored_rows(first, second) == STEP_COUNT * device_count)
    assert_outputs_equal(read_outputs(broker, config), reference_outputs)


def test_unkeyed_input_on_two_workers_equals_keyed_input(broker, fleet, version, reference_outputs):
    config, (_, values) = prepare_config(broker, fleet, 4), fleet.generate_messages(0, STEP_COUNT)
    partitions = np.random.default_rng(0).integers(4, size=len(values)).tolist()
    with (
        run_worker_in_thread(config, version) as first,
        run_worker_in_thread(config, version) as second,
    ):
        wait_until(lambda: second._shard_manager.loaded_shards)
        messages = zip([None] * len(values), values, partitions, strict=True)
        broker.send_messages(config.input.topics[0], messages)
        wait_until(lambda: count_scored_rows(first, second) == len(values))
    assert_outputs_equal(read_outputs(broker, config), reference_outputs)


def test_channels_from_two_topics_are_joined(broker, fleet, version, reference_outputs):
    config = prepare_config(broker, fleet, 2, input={"topics": ["hydraulic", "electric"]})
    channel_names, frame = config.channel_names, fleet.generate_frame(0, STEP_COUNT)
    for topic, channels in zip(
        config.input.topics, (channel_names[:3], channel_names[3:]), strict=True
    ):
        rows = frame.select("device", "time", *channels).to_dicts()
        broker.send_messages(topic, [(row["device"], row) for row in rows])
    run_worker_to_end(config, version)
    assert_outputs_equal(read_outputs(broker, config), reference_outputs)


@pytest.mark.parametrize(
    "is_committed", [False, True], ids=["aborted", "committed without acknowledgement"]
)
def test_failed_commit_neither_loses_nor_duplicates_outputs(
    broker, fleet, version, reference_outputs, monkeypatch, is_committed
):
    config, run_transaction, failures = (
        prepare_config(broker, fleet),
        transactions._run_transaction,
        [],
    )

    def fail_once(producer, messages, offset_commit):
        if failures or not any(message.topic.endswith(".scores") for message in messages):
            return run_transaction(producer, messages, offset_commit)
        failures.append(True)
        if not is_committed:
            producer.commit_transaction = producer.abort_transaction
        run_transaction(producer, messages, offset_commit)
        raise KafkaTimeoutError("injected")

    send_fleet_rows(broker, config, fleet, 0, 200)
    run_worker_to_end(config, version)
    send_fleet_rows(broker, config, fleet, 200, STEP_COUNT)
    monkeypatch.setattr(transactions, "_run_transaction", fail_once)
    worker = run_worker_to_end(config, version)
    assert worker.monitor.health.aborted_transaction_count == 1
    assert is_committed or count_scored_rows(worker) == 200 * len(fleet.devices)
    assert_outputs_equal(read_outputs(broker, config), reference_outputs)


@pytest.mark.parametrize("is_committed", [False, True], ids=["aborted", "unacknowledged"])
def test_commit_that_fails_after_next_batch_is_scored_changes_no_outputs(
    broker, fleet, version, reference_outputs, monkeypatch, is_committed
):
    config, run_transaction = prepare_config(broker, fleet), transactions._run_transaction
    send_fleet_rows(broker, config, fleet, 0, STEP_COUNT)
    worker = create_worker(config, version)
    worker._get_batch_limits = lambda: BatchLimits(reading_count=3000, device_count=100)
    worker._membership.needs_poll = lambda: False
    process_readings, is_third_batch_scored = worker.pipeline.process_readings, threading.Event()
    batch_sizes, commit_sizes, counts_at_failure = [], [], []

    def process_and_signal(readings):
        results = process_readings(readings)
        batch_sizes.append(len(readings))
        if len(batch_sizes) == 3:
            is_third_batch_scored.set()
        return results

    def fail_second_commit(producer, messages, offset_commit):
        if score_count := sum(message.topic.endswith(".scores") for message in messages):
            commit_sizes.append(score_count)
        if len(commit_sizes) != 2 or counts_at_failure:
            return run_transaction(producer, messages, offset_commit)
        assert is_third_batch_scored.wait(20)
        counts_at_failure.append(count_scored_rows(worker))
        if not is_committed:
            producer.commit_transaction = producer.abort_transaction
        run_transaction(producer, messages, offset_commit)
        raise KafkaTimeoutError("injected")

    worker.pipeline.process_readings = process_and_signal
    monkeypatch.setattr(transactions, "_run_transaction", fail_second_commit)
    worker.run(stop_at_end=True)
    assert counts_at_failure == commit_sizes[:1]
    assert worker.monitor.health.aborted_transaction_count == 1
    unacknowledged_count = commit_sizes[1] if is_committed else 0
    assert count_scored_rows(worker) == STEP_COUNT * len(fleet.devices) - unacknowledged_count
    assert_outputs_equal(read_outputs(broker, config), reference_outputs)


def test_close_finishes_the_pending_commit(broker, fleet):
    config = prepare_config(broker, fleet)
    send_fleet_rows(broker, config, fleet, 0, 30)
    with closing(create_worker(config)) as worker:
        # A commit of the clock's results would finish the batch's commit.
        worker._advance_clock = lambda _: None
        wait_until(lambda: worker.run_iteration() and worker.pipeline.device_count)
        assert not count_scored_rows(worker)
    assert count_scored_rows(worker)
    wait_until(
        lambda: len(broker.read_records(f"{config.name}.scores")) == count_scored_rows(worker)
    )


def test_added_channel_keeps_other_channels_warm(broker, fleet, caplog):
    channel_names = fleet.get_settings()["channels"]
    config = prepare_config(broker, fleet, channels=channel_names[:-1])
    send_fleet_rows(broker, config, fleet, 0, 300)
    run_worker_to_end(config)
    send_fleet_rows(broker, config, fleet, 300, 301)
    with caplog.at_level(logging.INFO, "stream"):
        run_worker_to_end(config.with_overrides({"channels": channel_names}))
    assert f"new_channels: {channel_names[-1]}" in caplog.text
    for scores in read_outputs(broker, config, ["scores"]).values():
        assert [message["status"] for message in scores[-2:]] == ["ok", "ok"]


def test_history_warms_first_row_and_stored_state_takes_precedence(broker, fleet, version):
    config = prepare_config(broker, fleet)
    table = read_table(fleet.generate_frame(-300, 0), config)
    for step in (0, 1):
        send_fleet_rows(broker, config, fleet, step, step + 1)
        worker = run_worker_to_end(config, version, build_warm_pipeline(table, version).store)
    outputs = read_outputs(broker, config, ["scores", "alerts"])
    assert [[message["status"] for message in rows] for rows in outputs.values()] == [
        ["ok", "ok"]
    ] * 6
    assert np.isfinite(worker.pipeline.get_recent_rows(fleet.devices[0])[1][-30:]).all()


def test_invalid_messages_become_dead_letters_without_blocking_input(broker, fleet):
    config = prepare_config(broker, fleet, 1)
    topic, large_value = config.input.topics[0], np.random.default_rng(0).bytes(900_000)
    (key, *_), (late_value, *_) = fleet.generate_messages(0, 1)
    send_fleet_rows(broker, config, fleet, 0, 20)
    broker.send_messages(
        topic, [("a", None), ("b", b"\xffnot json"), ("c", large_value), (key, late_value)]
    )
    send_fleet_rows(broker, config, fleet, 20, 30)
    assert count_scored_rows(run_worker_to_end(config)) == 30 * len(fleet.devices)
    dead_letters = {
        message["offset"]: message for message in broker.read_json(f"{config.name}.dead-letter")
    }
    assert sorted(dead_letters) == [121, 122, 123]
    assert base64.b64decode(dead_letters[121]["value"]) == b"\xffnot json"
    assert (
        dead_letters[122]["cut"]
        and dead_letters[122]["sha256"] == hashlib.sha256(large_value).hexdigest()
    )
    assert (dead_letters[123]["topic"], base64.b64decode(dead_letters[123]["value"])) == (
        topic,
        late_value,
    )


def test_messages_above_broker_limit_are_split(broker, fleet):
    config = prepare_config(
        broker, fleet, forecast={"horizon": 600, "every": 100, "lookback": 2048}
    )
    broker.create_topic(f"{config.name}.forecasts", 1, max_message_bytes=2**15)
    broker.create_topic(
        f"{config.name}.state", 3, max_message_bytes=2**15, cleanup_policy="compact"
    )
    send_fleet_rows(broker, config, fleet, 0, 250)
    before = run_worker_to_end(config).pipeline.store
    after = run_worker_to_end(config).pipeline.store
    assert before.bytes_per_device > 2**15
    assert max(message["parts"] for message in broker.read_json(f"{config.name}.forecasts")) > 1
    records = [store.export_records(store.find_slots(fleet.devices)) for store in (before, after)]
    assert np.array_equal(*records)


def test_old_skewed_backlog_causes_no_late_readings_or_open_incidents(broker, fleet):
    config = prepare_config(broker, fleet, 3, detection={"silence": "30s"})
    keys, values = fleet.generate_messages(0, 1500)
    # One partition has four devices, and the others one each.
    partitions = [min(index % 6, 2) for index in range(len(keys))]
    broker.send_messages(config.input.topics[0], zip(keys, values, partitions, strict=True))
    with run_worker_in_thread(config) as worker:
        wait_until(
            lambda: worker.monitor.health.is_caught_up and count_scored_rows(worker) == len(keys)
        )
    assert set(+worker.monitor.reading_counts) == {"used"}
    alerts = broker.read_json(f"{config.name}.alerts")
    assert {alert["kind"] for alert in alerts} == {"anomaly"}
    assert (
        worker.monitor.groups[None].incidents.opened_counts["anomaly"]
        and not worker.monitor.groups[None].incidents.open_by_device
    )


def test_last_row_closes_when_caught_up_and_silence_alert_follows(broker, fleet):
    settings = {"step": "100ms", "grid": {"close_when_complete": False}}
    config = prepare_config(broker, fleet, detection={"silence": "4s"}, **settings)
    with run_worker_in_thread(config) as worker:
        start = get_wall_clock_ms() // 100 * 100 - 300
        rows = fleet.generate_frame(0, 3).filter(device=fleet.devices[0])
        rows = rows.with_columns(time=start + 100 * pl.int_range(3)).to_dicts()
        broker.send_messages(
            config.input.topics[0], [(row["device"], json.dumps(row)) for row in rows]
        )
        wait_until(lambda: worker.monitor.groups[None].incidents.open_by_device)
    outputs = read_outputs(broker, config)
    assert [message["time"] - start for message in outputs["scores", fleet.devices[0]]] == [
        0,
        100,
        200,
    ]
    assert [alert["kind"] for alert in outputs["alerts", fleet.devices[0]]] == ["silence"]


def test_new_topic_and_new_partitions_are_consumed(broker, fleet):
    config = prepare_config(broker, fleet).with_overrides({"input": {"topics": ["appears-later"]}})
    with run_worker_in_thread(config) as worker:
        broker.create_topic("appears-later", 1)
        send_fleet_rows(broker, config, fleet, 0, 10)
        wait_until(lambda: count_scored_rows(worker) == 60)
        worker._admin.create_partitions({"appears-later": 5})
        keys, values = fleet.generate_messages(10, 20)
        broker.send_messages("appears-later", zip(keys, values, [4] * 60, strict=True))
        wait_until(lambda: count_scored_rows(worker) == 120)
    assert set(+worker.monitor.reading_counts) == {"used"}
