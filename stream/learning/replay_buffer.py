"""The trainer's bounded store of rows: recent rows by device, and a reservoir of older segments."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray
from stream.batches.training import TrainingRows
from stream.config import Config
from stream.learning.json_arrays import decode_json, encode_json
from stream.models.architecture import get_max_lookback
from stream.models.dataset import Segment, WindowDataset

#: The buffer counts new rows separately for each kind of training.
Purpose = Literal["members", "networks"]
PURPOSES: tuple[Purpose, ...] = ("members", "networks")
#: Shorter segments are useless for training, and their object overhead exceeds their data.
_MIN_SEGMENT_ROWS = 32


def split_by_device(rows: TrainingRows) -> Iterator[tuple[str, Segment]]:
    """Yield each device's name and rows, with NaN in the rows that are not learnable."""
    codes: dict[str, int] = {}
    device_index = np.array([codes.setdefault(name, len(codes)) for name in rows.device.tolist()])
    values = np.where(rows.learnable[:, None], rows.values, np.nan)
    order = np.argsort(device_index, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(device_index))[:-1])
    for name, indices in zip(codes, groups, strict=True):
        # Where time goes backwards, as after a reset, the later rows replace the earlier ones.
        time = rows.time[indices]
        indices = indices[np.append(time[:-1] < np.minimum.accumulate(time[:0:-1])[::-1], True)]
        yield name, Segment(rows.time[indices], values[indices])


@dataclass
class _DeviceBuffer:
    """The recent rows of one tracked device."""

    chunks: list[Segment] = field(default_factory=list)
    row_count: int = 0
    #: The total number of usable rows received, including those no longer held.
    usable_row_count: int = 0
    #: By purpose, the number of rows received since it last consumed them.
    new_row_counts: Counter[Purpose] = field(default_factory=Counter)
    #: The replay buffer's total row count when this device last sent a row.
    last_activity: int = 0

    def merge_chunks(self) -> Segment:
        """Return all rows as one segment, which replaces the chunks."""
        if len(self.chunks) > 1:
            self.chunks = [Segment.concatenate(self.chunks)]
        return self.chunks[0]


class ReplayBuffer:
    """Half of `learning.memory` holds tracked devices, and half a reservoir of older segments.

    If not all devices fit, they are tracked in rotation.
    """

    def __init__(self, config: Config) -> None:
        self._step_ms, self._rng = config.step_ms, np.random.default_rng(config.seed)
        self._window_length = get_max_lookback(config) + config.forecast.horizon
        #: The number of rows that a device retains when older ones move to the reservoir.
        self._retained_row_count = self._window_length + 2 * config.learning.every
        #: The number of rows in each half.
        self._row_capacity = config.learning.memory // 2 // (8 * (len(config.channels) + 1))
        self.max_device_count = max(self._row_capacity // (2 * self._retained_row_count), 1)
        self.devices: dict[str, _DeviceBuffer] = {}
        #: A heap by random priority. Dropping the lowest keeps a uniform sample of all ages.
        self.reservoir: list[tuple[float, Segment]] = []
        self._reservoir_row_count = self._total_row_count = self.newest_time = 0

    def add_rows(self, rows: TrainingRows) -> None:
        if not len(rows):
            return
        self._total_row_count += len(rows)
        self.newest_time = int(rows.time.max())
        has_untracked_devices = False
        segments = list(split_by_device(rows))
        # Free capacity is assigned in random order, so that every device is eventually tracked.
        for index in self._rng.permutation(len(segments)).tolist():
            name, segment = segments[index]
            if name in self.devices or len(self.devices) < self.max_device_count:
                self._append_segment(name, segment)
            else:
                has_untracked_devices = True
        self._evict_rows(has_untracked_devices, int(np.median(rows.time)))

    def _append_segment(self, name: str, segment: Segment) -> None:
        device = self.devices.setdefault(name, _DeviceBuffer())
        if device.chunks and segment.time[0] <= device.chunks[-1].time[-1]:
            # Rows repeat when a topic is read again, or after the device was reset.
            existing = device.merge_chunks()
            device.row_count = int(np.searchsorted(existing.time, segment.time[0]))
            device.chunks = [existing.copy_rows(0, device.row_count)]
        device.chunks.append(segment)
        device.row_count += len(segment.time)
        device.usable_row_count += segment.count_usable_rows()
        device.new_row_counts.update(dict.fromkeys(PURPOSES, len(segment.time)))
        device.last_activity = self._total_row_count
        if len(device.chunks) > 64:
            device.merge_chunks()

    def _evict_rows(self, has_untracked_devices: bool, now: int) -> None:
        """Move the older rows of full devices to the reservoir, and stop tracking idle devices.

        If untracked devices are waiting, full and stale devices stop being tracked too.
        """
        retained_count = self._retained_row_count
        max_idle_rows = max(len(self.devices) * retained_count // 4, self._row_capacity // 8)
        for name, device in list(self.devices.items()):
            is_stale = device.chunks[-1].time[-1] < now - self._window_length * self._step_ms
            is_full = device.row_count >= 2 * retained_count
            is_idle = self._total_row_count - device.last_activity > max_idle_rows
            if is_idle or (has_untracked_devices and (is_stale or is_full)):
                self._add_to_reservoir(self.devices.pop(name).merge_chunks())
            elif is_full:
                segment = device.merge_chunks()
                self._add_to_reservoir(segment.copy_rows(0, self._window_length - retained_count))
                device.chunks, device.row_count = (
                    [segment.copy_rows(-retained_count)],
                    retained_count,
                )

    def _add_to_reservoir(self, segment: Segment) -> None:
        if len(segment.time) < _MIN_SEGMENT_ROWS:
            return
        max_length = max(self._row_capacity // 8, 2 * self._window_length)
        for start in range(0, len(segment.time), max_length):
            chunk = segment.copy_rows(start, start + max_length)
            heapq.heappush(self.reservoir, (self._rng.random(), chunk))
            self._reservoir_row_count += len(chunk.time)
        while self._reservoir_row_count > self._row_capacity and len(self.reservoir) > 1:
            self._reservoir_row_count -= len(heapq.heappop(self.reservoir)[1].time)

    def count_rows(self) -> int:
        return sum(device.row_count for device in self.devices.values()) + self._reservoir_row_count

    def count_usable_rows(self) -> IntArray:
        """Return the usable row count of each tracked device, then of each reservoir segment."""
        recent = [min(each.usable_row_count, each.row_count) for each in self.devices.values()]
        older = [segment.count_usable_rows() for _, segment in self.reservoir]
        return np.array(recent + older, np.int64)

    def count_new_rows(self, purpose: Purpose) -> IntArray:
        """Return, for each tracked device, the number of rows that `purpose` has not consumed."""
        counts = [
            min(each.new_row_counts[purpose], each.row_count) for each in self.devices.values()
        ]
        return np.array(counts, np.int64)

    def build_dataset(self, *, include_reservoir: bool) -> WindowDataset:
        """Return a segment for each tracked device, optionally followed by the reservoir's."""
        recent = [device.merge_chunks() for device in self.devices.values()]
        older = [segment for _, segment in self.reservoir if include_reservoir]
        return WindowDataset.from_segments(recent + older, self._step_ms)

    def consume_rows(
        self, purpose: Purpose, *, include_reservoir: bool
    ) -> tuple[WindowDataset, IntArray]:
        """Return the dataset and each segment's count of rows new to `purpose`, and reset those."""
        dataset = self.build_dataset(include_reservoir=include_reservoir)
        counts = np.pad(self.count_new_rows(purpose), (0, len(dataset.starts) - len(self.devices)))
        self.mark_consumed(purpose)
        return dataset, counts

    def mark_consumed(self, *purposes: Purpose) -> None:
        for device, purpose in product(self.devices.values(), purposes):
            device.new_row_counts[purpose] = 0

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        if not self.devices and not self.reservoir:
            return {}
        dataset = self.build_dataset(include_reservoir=True)
        return {
            "time": dataset.rows.time,
            "values": dataset.rows.values,
            "lengths": dataset.lengths,
            "new_row_counts": np.stack([self.count_new_rows(each) for each in PURPOSES], axis=1),
            "priorities": np.array([priority for priority, _ in self.reservoir]),
            "device_counters": np.array(
                [(each.usable_row_count, each.last_activity) for each in self.devices.values()]
            ),
            "counters": encode_json(
                [self._total_row_count, self.newest_time, self._rng.bit_generator.state]
            ),
        }

    def restore_arrays(self, device_names: list[str], arrays: dict[str, NDArray[Any]]) -> None:
        """Restore the result of `export_arrays`. `device_names` are the keys that `devices` had."""
        if "lengths" not in arrays:
            return
        boundaries = np.cumsum(arrays["lengths"])[:-1]
        times, values = (np.split(arrays[name], boundaries) for name in ("time", "values"))
        segments = list(map(Segment, times, values, strict=True))
        new_row_counts = arrays["new_row_counts"].tolist()
        for name, segment, counts in zip(device_names, segments, new_row_counts, strict=False):
            self._append_segment(name, segment)
            self.devices[name].new_row_counts = Counter(dict(zip(PURPOSES, counts, strict=True)))
        self.reservoir = list(
            zip(arrays["priorities"].tolist(), segments[len(device_names) :], strict=True)
        )
        self._reservoir_row_count = sum(len(segment.time) for _, segment in self.reservoir)
        self._total_row_count, self.newest_time, self._rng.bit_generator.state = decode_json(
            arrays["counters"]
        )
        counters = arrays["device_counters"].tolist()
        for device, pair in zip(self.devices.values(), counters, strict=False):
            device.usable_row_count, device.last_activity = pair
