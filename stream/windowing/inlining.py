"""The decorator for kernels that the grid calls for every reading or row."""

from collections.abc import Callable
from typing import Any

from stream.jit import kernel


def hot_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a kernel that LLVM always inlines.

    A call copies every array descriptor of the grid's state tuples, which takes longer than the
    work of a small kernel.
    """
    return kernel(function, forceinline=True, no_cpython_wrapper=True)
