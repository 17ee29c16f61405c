"""The wall clock and an interval timer."""

import time
from datetime import UTC, datetime


def get_wall_clock_ms() -> int:
    """Return the time in epoch milliseconds, the unit of Kafka record timestamps."""
    return time.time_ns() // 1_000_000


def format_time(time_ms: int) -> str:
    """Return epoch milliseconds as text for a terminal or a message, in UTC."""
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


class IntervalTimer:
    """Limits an action to once per `interval_ms`. The first interval starts at construction."""

    def __init__(self, interval_ms: int) -> None:
        self._interval_seconds, self._start_time = interval_ms / 1000, time.monotonic()

    def is_due(self) -> bool:
        """Return True, and start the next interval, if the current one has elapsed."""
        now = time.monotonic()
        is_due = now - self._start_time >= self._interval_seconds
        self._start_time = now if is_due else self._start_time
        return is_due
