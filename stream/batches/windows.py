"""The context windows that forecasters take as input."""

from typing import NamedTuple

from stream.batches.base import BoolArray, Float32Array, FloatArray, IntArray

#: Window values are clipped to this magnitude, so that their squares fit in float32.
MAX_WINDOW_MAGNITUDE = 1e18


class Windows(NamedTuple):
    """Windows [window, channel, row] end at their row, are relative to `level`, and NaN in gaps."""

    #: [row, channel]: the newest value, or NaN if the long window contains none.
    level: FloatArray
    #: [row]: whether a forecast is published at the row.
    forecast_due: BoolArray
    #: One window for each row with `forecast_due`.
    long: Float32Array
    #: For each long window, the number of steps since its device's first row.
    elapsed_steps: IntArray
