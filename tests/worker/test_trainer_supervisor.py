import subprocess
import threading
from unittest.mock import Mock

from stream.config import Config
from stream.worker import trainer_supervisor


def test_restart_delay_backs_off_and_ends_once_no_training_is_needed(monkeypatch):
    exit_statuses, delays, stop_event = iter([1] * 7 + [0]), [], threading.Event()

    def start_exited_process(config):
        process = subprocess.Popen(["sh", "-c", f"exit {next(exit_statuses)}"])
        process.wait()
        return process

    monkeypatch.setattr(trainer_supervisor, "_start_trainer_process", start_exited_process)
    stop_event.wait = lambda timeout: delays.append(timeout)
    config, monitor = Config.from_settings({"learning": {"enabled": False}}), Mock(has_network=True)
    trainer_supervisor._run_restart_loop(config, monitor, stop_event)
    assert delays == [2, 4, 8, 16, 32, 60, 60, 5]
    assert monitor.record_trainer_failure.call_count == 7
