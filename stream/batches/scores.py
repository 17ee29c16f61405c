"""Anomaly scores, one per row."""

from dataclasses import dataclass
from enum import IntEnum

from stream.batches.base import BoolArray, ColumnBatch, Float32Array, FloatArray, IntArray

#: A row is anomalous if its score is at least this.
ANOMALY_THRESHOLD = 1.0
#: The maximum number of channels to which a score is attributed.
TOP_CHANNEL_COUNT = 3


class ScoreStatus(IntEnum):
    """Whether a row was scored, and if not, why. Outputs contain the name in lower case."""

    OK = 0
    WARMING_UP = 1
    OFF = 2
    SETTLING = 3
    MUTED = 4
    #: Every channel that could be scored was missing or faulty.
    NO_DATA = 5


@dataclass(frozen=True)
class Scores(ColumnBatch):
    """The score of each row, with its attribution to channels."""

    #: Anomalous from `ANOMALY_THRESHOLD` up; NaN if the row cannot be scored.
    score: Float32Array
    #: CARD's masked reconstruction error alone, on the same scale; NaN with no network.
    reconstruction: Float32Array
    #: A `ScoreStatus`.
    status: IntArray
    #: The number of rows on which the device's threshold is calibrated.
    history: IntArray
    #: The device's warm-up progress, from 0 to 1.
    progress: Float32Array
    #: [row, TOP_CHANNEL_COUNT]: channel indices by descending `share`, padded with -1.
    channel: IntArray
    #: [row, TOP_CHANNEL_COUNT]
    share: Float32Array
    #: [row, TOP_CHANNEL_COUNT], in the user's units.
    actual: FloatArray
    #: [row, TOP_CHANNEL_COUNT], in the user's units.
    expected: FloatArray
    #: [row, TOP_CHANNEL_COUNT]: the normal range around `expected`.
    lower: FloatArray
    upper: FloatArray
    #: Models may train on the row: the machine is running and has no transient fault.
    learnable: BoolArray
    #: The row is part of an open anomaly incident.
    in_incident: BoolArray
    #: [row, channel]: every channel's expected value, unwrapped like `Rows.values`, and the half
    #: width of its normal range. NaN for inputs, and where they are not known.
    channel_expected: FloatArray
    channel_tolerance: FloatArray
