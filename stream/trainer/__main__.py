"""The trainer as a worker's child process: low priority, one thread, and exit with the worker."""

import json
import logging
import os
import sys
import threading

from stream.config import Config
from stream.errors import UserError
from stream.process.log_setup import configure_logging
from stream.process.signals import SHUTDOWN_TIMEOUT_SECONDS, stop_on_signals
from stream.trainer.leader_election import run_trainer

_NICENESS = 10


def main() -> None:
    os.nice(_NICENESS)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    configure_logging("trainer")
    stop_event = stop_on_signals(SHUTDOWN_TIMEOUT_SECONDS / 2)
    config = Config.from_settings(json.loads(sys.stdin.readline()))

    def stop_when_stdin_closes() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop_event.set()

    threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    try:
        run_trainer(config, stop_event, is_standalone=False)
    except UserError as error:
        logging.getLogger("stream.trainer").error("%s", error)
        sys.exit(2)


main()
