"""Garbage collector and heap settings."""

import atexit
import ctypes
import gc

#: Parameter numbers from glibc's `malloc.h`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_HEAP_BLOCK_BYTES, _MAX_RETAINED_BYTES = 2**25, 2**28


def configure_gc() -> None:
    """Make garbage collection infrequent: a batch allocates many objects but few cycles."""
    gc.freeze()
    # Some extension modules report frozen objects as leaks at exit.
    atexit.register(gc.unfreeze)
    gc.set_threshold(10_000)


def retain_freed_memory() -> None:
    """Make glibc reuse a batch's large buffers, instead of mapping new pages for each batch."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)


def trim_heap() -> None:
    """Free buffers held by reference cycles, and return free pages to the operating system."""
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
