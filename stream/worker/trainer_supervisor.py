"""Runs a trainer as a child process of the worker, and restarts it when it exits."""

import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import SecretStr
from tenacity import Retrying, retry_if_result, sleep_using_event, wait_exponential

from stream.config import Config
from stream.monitor import Monitor

_logger = logging.getLogger(__name__)

#: After a clean exit, the time for the worker to stop too or to load the trainer's last version.
_CLEAN_EXIT_DELAY_SECONDS = 5
#: A trainer that ran for longer than the maximum backoff restarts after the minimum.
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1, 60


@contextmanager
def supervise_trainer(config: Config, monitor: Monitor) -> Iterator[None]:
    """Keep a trainer process running for the duration of the context."""
    stop_event = threading.Event()
    thread = threading.Thread(
        target=_run_restart_loop, args=(config, monitor, stop_event), name="trainer", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _run_restart_loop(config: Config, monitor: Monitor, stop_event: threading.Event) -> None:
    retrying = Retrying(
        retry=retry_if_result(lambda outcome: outcome == "failed_early"),
        wait=wait_exponential(2 * _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS),
        sleep=sleep_using_event(stop_event),
    )
    is_learning = any(group.learning.enabled for group in config.resolve_groups().values())
    while not stop_event.is_set():
        has_failed = retrying(_run_trainer_process, config, monitor, stop_event) == "failed"
        stop_event.wait(_MIN_BACKOFF_SECONDS if has_failed else _CLEAN_EXIT_DELAY_SECONDS)
        if not has_failed and monitor.has_network and not is_learning:
            return


def _run_trainer_process(
    config: Config, monitor: Monitor, stop_event: threading.Event
) -> Literal["stopped", "failed", "failed_early"]:
    """Run one trainer process until it exits or `stop_event` is set, and return the outcome."""
    if stop_event.is_set():
        return "stopped"
    deadline = time.monotonic() + _MAX_BACKOFF_SECONDS
    # The trainer stops when its stdin closes: at the end of this block, or when the worker dies.
    with _start_trainer_process(config) as process:
        while process.poll() is None and not stop_event.wait(0.2):
            pass
    # Status 0: the trainer received a stop signal, or published the only version required.
    if process.returncode == 0 or stop_event.is_set():
        return "stopped"
    monitor.record_trainer_failure()
    _logger.warning("The trainer exited with status %d and will restart.", process.returncode)
    return "failed" if time.monotonic() > deadline else "failed_early"


def _start_trainer_process(config: Config) -> subprocess.Popen[bytes]:
    """Start a trainer. It reads `config` from a pipe, which hides secrets from other users."""
    settings = json.dumps(
        config.get_explicit_settings(),
        default=lambda value: (
            value.get_secret_value() if isinstance(value, SecretStr) else str(value)
        ),
    )
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "stream.trainer"], stdin=subprocess.PIPE, bufsize=0
    )
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.write(settings.encode() + b"\n")
    return process
