"""The format of the trainer's state in the sample topic: its replay buffer and running sums.

The document is a mapping of named arrays. The array `about` holds a JSON header with the format
version, so it keeps that name in every version.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.migrations.base import StoredFormat, rename_keys

_V1_ARRAY_NAMES = {
    "fresh": "new_row_counts",
    "ranks": "priorities",
    "inputs": "linear.gram_matrix",
    "targets": "linear.cross_products",
    "solutions": "linear.solutions",
    "errors": "linear.errors",
    "steps": "linear.step_count",
}


def _migrate_v1(arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Rename the arrays, and add the replay buffer's counters, which version 1 did not store."""
    arrays = rename_keys(arrays, _V1_ARRAY_NAMES)
    if "lengths" in arrays:
        # Old segments follow the tracked devices' rows, and may be from a clock that ran ahead.
        recent_count = arrays["lengths"][: len(arrays["new_row_counts"])].sum()
        newest_time = int(arrays["time"][: recent_count or None].max())
        counters = [0, newest_time, np.random.default_rng(abs(newest_time)).bit_generator.state]
        arrays["counters"] = np.frombuffer(json.dumps(counters).encode(), np.uint8)
        arrays["device_counters"] = np.empty((0, 2), np.int64)
    return arrays


TRAINER_STATE: StoredFormat[dict[str, NDArray[Any]]] = StoredFormat("trainer state", [_migrate_v1])
