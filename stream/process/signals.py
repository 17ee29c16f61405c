"""Graceful shutdown on SIGTERM and SIGINT."""

import logging
import os
import signal
import threading

#: A process that takes longer to stop is terminated. Committed data is not affected.
SHUTDOWN_TIMEOUT_SECONDS = 10


def stop_on_signals(shutdown_timeout_seconds: float = SHUTDOWN_TIMEOUT_SECONDS) -> threading.Event:
    """Return an event that SIGTERM and SIGINT set.

    The process exits at most `shutdown_timeout_seconds` after the event is set.
    """
    stop_event = threading.Event()

    def enforce_timeout() -> None:
        stop_event.wait()
        threading.Event().wait(shutdown_timeout_seconds)
        logging.getLogger(__name__).warning(
            "Shutdown timed out after %g s. Exiting without finishing the current work.",
            shutdown_timeout_seconds,
        )
        os._exit(0)

    threading.Thread(target=enforce_timeout, name="shutdown", daemon=True).start()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        # The interrupted thread may hold the event's lock, so another thread sets the event.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    return stop_event
