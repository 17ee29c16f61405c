import json

import numpy as np
import pytest
import safetensors.numpy

from stream.config import Config
from stream.learning.learner import Learner
from stream.migrations.base import UnsupportedFormatError

CONFIG = Config.from_settings(
    {"step": "1m", "channels": ["x"], "forecast": {"horizon": 2, "lookback": 4}}
)


def encode_state(version):
    """Return simulated state with format 1's names: one tracked device and one older segment."""
    header = {"format": version, "step": 60_000, "channels": ["x"], "devices": ["pump"]}
    return safetensors.numpy.save(
        {
            "about": np.frombuffer(json.dumps(header).encode(), np.uint8),
            "time": 60_000 * np.arange(5),
            "values": np.arange(5.0)[:, None],
            "lengths": np.array([3, 2]),
            "fresh": np.array([[1, 2]]),
            "ranks": np.array([0.5]),
            "inputs": np.full((4, 4), 1.0),
            "targets": np.full((4, 2), 2.0),
            "solutions": np.full((4, 4, 2), 3, np.float32),
            "errors": np.full(5, 4.0),
            "steps": np.array([5]),
        }
    )


def test_format_1_is_restored_completely():
    learner = Learner(CONFIG)
    learner.restore_state(encode_state(1))
    arrays = safetensors.numpy.load(learner.export_state())
    assert arrays["values"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert arrays["lengths"].tolist() == [3, 2]
    assert arrays["new_row_counts"].tolist() == [[1, 2]]
    assert arrays["priorities"].tolist() == [0.5]
    assert learner._buffer.newest_time == 120_000
    names = ("gram_matrix", "cross_products", "solutions", "errors", "step_count")
    assert [arrays[f"linear.{name}"].mean() for name in names] == [1, 2, 3, 4, 5]


def test_newer_format_is_rejected():
    with pytest.raises(UnsupportedFormatError, match="Upgrade sensorcast"):
        Learner(CONFIG).restore_state(encode_state(9))
