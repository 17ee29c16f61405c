"""Readings that the grid could not use as they were sent."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from stream.batches.base import ColumnBatch, IntArray


class FaultCause(IntEnum):
    """The codes are stored. All but the first are time faults, from least to most specific."""

    NOT_A_NUMBER = 0
    STALLED_CLOCK = 1
    LATE = 2
    TIME_OUTLIER = 3
    #: A row was scored, but at a time that differs from its timestamps.
    SHIFTED_CLOCK = 4


@dataclass(frozen=True)
class InputFaults(ColumnBatch):
    """One entry per affected reading, in order of occurrence."""

    slot: IntArray
    #: -1 for `STALLED_CLOCK` and `SHIFTED_CLOCK`, which apply to the whole device.
    channel: IntArray
    #: A `FaultCause`.
    cause: IntArray
    #: The timestamp that the device sent.
    time: IntArray
    #: The number of rows that the same call of the grid closed before the fault.
    preceding_row_count: IntArray

    @classmethod
    def create_empty(cls) -> Self:
        return cls(*np.empty((5, 0), np.int64))
