"""Runs a program on a GPU as a CUDA graph.

The networks consist of hundreds of small kernels, which take longer to launch than to run. A graph
launches them all at once. It has fixed tensor addresses, so inputs and outputs are copied.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from stream.models.compiler.functional import NetworkProgram

#: torch captures one graph at a time in a process.
_CAPTURE_LOCK = threading.Lock()


class CudaGraphRunner:
    def __init__(self, program: NetworkProgram, inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.to("cuda", copy=True) for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK:
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # Libraries allocate plans and workspaces in the first call, which cannot be captured.
            with torch.cuda.stream(stream):
                program(*self._inputs)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = program(*self._inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return [tensor.clone() for tensor in self._outputs]
