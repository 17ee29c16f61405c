"""Cached libraries skip the build in `test_runner`, so this checks the build's private API."""

import inspect
import re
from pathlib import Path

import torch
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx

import stream
from stream.models.compiler import torch_internals


def test_inductor_settings_exist():
    assert torch_internals._INDUCTOR_SETTINGS.keys() <= inductor_config.get_config_copy().keys()


def test_make_fx_accepts_real_tensors():
    assert "_allow_non_fake_inputs" in inspect.signature(make_fx).parameters


def test_materialize_tensor_preserves_values_and_strides():
    tensor = torch.arange(6.0).view(2, 3).T
    result = torch_internals.materialize_tensor(tensor)
    assert torch.equal(result, tensor)
    assert result.stride() == tensor.stride()


def test_no_other_module_uses_private_torch_api():
    pattern = re.compile(r"\btorch(\.\w+)*\.(_[a-zA-Z]|experimental)")
    paths = Path(stream.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == [
        "torch_internals.py"
    ]
