"""Injects seeded faults into workers on a real broker, and checks exactly-once output."""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from kafka.admin import ConfigResource, ConfigResourceType
from kafka.record import MemoryRecords

from stream import api
from stream.errors import UserError
from stream.kafka import TransactionalProducer, create_producer
from stream.sources.simulator import PumpSimulator, SimulatedFault
from testkit import workers
from testkit.waiting import wait_until

#: The relative frequency of each fault in a random sequence.
FAULT_WEIGHTS = {
    "kill": 5, "freeze": 3, "join": 3, "leave": 3, "restart_broker": 0.3, "compact_abort": 0.15,
}  # fmt: skip
_WORKER_COUNT, _MIN_WORKER_COUNT, _MAX_WORKER_COUNT = 3, 2, 4
_DEVICE_COUNT, _SHARD_COUNT = 12, 6
#: The cleaner, which runs every second, finds work in every partition of the state topic.
_COMPACTION_SETTINGS = {
    "segment.ms": "1000", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "2000",
}  # fmt: skip
_STEPS_PER_SECOND = 2
#: Sent at once, so that devices are warm and incidents are open before the first fault.
_INITIAL_STEP_COUNT = 350
_INVALID_MESSAGE_INTERVAL_STEPS = 50


class _InputProducer(threading.Thread):
    """Sends rows at a constant rate, and occasional invalid messages, each exactly once."""

    def __init__(self, config, fleet):
        super().__init__(daemon=True)
        self._config, self._fleet, self._futures = config, fleet, []
        self.step_count, self.stop_event = 0, threading.Event()

    def run(self):
        topic = self._config.input.topics[0]
        with create_producer(self._config, delivery_timeout_ms=600_000) as producer:
            for new_step_count in itertools.chain([_INITIAL_STEP_COUNT], itertools.repeat(1)):
                end_step = self.step_count + new_step_count
                keys, values = self._fleet.generate_messages(self.step_count, end_step)
                if self.step_count % _INVALID_MESSAGE_INTERVAL_STEPS == 0:
                    keys, values = [*keys, b"invalid"], [*values, b"no json %d" % self.step_count]
                self._futures += map(producer.send, itertools.repeat(topic), values, keys)
                self.step_count = end_step
                if self.stop_event.wait(1 / _STEPS_PER_SECOND):
                    return

    def stop_and_verify(self):
        self.stop_event.set()
        self.join()
        assert all(future.succeeded() for future in self._futures), "Sending the input failed."


class _WorkerCluster:
    def __init__(self, broker, config, directory, model_file, rng):
        self._broker, self._directory, self._rng = broker, directory, rng
        self._config, self._model_file = config, model_file
        self.config_file = workers.write_config_file(config, directory)
        #: Every process that was started, including those that have exited.
        self._processes = []
        self._workers = [self._start_worker() for _ in range(_WORKER_COUNT)]
        self._trainer = self._start_process("train") if config.learning.enabled else None

    def _start_worker(self):
        return self._start_process("run", "--model", self._model_file, "--no-trainer")

    def _start_process(self, command, *options):
        log_file = self._directory / f"{command}-{len(self._processes)}.log"
        process = workers.ForkedCliProcess(log_file, command, self.config_file, *options)
        self._processes.append(process)
        return process

    def wait_until_joined(self):
        wait_until(
            lambda: all(worker.find_log_entries("Assigned shards") for worker in self._workers), 300
        )

    def wait_until_scored(self, row_count):
        """Wait for `row_count` scores. The timeout applies to each increase of their number."""
        scored_count = 0

        def get_increased_count():
            assert all(worker.poll() is None for worker in self._workers), "A worker has exited."
            time.sleep(2)
            count = len(self._broker.read_records(f"{self._config.name}.scores"))
            return count > scored_count and count

        while scored_count < row_count:
            scored_count = wait_until(get_increased_count, 300)

    def inject_fault(self, fault):
        index = self._rng.randrange(len(self._workers))
        worker = self._workers[index]
        assert worker.poll() is None, worker.log_file.read_text()
        if fault == "restart_broker":
            # By design, a worker exits if the broker is unreachable at startup.
            self.wait_until_joined()
            self._broker.restart()
        elif fault == "freeze":
            os.kill(worker.pid, signal.SIGSTOP)
            time.sleep(self._config.kafka.session_timeout / 1000 + self._rng.uniform(0.2, 1))
            os.kill(worker.pid, signal.SIGCONT)
        elif fault == "compact_abort":
            # Without workers, the restore cannot start after the abort marker.
            for process in self._workers:
                process.kill()
                process.wait()
            _write_compacted_abort(self._broker, self._config)
            self._workers = [self._start_worker() for _ in self._workers]
        else:
            # At the limits of the worker count, a join or a leave replaces a worker.
            if fault != "join" or len(self._workers) == _MAX_WORKER_COUNT:
                worker.kill() if fault == "kill" else self._stop_worker(worker)
                self._workers.pop(index).wait()
            if fault != "leave" or len(self._workers) < _MIN_WORKER_COUNT:
                self._workers.append(self._start_worker())
        if self._trainer and fault == "kill" and self._rng.random() < 0.2:
            self._trainer.kill()
            self._trainer = self._start_process("train")
        # Otherwise the next fault occurs during the recovery from this one.
        if self._rng.random() < 0.6:
            self.wait_until_joined()
        time.sleep(self._rng.uniform(0, 1))

    def _stop_worker(self, worker):
        worker.terminate()
        worker.wait()
        # A process that has not installed its signal handler yet is terminated by the signal.
        assert worker.poll() in (0, -signal.SIGTERM), worker.log_file.read_text()

    def stop_processes(self):
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()

    def read_logs(self):
        return "".join(process.log_file.read_text() for process in self._processes)


def _enable_aggressive_compaction(broker, config):
    workers.prepare_all_topics(config)
    topic = ConfigResource(ConfigResourceType.TOPIC, f"{config.name}.state", _COMPACTION_SETTINGS)
    with broker.create_admin_client() as admin:
        admin.alter_configs([topic])


def _write_compacted_abort(broker, config):
    """Abort a write to shard 0's state, and wait until compaction has emptied the abort marker."""
    topic, topics = f"{config.name}.state", workers.prepare_all_topics(config)
    with broker.create_admin_client() as admin:
        directory = Path(admin.describe_log_dirs()[0]["log_dirs"][0]["log_dir"], f"{topic}-0")
    with closing(TransactionalProducer(config, topics, "aborted")) as killed_producer:
        producer = killed_producer.ensure_connected()
        producer.begin_transaction()
        offset = producer.send(topic, b"aborted", b"0/0/1", partition=0).get(60).offset
    # As after a kill, the broker aborts under a new epoch. Only such a marker is retained empty.
    with closing(TransactionalProducer(config, topics, "aborted")) as successor:
        successor.ensure_connected()
    with create_producer(config) as producer:

        def is_marker_empty():
            # A tombstone, which a restore ignores, rolls the segment and so triggers the cleaner.
            producer.send(topic, None, b"roll", partition=0).get(60)
            for file in directory.glob("*.log"):
                records = MemoryRecords(file.read_bytes())
                while (batch := records.next_batch()) is not None:
                    is_empty_marker = batch.is_control_batch and not batch.records_count
                    if is_empty_marker and batch.base_offset > offset:
                        return True
            return False

        wait_until(is_marker_empty, 300, ignored_errors=[FileNotFoundError])


def _send_random_command(config_file, fleet, rng, resettable_devices):
    action = rng.choice(["mute", "unmute", "accept", "reset"])
    # Each device is reset at most once: a second reset may validly drop the first row after one.
    if action != "reset" or resettable_devices:
        device = resettable_devices.pop() if action == "reset" else rng.choice(fleet.devices)
        # A device that was just reset is unknown until its next row, and the command is refused.
        wait_until(
            lambda: workers.invoke_cli("device", action, config_file, device),
            ignored_errors=[AssertionError, UserError],
        )


def run_fault_sequence(
    broker, directory, faults, seed, learning_enabled, on_fault=None, session_timeout="3s"
):
    """Inject `faults`, and return counts of outputs, recoveries and faults.

    `on_fault` is called with the number and the kind of each fault after it was injected.
    Raises `AssertionError` if an output is lost, duplicated or changed.
    """
    rng = random.Random(seed)
    bearing_faults = [
        SimulatedFault("bearing", index, 320 + 9 * index, 40, repeat_steps=250)
        for index in range(_DEVICE_COUNT)
    ]
    fleet = PumpSimulator(_DEVICE_COUNT, seed=seed, faults=bearing_faults)
    config = workers.prepare_config(
        broker, fleet, 4,
        kafka={"partitions": _SHARD_COUNT, "session_timeout": session_timeout},
        learning={"enabled": learning_enabled, "every": 200},
    )  # fmt: skip
    version, resettable_devices = api.fit(fleet.generate_frame(-400, 0), config), [*fleet.devices]
    version.save(directory / "model")
    _enable_aggressive_compaction(broker, config)
    producer = _InputProducer(config, fleet)
    cluster = _WorkerCluster(broker, config, directory, directory / "model", rng)
    try:
        producer.start()
        cluster.wait_until_joined()
        cluster.wait_until_scored(_INITIAL_STEP_COUNT * _DEVICE_COUNT)
        for number, fault in enumerate(faults, 1):
            cluster.inject_fault(fault)
            if on_fault:
                on_fault(number, fault)
            if learning_enabled:
                _send_random_command(cluster.config_file, fleet, rng, resettable_devices)
        producer.stop_and_verify()
        cluster.wait_until_scored(producer.step_count * _DEVICE_COUNT)
    finally:
        producer.stop_event.set()
        cluster.stop_processes()

    kinds = ("scores", "forecasts", "alerts", "dead-letter")
    outputs = workers.read_outputs(broker, config, kinds)
    _assert_each_row_once(outputs, fleet, producer.step_count)
    _assert_valid_incident_lifecycles(outputs)
    if not learning_enabled:
        reference_config = config.with_overrides({"name": f"{config.name}-reference"})
        workers.run_worker_to_end(reference_config, version)
        workers.assert_outputs_equal(outputs, workers.read_outputs(broker, reference_config, kinds))
    counts = Counter()
    for (kind, _), messages in outputs.items():
        counts[kind] += len(messages)
    counts["versions"] = len({score["model"] for score in outputs["scores", fleet.devices[0]]})
    logs = cluster.read_logs()
    assert "Traceback" not in logs, logs[logs.index("Traceback") :][:3000]
    return {**counts, "recoveries": logs.count("after a failure"), **Counter(faults)}


def _assert_each_row_once(outputs, fleet, step_count):
    expected_times = [fleet.start_time + step * fleet.step_ms for step in range(step_count)]
    for device in fleet.devices:
        assert [score["time"] for score in outputs["scores", device]] == expected_times, device
        origins = [forecast["origin"] for forecast in outputs["forecasts", device]]
        assert origins == sorted(set(origins)), device
    offsets = [(letter["partition"], letter["offset"]) for letter in outputs["dead-letter", None]]
    invalid_count = 1 + len(range(_INITIAL_STEP_COUNT, step_count, _INVALID_MESSAGE_INTERVAL_STEPS))
    assert len(set(offsets)) == len(offsets) == invalid_count


def _assert_valid_incident_lifecycles(outputs):
    events_by_incident = {}
    for (kind, _), messages in outputs.items():
        for alert in messages if kind == "alerts" else ():
            events_by_incident.setdefault(alert["id"], []).append(alert["event"])
    assert events_by_incident, "No incident was opened, so the check is vacuous."
    for incident_id, events in events_by_incident.items():
        assert events[0] == "opened" and "opened" not in events[1:], (incident_id, events)
        assert "resolved" not in events[:-1], (incident_id, events)
