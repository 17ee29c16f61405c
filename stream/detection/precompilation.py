"""Compiles the detector's kernel in a second process, since numba compiles on one thread."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from stream.batches.readings import Rows
from stream.config import Config
from stream.detection.detector import AnomalyDetector
from stream.state.store import StateStore


@contextmanager
def precompile_detector() -> Iterator[None]:
    """Fill the kernel cache while the enclosed code compiles the stages before the detector."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    ) as process:
        try:
            yield
        finally:
            process.terminate()


def _score_one_row() -> None:
    """The kernel has one signature for every config."""
    config, values = Config.from_settings({"step": "1m", "channels": ["x"]}), np.zeros((1, 1))
    store = StateStore(config)
    detector, slots = AnomalyDetector(config, store), store.admit_devices(["device"])
    rows = Rows(slots, store.device_names[slots], np.zeros(1, np.int64), values, values > 0)
    detector.score_rows(rows)


if __name__ == "__main__":
    _score_one_row()
