"""Kafka to Kafka on a real broker with a simulated fleet: CPU per row, startup time and latency.

python -m benchmarks.kafka [--devices 1000] [--channels 7] [--context 96] [--rate-only]

The rate is rows per second of the worker's CPU time on all its threads, with a score and a
published forecast for every row, and with transactions, state and metrics enabled. Latency is the
time from `send` until a `read_committed` consumer has the score. It is measured at half of the
wall-clock rate, which includes waiting for the broker.
"""

import argparse
import json
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from kafka import TopicPartition

from benchmarks.card_speed import measure_plain_rate
from benchmarks.fleet import BenchmarkFleet, process_rows
from stream.batches.training import TrainingRows
from stream.kafka.clients import create_consumer, create_producer
from stream.models.base import Architecture
from stream.process.memory import configure_gc, retain_freed_memory
from stream.process.thread_limits import limit_to_one_thread
from stream.topics.cli_session import commit_messages
from stream.topics.training_rows import TrainingRowsCodec
from testkit.broker import Broker
from testkit.waiting import wait_until
from testkit.workers import CliProcess, prepare_all_topics, write_config_file


def get_plain_architecture(version):
    """Return the paper's architecture for the settings of `version`: the baseline of speeds."""
    metadata = version.metadata
    context = metadata.context if version.network == "card" else 96
    return Architecture(channels=len(metadata.channels), context=context, horizon=metadata.horizon)


def measure_worker_rates(fleet, row_count):
    """Return rows per CPU second and per wall-clock second. The worker's state stays in Kafka."""
    worker = fleet.create_warm_worker()
    configure_gc()
    retain_freed_memory()
    try:
        process_rows(worker, fleet.send_steps(max(row_count // 10 // fleet.device_count, 1)))
        sent_count = fleet.send_steps(max(row_count // fleet.device_count, 1))
        start_time = time.monotonic()
        cpu_seconds = process_rows(worker, sent_count)
        return sent_count / cpu_seconds, sent_count / (time.monotonic() - start_time)
    finally:
        worker.close()


def _create_scores_consumer(fleet):
    """Return a consumer that is positioned at the end of the scores topic."""
    topic = f"{fleet.config.name}.scores"
    partition_count = prepare_all_topics(fleet.config).partitions[topic]
    partitions = [TopicPartition(topic, index) for index in range(partition_count)]
    consumer = create_consumer(fleet.config)
    consumer.assign(partitions)
    for partition, end_offset in consumer.end_offsets(partitions).items():
        consumer.seek(partition, end_offset)
    return consumer


def _measure_latencies(fleet, consumer, rows_per_second, seconds):
    """Send rows at a constant rate for `seconds`, and return each row's latency in seconds."""
    step_count = max(round(rows_per_second * seconds / fleet.device_count), 1)
    keys, values = fleet.generate_messages(step_count)
    row_ids = [_get_row_id(value) for value in values]
    send_times, received = [], []

    def send_rows():
        with create_producer(fleet.config, linger_ms=5) as producer:
            producer.partitions_for(fleet.topic)
            start_time = time.monotonic()
            for index, (key, value) in enumerate(zip(keys, values, strict=True)):
                if (delay := start_time + index / rows_per_second - time.monotonic()) > 0.002:
                    time.sleep(delay)
                send_times.append(time.monotonic())
                producer.send(fleet.topic, value, key)

    threading.Thread(target=send_rows).start()
    while len(received) < len(row_ids):
        batches, now = consumer.poll(100).values(), time.monotonic()
        received += [(record.value, now) for records in batches for record in records]
    receive_times = {_get_row_id(value): receive_time for value, receive_time in received}
    return np.array([receive_times[row_id] for row_id in row_ids]) - send_times


def _get_row_id(value):
    message = json.loads(value)
    return message["device"], message["time"]


def _trigger_fine_tuning(fleet):
    """Send the trainer a longer history than the workers have processed."""
    frame = fleet.generate_frame(-3000, 0, fleet.prototype_count)
    rows = TrainingRows(
        frame["device"].to_numpy(),
        frame["time"].to_numpy(),
        frame.select(fleet.config.channel_names).to_numpy(),
        np.ones(len(frame), bool),
    )
    topics = prepare_all_topics(fleet.config)
    messages = TrainingRowsCodec(fleet.config, topics).encode_rows(rows, fleet.prototype_count)
    commit_messages(fleet.config, topics, messages)


def _get_cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / 100


def _report_latency(fleet, directory, rows_per_second, seconds, learning_enabled):
    arguments = ["run", write_config_file(fleet.config, directory)]
    if learning_enabled:
        arguments += ["--set", "learning.enabled=true", "--set", "learning.effort=100"]
        _trigger_fine_tuning(fleet)
    with _create_scores_consumer(fleet) as consumer:
        pending_count, start_time = fleet.send_steps(1), time.monotonic()
        with CliProcess(directory / "log", *arguments) as worker:
            while not (records := consumer.poll(20)):
                assert worker.poll() is None, worker.log_file.read_text()
            print(f"start to first score       {time.monotonic() - start_time:8.1f} s")
            while pending_count := pending_count - sum(map(len, records.values())):
                records = consumer.poll(100)
            trainer_pid = (
                learning_enabled
                and wait_until(lambda: worker.find_log_entries("trainer is now active"))[0]["pid"]
            )
            _measure_latencies(fleet, consumer, rows_per_second, seconds)
            start_cpu_seconds = _get_cpu_seconds(trainer_pid) if trainer_pid else 0
            latencies = _measure_latencies(fleet, consumer, rows_per_second, seconds)
            p50_ms, p99_ms = 1000 * np.quantile(latencies, [0.5, 0.99])
            line = (
                f"latency at {rows_per_second:6,.0f} rows/s   "
                f"p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms"
            )
            if trainer_pid:
                utilization = (_get_cpu_seconds(trainer_pid) - start_cpu_seconds) / seconds
                line += f", trainer on {utilization:.0%} of a core"
            print(line)
            worker.terminate()
            worker.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--channels", type=int, default=7)
    parser.add_argument("--context", type=int, default=96)
    parser.add_argument("--horizon", type=int, default=96)
    parser.add_argument("--rows", type=int, help="rows to measure; default: about 350,000 readings")
    parser.add_argument("--seconds", type=float, default=15, help="duration of each latency run")
    parser.add_argument("--learning", action="store_true", help="also write the trainer's rows")
    parser.add_argument("--rate-only", action="store_true")
    options = parser.parse_args()
    limit_to_one_thread()
    default_row_count = 350_000 * 96 // (max(options.channels, 7) * max(options.context, 96))
    with tempfile.TemporaryDirectory() as directory, Broker(directory, heap_size="1g") as broker:
        fleet = BenchmarkFleet(
            broker, options.devices, options.channels, options.context, options.horizon,
            learning={"enabled": options.learning},
        )  # fmt: skip
        cpu_rate, wall_clock_rate = measure_worker_rates(fleet, options.rows or default_row_count)
        plain_rate = measure_plain_rate(get_plain_architecture(fleet.version))
        print(f"plain CARD, bare forward   {plain_rate:8,.0f} windows/s")
        print(
            f"Kafka to Kafka             {cpu_rate:8,.0f} rows/s, {1e6 / cpu_rate:.0f} µs per row, "
            f"{cpu_rate / plain_rate:.2f}x the plain rate; {wall_clock_rate:,.0f} by wall clock"
        )
        for learning_enabled in () if options.rate_only else (False, True):
            _report_latency(
                fleet, Path(directory), wall_clock_rate / 2, options.seconds, learning_enabled
            )


if __name__ == "__main__":
    main()
