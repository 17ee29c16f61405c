"""Terminates a process whose main loop hangs."""

import faulthandler

from stream.clock import IntervalTimer
from stream.config.base import SECOND


class Watchdog:
    """Dumps every thread's stack and exits if `reset_timer` is not called for `timeout_seconds`.

    The timer does not need the GIL, so it also fires while native code hangs.
    """

    def __init__(self, timeout_seconds: float = 600) -> None:
        self._timeout_seconds = timeout_seconds
        self._rate_limit = IntervalTimer(round(timeout_seconds * SECOND / 100))
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)

    def reset_timer(self) -> None:
        if self._rate_limit.is_due():
            faulthandler.dump_traceback_later(self._timeout_seconds, exit=True)
