"""Limits on the thread pools of torch and BLAS.

The networks are too small to gain from threads, so work is distributed over processes instead.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


@cache
def _get_controller() -> ThreadpoolController:
    """Return the native pools. Finding them scans all loaded libraries, which is slow."""
    return ThreadpoolController()


def limit_to_one_thread() -> AbstractContextManager[object]:
    """Limit all pools to one thread. Return a context manager that restores the native pools."""
    torch.set_num_threads(1)
    limiter: AbstractContextManager[object] = _get_controller().limit(limits=1)
    return limiter


@contextmanager
def temporarily_limit_threads() -> Iterator[None]:
    """Limit all pools to one thread, and restore the caller's settings on exit."""
    thread_count = torch.get_num_threads()
    try:
        with limit_to_one_thread():
            yield
    finally:
        torch.set_num_threads(thread_count)
