"""The kernel decorators, their cache, and the numba internals that they rely on."""

import os
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest

from stream.jit import Float32, Int32, Record, kernel, summing_kernel
from tests.conftest import ROOT

DIGEST_SCRIPT = """
import hashlib
import numpy as np
from stream.models.imputation import fill_gaps
from tests.detection.test_detector import run_detector

values = np.random.default_rng(0).normal(size=(1200, 40)).cumsum(axis=1)
values[::9, ::3] = np.nan
windows = values.astype(np.float32).reshape(-1, 3, 200)
arrays = run_detector(values)[0].get_columns()
arrays |= {"deviation": fill_gaps(windows)[1], "filled": windows}
for name, array in arrays.items():
    print(name, hashlib.sha256(array.tobytes()).hexdigest())
"""


def test_compiled_and_cached_kernels_are_bit_identical(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiled, cached = (
        subprocess.check_output([sys.executable, "-c", DIGEST_SCRIPT], cwd=ROOT, env=environment)
        for _ in range(2)
    )
    assert list(tmp_path.rglob("*score_rows*.nbc")) and b"deviation" in compiled
    assert compiled.splitlines() == cached.splitlines()


@summing_kernel
def sum_values(values):
    return values.sum()


@numba.njit
def call_sum_values(values):
    return sum_values(values)


def test_kernel_cannot_call_summing_kernel():
    assert sum_values(np.ones(3)) == 3
    with pytest.raises(numba.TypingError, match="sum_values"):
        call_sum_values(np.ones(3))


def test_kernel_cannot_allocate():
    """Fails if numba stops honouring its private `_nrt` option."""

    @kernel
    def allocate_array():
        return np.zeros(3).sum()

    assert numba.njit(allocate_array.py_func)() == 0
    with pytest.raises(numba.TypingError, match="zeros"):
        allocate_array()


class ExampleRecord(Record):
    time: int
    count: Int32
    mean: Float32


def test_record_view_shares_memory_with_words():
    words = np.zeros((3, ExampleRecord.word_count), np.int64)
    ExampleRecord.view_words(words)["time"][1] = 7
    assert words.tolist() == [[0, 0], [7, 0], [0, 0]]


CALLER_MODULE = """
from stream.constants import VALUE
from stream.jit import kernel

@kernel
def get_value():
    return VALUE
"""
CALLER_SCRIPT = """
from stream.caller import get_value
print(get_value(), len(get_value.stats.cache_hits))
"""


def run_package_copy(directory, cache_directory, value):
    """Run a kernel that returns an imported constant. Return its result and cache hit count."""
    package = directory / "stream"
    package.mkdir(parents=True, exist_ok=True)
    for name in ("__init__.py", "jit.py", "source_hash.py"):
        shutil.copy(ROOT / "stream" / name, package)
    (package / "caller.py").write_text(CALLER_MODULE)
    (package / "constants.py").write_text(f"VALUE = {value}")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    command = [sys.executable, "-B", "-c", CALLER_SCRIPT]
    output = subprocess.check_output(command, cwd=directory, env=environment)
    return tuple(map(int, output.split()))


def test_cache_is_keyed_by_imported_source_and_not_by_path(tmp_path):
    cache_directory = tmp_path / "cache"
    assert run_package_copy(tmp_path / "first", cache_directory, 1) == (1, 0)
    assert run_package_copy(tmp_path / "second", cache_directory, 1) == (1, 1)
    assert run_package_copy(tmp_path / "second", cache_directory, 2) == (2, 0)


def test_kernel_runs_without_writable_cache(tmp_path):
    regular_file = tmp_path / "file"
    regular_file.touch()
    assert run_package_copy(tmp_path, regular_file / "cache", 1) == (1, 0)
