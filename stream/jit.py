"""Kernel decorators, named records and the kernel cache. Only this module uses numba's internals.

A kernel allocates nothing: its caller passes outputs and scratch arrays. It therefore runs without
reference counting, which would cost more than the arithmetic when kernels pass state to each other.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, cast, get_type_hints

import numba
import numpy as np
import platformdirs
from filelock import FileLock
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from stream.source_hash import hash_sources

Float32 = Annotated[float, np.float32]
Int32 = Annotated[int, np.int32]
#: An array whose dtype is that of a `Record`.
RecordArray = NDArray[Any]

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    # Explicit, because a kernel would otherwise inherit its caller's setting.
    "fastmath": False,
    # Private to numba: disables allocation and reference counting.
    "_nrt": False,
    "no_cfunc_wrapper": True,
}


class Record:
    """Declares a numpy record by annotations. Kernels access its fields as attributes.

    A field is a scalar type, another `Record`, or `Annotated[type, numpy dtype]`.
    """

    dtype: ClassVar[np.dtype[Any]]
    #: The record's size in 64-bit words, the form in which the state store holds it.
    word_count: ClassVar[int]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        fields = [(name, _get_field_dtype(hints[name])) for name in cls.__annotations__]
        cls.dtype = np.dtype(fields, align=True)
        cls.word_count = cls.dtype.itemsize // 8

    @classmethod
    def view_words(cls, words: NDArray[np.int64]) -> RecordArray:
        """Return a view of `words` [..., word_count] as records [...]."""
        return words.view(cls.dtype)[..., 0]


def _get_field_dtype(hint: Any) -> Any:
    return hint.__metadata__[0] if hasattr(hint, "__metadata__") else getattr(hint, "dtype", hint)


class _SourceHashLocator(caching.UserWideCacheLocator):
    """Names the cache directory for the source of a kernel's module and of all that it imports.

    numba's own locators check the kernel's file only, so they miss changes to callees and
    constants, and they depend on the installation's path.
    """

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        configured_root = numba.config.CACHE_DIR  # type: ignore[attr-defined]
        root = configured_root or platformdirs.user_cache_path("sensorcast") / "kernels"
        module_name = function.__module__
        self._cache_path = str(Path(root, f"{module_name}-{hash_sources(module_name)}"))


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [_SourceHashLocator]  # noqa: RUF012


class _KernelCache(caching.FunctionCache):
    _impl_class = _KernelCacheImpl


def _compile_exclusively(
    compile_signature: Callable[[Any], Any], path: Path, signature: Any
) -> Any:
    """Wait for any other process that compiles the kernel, and so find it in the cache."""
    # numba's lock comes first: a thread that holds it may need the file lock for a callee.
    with global_compiler_lock, FileLock(path):
        return compile_signature(signature)


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` on first use, with extra numba `options`, and cache it on disk."""
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    # Raised if the cache directory is not writable. Each process then compiles for itself.
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(function)
        lock_path = Path(dispatcher._cache.cache_path, f"{function.__name__}.lock")
        dispatcher.compile = partial(_compile_exclusively, dispatcher.compile, lock_path)
    return cast(Function, dispatcher)


def inner_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a kernel that only kernels call. It compiles faster, and is cached in its callers."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def summing_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a kernel whose sums may be reordered for vectorization.

    Only Python can call it. A calling kernel would link a copy that is optimized again, possibly
    to another order. A process that compiles runs the original and one that loads the cache runs
    the copy, so two workers would differ in the last digit.
    """
    return cast(Function, partial(kernel(function, fastmath={"reassoc", "nsz"})))


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare a kernel that is inlined, and so takes the `fastmath` flags of its caller."""
    return kernel(function, inline="always")
