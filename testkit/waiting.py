"""Polling for conditions that another thread or process makes true."""

import time
from contextlib import suppress


def wait_until(condition, timeout_seconds=90, *, ignored_errors=()):
    """Return the first truthy result of `condition()`, or raise `AssertionError` on timeout.

    An exception of a type in `ignored_errors` counts as a falsy result.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(*ignored_errors):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"The condition is false after {timeout_seconds} s."
        time.sleep(0.1)
