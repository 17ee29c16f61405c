"""Runs workers in threads or processes, with input from a simulated fleet."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml
from click.testing import CliRunner

from stream.cli import main
from stream.cli.commands import sensorcast
from stream.clock import get_wall_clock_ms
from stream.kafka.admin import ALL_TOPIC_KINDS, prepare_topics
from stream.kafka.clients import create_admin_client
from stream.monitor import Monitor
from stream.sources.simulator import PumpSimulator, SimulatedFault
from stream.worker.loop import Worker
from testkit.waiting import wait_until

SMALL_SETTINGS = {
    "model": {"context": 32, "compile": False},
    "forecast": {"horizon": 8, "lookback": 64},
    "learning": {"enabled": False, "effort": 0.02},
    "grid": {"close_when_complete": True},
    "kafka": {"partitions": 3, "session_timeout": "6s"},
    "http": {"port": 0},
}
#: The steps during which the second pump of `make_pump_fleet` has a bearing fault.
FAULT_STEPS = range(330, 360)
#: Pipelines in one process share their networks, which are not thread-safe.
_SCORING_LOCK = threading.Lock()


def make_pump_fleet(pump_count=6):
    fault = SimulatedFault("bearing", 1, FAULT_STEPS.start, len(FAULT_STEPS))
    return PumpSimulator(pump_count, faults=[fault])


def prepare_config(broker, fleet, partition_count=3, **settings):
    """Return a config for `fleet`, after creating its input topics."""
    config = broker.make_config(**SMALL_SETTINGS)
    config = config.with_overrides(fleet.get_settings()).with_overrides(settings)
    for topic in config.input.topics:
        broker.create_topic(topic, partition_count)
    return config


def send_fleet_rows(broker, config, fleet, start_step, end_step):
    keys, values = fleet.generate_messages(start_step, end_step)
    broker.send_messages(config.input.topics[0], zip(keys, values, strict=True))


def prepare_all_topics(config):
    with create_admin_client(config) as admin:
        return prepare_topics(admin, config, ALL_TOPIC_KINDS)


def fetch_topic_bytes(admin, topic):
    """Return the size of `topic` on the broker's disk."""
    (broker,) = admin.describe_log_dirs()
    entries = [entry for directory in broker["log_dirs"] for entry in directory["topics"]]
    (partitions,) = (entry["partitions"] for entry in entries if entry["name"] == topic)
    return sum(partition["partition_size"] for partition in partitions)


class InspectableWorker(Worker):
    @property
    def pipeline(self):
        """The pipeline of a config without `groups`."""
        return self.groups[None].pipeline


def create_worker(config, version=None, history=None):
    """With `groups`, `version` and `history` are dicts by group."""
    versions, histories = (
        (value or {}) if config.groups else {None: value} for value in (version, history)
    )
    monitor = Monitor(config, get_wall_clock_ms)
    return InspectableWorker(config, prepare_all_topics(config), monitor, versions, histories)


def run_worker_to_end(config, version=None, history=None):
    """Run a worker to the end of the input, and return it."""
    worker = create_worker(config, version, history)
    worker.run(stop_at_end=True)
    return worker


def _call_with_lock(function, *arguments, **keywords):
    with _SCORING_LOCK:
        return function(*arguments, **keywords)


@contextmanager
def run_worker_in_thread(config, version=None):
    """Yield a running worker once it is ready. On exit, stop it and raise its error, if any."""
    worker, errors = create_worker(config, version), []
    for group in worker.groups.values():
        group.pipeline.score_rows = partial(_call_with_lock, group.pipeline.score_rows)

    def run_worker():
        try:
            worker.run()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run_worker, daemon=True)
    thread.start()
    try:
        wait_until(lambda: worker.is_ready or errors)
        yield worker
    finally:
        worker.stop_event.set()
        thread.join(60)
        if errors:
            raise errors[0]


def read_outputs(broker, config, kinds=("scores", "forecasts", "alerts")):
    """Return the committed output messages in order, by topic kind and device."""
    outputs = {}
    for kind in kinds:
        for message in broker.read_json(f"{config.name}.{kind}"):
            outputs.setdefault((kind, message["device"]), []).append(message)
    return outputs


def assert_outputs_equal(actual_outputs, expected_outputs):
    assert actual_outputs.keys() == expected_outputs.keys()
    for key, expected_messages in expected_outputs.items():
        pairs = zip(actual_outputs[key], expected_messages, strict=False)
        for index, (actual, expected) in enumerate(pairs):
            assert actual == expected, (
                f"Message {index} of {key} is\n{actual}\nexpected\n{expected}"
            )
        assert len(actual_outputs[key]) == len(expected_messages), key


def write_config_file(config, directory):
    """Write `config` as YAML in `directory`, and return the file's path."""
    path = Path(directory) / f"{config.name}.yaml"
    path.write_text(
        yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    )
    return path


class _LoggedProcess:
    """A mixin for a process that writes JSON lines to `log_file`. Leaving the context kills it."""

    def read_log_entries(self):
        lines = self.log_file.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line[:1] == "{" and line[-1:] == "\n"]

    def find_log_entries(self, text):
        """Return the entries whose message contains `text`. Fail if none does after the exit."""
        entries = [entry for entry in self.read_log_entries() if text in entry["message"]]
        assert entries or self.poll() is None, self.log_file.read_text()[-3000:]
        return entries

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()


class CliProcess(_LoggedProcess, subprocess.Popen):
    """The `sensorcast` command in a subprocess."""

    def __init__(self, log_file, *arguments):
        self.log_file = Path(log_file)
        with self.log_file.open("wb") as output:
            command = [sys.executable, "-m", "stream", *map(str, arguments)]
            super().__init__(command, stdout=output, stderr=output)


class ForkedCliProcess(_LoggedProcess):
    """Like `CliProcess`, but started by a fork server that has done the slow imports."""

    def __init__(self, log_file, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "stream.worker.main", "river.drift"])
        self.log_file = Path(log_file)
        self.log_file.write_text("")
        self._process = context.Process(target=_run_cli, args=(log_file, arguments), daemon=True)
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode


def _run_cli(log_file, arguments):
    with open(log_file, "ab") as output:
        os.dup2(output.fileno(), sys.stderr.fileno())
    sys.argv = ["sensorcast", *map(str, arguments)]
    main()


def invoke_cli(*arguments):
    """Run a `sensorcast` command in this process, and return its output."""
    result = CliRunner().invoke(sensorcast, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
