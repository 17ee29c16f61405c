"""Scalar helpers shared by the detector's kernels."""

import math

from stream.jit import inner_kernel

#: Readings are clipped to this magnitude, so that they fit single precision.
MAX_VALUE = 1e30
#: Number of rows that long-lived statistics remember.
MEMORY_ROWS = 20_000.0
#: Until then, a new row has this multiple of the weight that it has in a plain mean.
_RECENCY = 1.3


@inner_kernel
def clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@inner_kernel
def select_smaller(first: float, second: float) -> float:
    """Return the argument of smaller magnitude."""
    return second if abs(second) < abs(first) else first


@inner_kernel
def wrap_angle(angle: float, period: float) -> float:
    """Return `angle` within half a `period` of zero, or unchanged if `period` is 0."""
    return angle - period * math.floor(angle / period + 0.5) if period else angle


@inner_kernel
def get_learning_rate(row_count: float) -> float:
    """Return the weight of the newest of `row_count` rows in a long-lived statistic."""
    return min(max(_RECENCY / (row_count + 1), 1 / MEMORY_ROWS), 1.0)
