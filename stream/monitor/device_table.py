"""Summary statistics of every device, for counting and ranking."""

from collections.abc import Collection, Iterable

import numpy as np

from stream.batches.base import IntArray
from stream.batches.readings import Labels
from stream.batches.results import ScoredBatch
from stream.batches.scores import ScoreStatus
from stream.state.slot_allocator import SlotAllocator

#: `score`, `progress`, `status` and `last_time` are those of the device's latest row.
_STATISTICS_DTYPE = np.dtype(
    [("score", "f4"), ("peak_score", "f4"), ("progress", "f4"), ("status", "i1"),
     ("is_occupied", "?"), ("last_time", "i8"), ("first_time", "i8"), ("row_count", "i8"),
     ("error_sum", "f4"), ("error_count", "f4"), ("forecast_error", "f4")],
    align=True,
)  # fmt: skip
#: By status code. A device's status is that of its latest row, or `silent`.
DEVICE_STATUS_NAMES = (*(status.name.lower() for status in ScoreStatus), "silent")
_SILENT_STATUS = len(ScoreStatus)
#: `forecast_error` decays by this factor per row, and is 0 until it has this many errors.
_ERROR_DECAY, _MIN_ERROR_COUNT = np.float32(1 - 1 / 500), 20
#: In standard deviations. Without a limit, one corrupt reading would rank a device first for days.
_MAX_SCALED_ERROR = 20


def grow_array(array: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of `array` with its first axis zero-padded to `length`."""
    return np.concatenate(
        [array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)], dtype=array.dtype
    )


class DeviceTable(SlotAllocator):
    """One statistics record per device.

    The table allocates its own slots, because a rebalance reassigns those of the state store.
    """

    def __init__(self) -> None:
        super().__init__()
        #: By slot.
        self.device_statistics = np.empty(0, _STATISTICS_DTYPE)
        #: By slot: `Labels`, or None if they are unknown.
        self.device_labels = np.empty(0, object)

    def observe_batch(self, batch: ScoredBatch) -> IntArray:
        """Update the statistics, admitting unknown devices. Return the slot of each row."""
        rows, scores = batch.rows, batch.scores
        slots = self.find_slots(rows.device)
        if (is_new := slots < 0).any():
            self.admit_devices(dict.fromkeys(rows.device[is_new]))
            slots[is_new] = self.find_slots(rows.device[is_new])
        if len(batch.labels):
            self.device_labels[slots] = batch.labels
        statistics = self.device_statistics
        statistics["score"][slots] = scores.score
        statistics["progress"][slots] = scores.progress
        statistics["status"][slots] = scores.status
        statistics["last_time"][slots] = rows.time
        np.fmax.at(statistics["peak_score"], slots, scores.score)
        np.minimum.at(statistics["first_time"], slots, rows.time)
        np.add.at(statistics["row_count"], slots, 1)
        return slots

    def update_forecast_errors(self, batch: ScoredBatch, slots: IntArray) -> None:
        """Update `forecast_error`: the recent mean absolute error at lead 1, in deviations."""
        aligned, statistics = batch.aligned_forecasts, self.device_statistics
        with np.errstate(all="ignore"):
            errors = np.abs(batch.rows.values - aligned.forecast[:, 0]) / aligned.scale
        is_known = ~np.isnan(errors)
        errors = np.fmin(errors, _MAX_SCALED_ERROR) * is_known
        for field, summands in (("error_sum", errors), ("error_count", is_known)):
            np.multiply.at(statistics[field], slots, _ERROR_DECAY)
            np.add.at(statistics[field], slots, summands.sum(1, np.float32))
        counts = statistics["error_count"][slots]
        statistics["forecast_error"][slots] = statistics["error_sum"][slots] / np.where(
            counts >= _MIN_ERROR_COUNT, counts, np.inf
        )

    def admit_devices(self, devices: Iterable[str]) -> None:
        """Add the unknown ones of the distinct `devices`, with status `no_data`."""
        new_devices = [device for device in devices if device not in self]
        if len(new_devices) > self.free_count:
            self.grow_to(max(2 * self.size, len(self) + len(new_devices)))
            self.device_statistics = grow_array(self.device_statistics, self.size)
            self.device_labels = grow_array(self.device_labels, self.size)
        initial = np.zeros((), _STATISTICS_DTYPE)
        initial["is_occupied"], initial["score"], initial["peak_score"] = True, np.nan, np.nan
        initial["status"], initial["first_time"] = ScoreStatus.NO_DATA, np.iinfo(np.int64).max
        slots = self.allocate_slots(new_devices)
        self.device_statistics[slots], self.device_labels[slots] = initial, None

    def get_labels(self, device: str) -> Labels:
        """Return the latest labels of `device`. An unknown device has none."""
        return (device in self and self.device_labels[self[device]]) or {}

    def release_devices(self, devices: Iterable[str]) -> IntArray:
        slots = super().release_devices(devices)
        self.device_statistics["is_occupied"][slots] = False
        return slots

    def mark_silent(self, devices: Collection[str]) -> None:
        """Give the known `devices` status `silent` and no score or error, until their next row."""
        statistics, slots = self.device_statistics, self.find_known_slots(devices)
        statistics["status"][slots], statistics["score"][slots] = _SILENT_STATUS, np.nan
        statistics["forecast_error"][slots] = 0

    def find_known_slots(self, devices: Collection[str]) -> IntArray:
        """Return the slots of `devices`, omitting unknown devices."""
        slots = self.find_slots(devices)
        return slots[slots >= 0]

    def count_by_status(self) -> dict[str, int]:
        statuses = self.device_statistics["status"][self.device_statistics["is_occupied"]]
        counts = np.bincount(statuses, minlength=len(DEVICE_STATUS_NAMES))
        return dict(zip(DEVICE_STATUS_NAMES, counts.tolist(), strict=True))

    def get_top_slots(self, field: str, count: int, slots: IntArray | None = None) -> list[int]:
        """Return the `count` of `slots` (default: all) with the highest `field`, NaN last."""
        if slots is None:
            slots = np.flatnonzero(self.device_statistics["is_occupied"])
        sort_keys = -np.nan_to_num(self.device_statistics[field][slots], nan=-1)
        if len(slots) > count:
            top_indices = np.sort(np.argpartition(sort_keys, count)[:count])
            slots, sort_keys = slots[top_indices], sort_keys[top_indices]
        return slots[np.argsort(sort_keys, kind="stable")].tolist()
