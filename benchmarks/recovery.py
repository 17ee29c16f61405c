"""State on a real broker, for a simulated fleet with 7 channels, context 96 and horizon 24.

python -m benchmarks.recovery restore [--devices 10000]   time and memory of a restore
python -m benchmarks.recovery restore --devices 100000 --steps 2
python -m benchmarks.recovery soak [--minutes 5]          memory and state topic size over time

Memory is read from /proc, so Linux is required.
"""

import argparse
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.fleet import BenchmarkFleet, get_resident_bytes, process_rows
from stream.kafka.admin import get_topic_settings
from stream.process.thread_limits import limit_to_one_thread
from testkit.broker import Broker
from testkit.waiting import wait_until
from testkit.workers import CliProcess, fetch_topic_bytes, invoke_cli, write_config_file

_MEGABYTE = 10**6


def _measure_startup(config, directory):
    """Return a worker's seconds from listening to ready, its memory then, and its log message."""
    with CliProcess(directory / "log", "run", write_config_file(config, directory)) as worker:
        listening, ready = (
            wait_until(lambda text=text: worker.find_log_entries(text), 600)[0]
            for text in ("the probes are at", "Assigned shards")
        )
        memory_bytes = get_resident_bytes(worker.pid)
        worker.terminate()
        worker.wait()
    duration = datetime.fromisoformat(ready["time"]) - datetime.fromisoformat(listening["time"])
    return duration.total_seconds(), memory_bytes, ready["message"]


def _run_restore_benchmark(broker, directory, options):
    fleet = BenchmarkFleet(broker, options.devices or 10_000, horizon=24)
    worker = fleet.create_warm_worker()
    for _ in range(options.steps):
        process_rows(worker, fleet.send_steps(1))
    state_bytes = worker.groups[None].store.bytes_per_device
    worker.close()
    del worker
    seconds, memory_bytes, message = _measure_startup(fleet.config, directory)
    fleet.version.save(directory / "model")
    empty_config = fleet.config.with_overrides(
        {"name": f"{fleet.config.name}-empty", "input": {"topics": ["none"]}}
    )
    invoke_cli("models", "publish", write_config_file(empty_config, directory), directory / "model")
    _, baseline_bytes, _ = _measure_startup(empty_config, directory)
    extra_bytes = (memory_bytes - baseline_bytes) / fleet.device_count
    print(f"{message}: joined and restored in {seconds:.1f} s")
    print(f"state: {state_bytes / 1000:.1f} kB per device")
    print(
        f"process: {memory_bytes / _MEGABYTE:,.0f} MB, "
        f"{extra_bytes / 1000:.1f} kB per device above an empty worker"
    )


def _run_soak_benchmark(broker, directory, options):
    learning = {"enabled": True, "every": 100, "effort": 0.2, "memory": "8MiB"}
    fleet = BenchmarkFleet(broker, options.devices or 200, horizon=24, learning=learning)
    config, state_topic = fleet.config, f"{fleet.config.name}.state"
    # Short segments, so that compaction reaches its steady state in minutes instead of hours.
    overrides = {"segment.ms": 10_000, "delete.retention.ms": 10_000}
    broker.create_topic(state_topic, 6, **get_topic_settings(config, "state") | overrides)
    fleet.create_warm_worker().close()
    with (
        CliProcess(directory / "log", "run", write_config_file(config, directory)) as worker,
        broker.create_admin_client() as admin,
    ):
        trainer_entry, *_ = wait_until(
            lambda: worker.find_log_entries("trainer is now active"), 300
        )
        print("   rows  worker MB  trainer MB  state topic MB  versions")
        for _ in range(round(options.minutes * 3)):
            for _ in range(20):
                deadline = time.monotonic() + 1
                fleet.send_steps(max(options.rate // fleet.device_count, 1))
                time.sleep(max(deadline - time.monotonic(), 0))
            sizes = (
                get_resident_bytes(worker.pid),
                get_resident_bytes(trainer_entry["pid"]),
                fetch_topic_bytes(admin, state_topic),
            )
            columns = "".join(f"{size / _MEGABYTE:12.0f}" for size in sizes)
            version_count = len(worker.find_log_entries("Serving model"))
            print(
                f"{fleet.next_step * fleet.device_count:7}{columns}{version_count:12}", flush=True
            )
        worker.terminate()
        worker.wait()


def main():
    benchmarks = {"restore": _run_restore_benchmark, "soak": _run_soak_benchmark}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=benchmarks, nargs="?", default="restore")
    parser.add_argument("--devices", type=int)
    parser.add_argument("--steps", type=int, default=20, help="rows per device before the restore")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--rate", type=int, default=1000, help="rows per second in the soak test")
    options = parser.parse_args()
    limit_to_one_thread()
    with tempfile.TemporaryDirectory() as directory, Broker(directory, heap_size="1g") as broker:
        benchmarks[options.benchmark](broker, Path(directory), options)


if __name__ == "__main__":
    main()
