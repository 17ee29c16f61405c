"""Runs a program eagerly until its compiled library is ready. Libraries are cached on disk."""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

import platformdirs
import torch
from torch import Tensor

from stream.config.model import ModelConfig
from stream.errors import UserError
from stream.models.compiler.cuda_graph import CudaGraphRunner
from stream.models.compiler.functional import NetworkProgram, ProgramSignature
from stream.models.compiler.torch_internals import load_library
from stream.source_hash import hash_sources

_logger = logging.getLogger(__name__)
_BUILD_MODULE = "stream.models.compiler.aot_build"


def select_device(model_config: ModelConfig) -> torch.device:
    if model_config.device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "model.device is 'cuda', but torch finds no GPU. Set it to 'auto' or 'cpu'."
        )
    return torch.device(
        "cuda" if model_config.device != "cpu" and torch.cuda.is_available() else "cpu"
    )


@cache
def _get_build_fingerprint() -> bytes:
    """Return what a library depends on: the torch version, the CPU features and the source."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    features = {line for line in lines if line.startswith(("flags", "Features"))}
    return repr(
        (torch.__version__, sys.platform, sorted(features), hash_sources(_BUILD_MODULE))
    ).encode()


def _get_library_path(signature: ProgramSignature) -> Path:
    text = _get_build_fingerprint() + signature.model_dump_json().encode()
    key = hashlib.sha256(text).hexdigest()[:24]
    return platformdirs.user_cache_path("sensorcast") / "programs" / f"{key}.so"


@cache
def _warn_eager_fallback(reason: str) -> None:
    _logger.warning("Networks run eagerly, several times slower: %s.", reason)


def _has_compiler() -> bool:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(compiler):
        _warn_eager_fallback(f"no C++ compiler found ({compiler})")
        return False
    return True


class ProgramRunner:
    """Runs one signature. On a CPU, calls are eager until `compile_program` loads the library."""

    #: Background builds run one at a time, however many signatures a process serves.
    _latest_build: ClassVar[subprocess.Popen[bytes] | None] = None

    def __init__(self, signature: ProgramSignature, model_config: ModelConfig) -> None:
        self.signature, self.device = signature, select_device(model_config)
        self.library_path = _get_library_path(signature)
        self.is_compilable = (
            model_config.compile
            and self.device.type == "cpu"
            and (self.library_path.exists() or _has_compiler())
        )
        self.library: Callable[[list[Tensor]], list[Tensor]] | None = None
        self._uses_cuda_graph = model_config.compile and self.device.type == "cuda"
        self.cuda_graph: CudaGraphRunner | None = None
        #: Held during a call, which swaps its weights into the shared module or CUDA graph.
        self._call_lock = threading.Lock()
        self.build_process: subprocess.Popen[bytes] | None = None

    @cached_property
    def program(self) -> NetworkProgram:
        return NetworkProgram(self.signature, self.device)

    def compile_program(self, *, wait: bool = False) -> None:
        """Load the cached library, or start building it in a subprocess and optionally `wait`."""
        if self.library or not self.is_compilable:
            return
        try:
            if not self.build_process and not self.library_path.exists():
                latest = ProgramRunner._latest_build
                if not wait and latest and latest.poll() is None:
                    return
                ProgramRunner._latest_build = self.build_process = self._start_build_process()
            if self.build_process and wait:
                _logger.info("Compiling the network for this CPU. The result is cached.")
                self.build_process.wait()
            if not self.build_process or self.build_process.poll() is not None:
                self._load_library()
        except (OSError, RuntimeError, AttributeError) as error:
            self.is_compilable = False
            _warn_eager_fallback(f"compilation failed ({error})")

    def _start_build_process(self) -> subprocess.Popen[bytes]:
        """Start the build. It outlives a short command, so the next command finds the library."""
        self.library_path.parent.mkdir(parents=True, exist_ok=True)
        with self.library_path.with_suffix(".log").open("ab") as output:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    _BUILD_MODULE,
                    self.signature.model_dump_json(),
                    self.library_path,
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )

    def _load_library(self) -> None:
        if not self.library_path.exists():
            raise RuntimeError(f"see {self.library_path.with_suffix('.log')}")
        try:
            self.library = load_library(self.library_path)
        except RuntimeError:
            # Delete the unloadable library, so that the next start rebuilds it.
            self.library_path.unlink(missing_ok=True)
            raise

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the outputs, on `device`, for contiguous `inputs` of the signature's shapes."""
        if self.library:
            return self.library(list(inputs))
        with self._call_lock, torch.set_grad_enabled(self.signature.task == "learn"):
            if self._uses_cuda_graph:
                self.cuda_graph = self.cuda_graph or CudaGraphRunner(self.program, inputs)
                return self.cuda_graph(*inputs)
            return self.program(*(tensor.to(self.device) for tensor in inputs))
