import os
import signal
from urllib.request import urlopen

import platformdirs
import pytest

from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.monitor import Monitor
from stream.topics.cli_session import load_model_registry
from stream.worker import main
from testkit.fault_injection import FAULT_WEIGHTS, run_fault_sequence
from testkit.waiting import wait_until
from testkit.workers import (
    CliProcess,
    prepare_all_topics,
    prepare_config,
    read_outputs,
    send_fleet_rows,
    write_config_file,
)

pytestmark = pytest.mark.service


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_first_model_is_trained_after_trainer_is_killed(broker, fleet, tmp_path):
    config = prepare_config(
        broker, fleet, learning={"enabled": True}, kafka={"session_timeout": "3s"}
    )
    with CliProcess(tmp_path / "log", "run", write_config_file(config, tmp_path)) as worker:
        send_fleet_rows(broker, config, fleet, 0, 20)
        (listening,) = wait_until(lambda: worker.find_log_entries("the probes are at"))
        url = listening["message"].split()[-1]
        wait_until(lambda: worker.find_log_entries("of the rows required for training"), 200)
        assert urlopen(f"{url}/readyz").status == 200
        (trainer_pid,) = (entry["pid"] for entry in worker.find_log_entries("is now active"))
        assert os.getpriority(os.PRIO_PROCESS, trainer_pid) > os.getpriority(os.PRIO_PROCESS, 0)

        os.kill(trainer_pid, signal.SIGKILL)
        send_fleet_rows(broker, config, fleet, 20, 1500)
        wait_until(lambda: worker.find_log_entries("network: card"), 300)
        send_fleet_rows(broker, config, fleet, 1500, 1510)
        wait_until(lambda: len(broker.read_records(f"{config.name}.scores")) == 6 * 1510)
        metrics = urlopen(f"{url}/metrics").read().decode()
        assert f'trainer_failures_total{{pipeline="{config.name}"}} 1' in metrics

        worker.terminate()
        assert worker.wait(60) == 0
        assert "after a failure" not in worker.log_file.read_text()
        wait_until(lambda: not is_running(worker.find_log_entries("is now active")[-1]["pid"]))
    for scores in read_outputs(broker, config, ["scores"]).values():
        assert len({score["time"] for score in scores}) == len(scores) == 1510
        assert scores[0]["model"] is None and scores[-1]["model"]


def test_history_file_provides_model_and_scores_first_row(broker, fleet, tmp_path):
    config, history_file = prepare_config(broker, fleet), tmp_path / "history.csv"
    fleet.generate_frame(-400, 0).write_csv(history_file)
    send_fleet_rows(broker, config, fleet, 0, 1)
    arguments = write_config_file(config, tmp_path), "--history", history_file, "--stop-at-end"
    with CliProcess(tmp_path / "log", "run", *arguments) as worker:
        assert worker.wait() == 0, worker.log_file.read_text()
    scores = broker.read_json(f"{config.name}.scores")
    version_id = load_model_registry(config, prepare_all_topics(config)).serving_version_id
    assert [(score["status"], score["model"]) for score in scores] == [("ok", version_id)] * 6
    assert version_id and not broker.read_json(f"{config.name}.alerts")


def test_worker_runs_without_writable_home(broker, fleet, version, tmp_path, monkeypatch):
    config = prepare_config(broker, fleet, model={"compile": True})
    version.save(tmp_path / "model")
    send_fleet_rows(broker, config, fleet, 0, 40)
    # Compiling all kernels is slow, so tests/test_jit.py covers their unwritable cache.
    kernel_cache = platformdirs.user_cache_path("sensorcast") / "kernels"
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.environ.get("NUMBA_CACHE_DIR", str(kernel_cache)))
    # Not even root can create a directory under a regular file.
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "model"))
    arguments = write_config_file(config, tmp_path), "--model", tmp_path / "model", "--stop-at-end"
    with CliProcess(tmp_path / "log", "run", *arguments) as worker:
        assert worker.wait() == 0, worker.log_file.read_text()
    assert len(broker.read_records(f"{config.name}.scores")) == 40 * len(fleet.devices)


def test_injected_faults_do_not_change_outputs(broker, tmp_path):
    counts = run_fault_sequence(broker, tmp_path, [*FAULT_WEIGHTS], seed=1, learning_enabled=False)
    assert counts["scores"] > 0


def test_heartbeats_continue_during_startup(fleet, monkeypatch):
    monkeypatch.setattr(main, "_HEARTBEAT_INTERVAL_SECONDS", 0.01)
    monitor = Monitor(Config.from_settings(fleet.get_settings()), get_wall_clock_ms)
    initial_time = monitor.health.heartbeat_time
    with main._send_background_heartbeats(monitor):
        wait_until(lambda: monitor.health.heartbeat_time > initial_time, 5)
