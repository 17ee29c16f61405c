"""Every use of torch's private API. `pyproject.toml` pins torch to the tested minor release.

Inductor takes seconds to import, so the functions that need it import it. Only the build process
calls those.
"""

import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

_INDUCTOR_SETTINGS = {
    "cpp.threads": 1,
    "cpp.enable_floating_point_contract_flag": "fast",
    # The softmax pattern adds passes that check for infinities.
    "pattern_matcher": False,
    # Computes each norm's scale and shift once, not once per token.
    "realize_reads_threshold": 1,
    # One pool replaces hundreds of allocations in each call.
    "memory_planning": True,
}


def materialize_tensor(x: Tensor) -> Tensor:
    """Make Inductor write `x` to memory once, rather than recompute it in every inner loop."""
    from torch._inductor.inductor_prims import force_stride_order

    return x if 0 in x.stride() else force_stride_order(x, x.stride())


def build_library(
    function: Callable[..., tuple[Tensor, ...]], inputs: tuple[Tensor, ...], library_path: Path
) -> None:
    """Compile `function` for the shapes of `inputs`, and write `library_path` atomically."""
    from torch._inductor import aoti_compile_and_package
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    with tempfile.TemporaryDirectory(dir=library_path.parent) as temporary_directory:
        package_path = aoti_compile_and_package(
            torch.export.export(graph, inputs),
            package_path=f"{temporary_directory}/program.pt2",
            inductor_configs=_INDUCTOR_SETTINGS,
        )
        with zipfile.ZipFile(package_path) as archive:
            (library_name,) = (name for name in archive.namelist() if name.endswith(".so"))
            Path(archive.extract(library_name, temporary_directory)).replace(library_path)


def load_library(library_path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    """Return the function in a library from `build_library`, or raise `RuntimeError`.

    `aoti_load_package` is slower: it imports Inductor, unpacks the package at every start, and
    parses the call specification at every call.
    """
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library_path), 1).run
