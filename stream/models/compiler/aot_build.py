"""Compiles one program to a shared library, in a subprocess that `ProgramRunner` starts.

The arguments are a `ProgramSignature` as JSON and the path of the library.
"""

import sys
from pathlib import Path

import torch
from filelock import FileLock

from stream.models.compiler.functional import NetworkProgram, ProgramSignature
from stream.models.compiler.op_rewrites import OpRewriteMode
from stream.models.compiler.torch_internals import build_library

if __name__ == "__main__":
    torch.set_num_threads(1)
    path = Path(sys.argv[2])
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            program = NetworkProgram(ProgramSignature.model_validate_json(sys.argv[1]))

            def run_with_rewrites(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
                with OpRewriteMode():
                    return program(*inputs)

            build_library(run_with_rewrites, program.make_example_inputs(), path)
