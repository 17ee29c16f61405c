"""Tracks devices whose messages are rejected before they reach the device's stored state."""

from collections.abc import Iterable
from itertools import islice

from stream.batches.readings import Rejection
from stream.config.base import MINUTE

#: Persistent rejections for these reasons open a `time_fault` incident instead.
_TIME_FAULT_REASONS = ("late", "wild_time")
#: Fewer rejections indicate an isolated bad message or a single-use id.
_MIN_REJECTION_COUNT = 3
_TIMEOUT_STEPS, _MIN_TIMEOUT_MS = 10, 5 * MINUTE
_MAX_TRACKED_COUNT, _MAX_SERIES_COUNT = 50_000, 250


class RejectedDeviceTracker:
    """Counts rejections by device and reason. Every `now` is wall-clock time in milliseconds."""

    def __init__(self, step_ms: int) -> None:
        self._timeout_ms = max(_TIMEOUT_STEPS * step_ms, _MIN_TIMEOUT_MS)
        #: By device and reason, in order of first rejection: the count and the last time.
        self._entries: dict[tuple[str, str], tuple[int, int]] = {}

    def record_rejections(self, rejections: Iterable[Rejection], now: int) -> None:
        for rejection in rejections:
            if rejection.device is not None and rejection.reason not in _TIME_FAULT_REASONS:
                key = rejection.device, rejection.reason
                count, last_time = self._entries.get(key, (0, now))
                self._entries[key] = (count + 1 if now - last_time < self._timeout_ms else 1), now
        if len(self._entries) > _MAX_TRACKED_COUNT:
            # Single-use ids are dropped first. The sort is stable, so exported series stay.
            entries = sorted(self._entries.items(), key=lambda item: not self._is_due(item[1], now))
            self._entries = dict(entries[: _MAX_TRACKED_COUNT // 2])

    def list_rejected_devices(self, now: int) -> list[tuple[str, str, int]]:
        """Return the device, reason and count of up to `_MAX_SERIES_COUNT` ongoing rejections."""
        due = ((*key, entry[0]) for key, entry in self._entries.items() if self._is_due(entry, now))
        return list(islice(due, _MAX_SERIES_COUNT))

    def _is_due(self, entry: tuple[int, int], now: int) -> bool:
        count, last_time = entry
        return count >= _MIN_REJECTION_COUNT and now - last_time < self._timeout_ms
