"""Decoded readings, the rows that the grid aggregates them into, and input statistics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from stream.batches.base import BoolArray, ColumnBatch, FloatArray, IntArray, NameArray

#: A device's values of `input.labels`, by label name. An absent label has no entry.
Labels = dict[str, str]


@dataclass(frozen=True)
class Readings(ColumnBatch):
    """One entry per value, in order of arrival."""

    #: Index into `device_names`.
    device_index: IntArray
    time: IntArray
    channel: IntArray
    #: NaN where the message had the channel but no number for it.
    value: FloatArray
    #: Index of the message, or line of the file, that contained the value.
    source_index: IntArray
    #: Distinct, unless their `device_labels` differ. Some may have no reading in this batch.
    device_names: Sequence[str]
    #: For a naive time that is ambiguous at the end of daylight saving time, the milliseconds from
    #: its first instant to its second. Otherwise 0.
    fold: IntArray | None = None
    #: One entry for each of `device_names`, or None if the input has no labels.
    device_labels: Sequence[Labels] | None = None

    def merge_duplicate_devices(self) -> Self:
        """Return the readings with distinct `device_names`, each with its last label values."""
        if self.device_labels is None or len(set(self.device_names)) == len(self.device_names):
            return self
        last_reading = np.full(len(self.device_names), -1)
        np.maximum.at(last_reading, self.device_index, np.arange(len(self)))
        labels: dict[str, Labels] = {name: {} for name in self.device_names}
        for index in np.argsort(last_reading)[np.count_nonzero(last_reading < 0) :].tolist():
            labels[self.device_names[index]] |= self.device_labels[index]
        index_by_name = {name: index for index, name in enumerate(labels)}
        new_index = np.array([index_by_name[name] for name in self.device_names], np.int64)
        return replace(
            self,
            device_index=new_index[self.device_index],
            device_names=list(labels),
            device_labels=list(labels.values()),
        )

    @classmethod
    def from_table(
        cls, device_names: Sequence[str], device_index: IntArray, time: IntArray, values: FloatArray
    ) -> Self:
        """Return one reading for each cell of `values` [line, channel] that is not NaN."""
        line, channel = np.nonzero(~np.isnan(values))
        return cls(
            device_index[line].astype(np.int64), time[line], channel.copy(), values[line, channel],
            line.copy(), device_names,
        )  # fmt: skip


@dataclass(frozen=True)
class Rows(ColumnBatch):
    """Closed steps that had a reading. The times of one device's rows strictly increase.

    Consecutive rows of a device are a whole number of steps apart. A counter's value is its rate;
    a circular channel is unwrapped, so 359 is followed by 361.
    """

    #: The device's index in the state store.
    slot: IntArray
    device: NameArray
    time: IntArray
    #: [row, channel]
    values: FloatArray
    #: [row, channel]: the sensor sent a sentinel or a value outside its range.
    faulty: BoolArray


class Rejection(NamedTuple):
    """Unusable input, for the dead-letter topic."""

    #: The message's index in the batch, or -1 if it arrived in an earlier batch.
    source_index: int
    #: One of a fixed set of identifiers, so that it is safe as a metric label.
    reason: str
    detail: str = ""
    device: str | None = None


@dataclass
class InputStatistics:
    """The outcome of each reading, and the rejected messages."""

    #: By outcome: `used`, or the reason why the reading was not used.
    reading_counts: Counter[str] = field(default_factory=Counter)
    rejections: list[Rejection] = field(default_factory=list)
