import logging

import pytest
import torch

from stream.config.model import ModelConfig
from stream.models.base import Architecture
from stream.models.compiler import runner as runner_module
from stream.models.compiler.functional import ProgramSignature
from stream.models.compiler.op_rewrites import OpRewriteMode
from stream.models.compiler.runner import ProgramRunner
from stream.models.forecasters.card.pretrained import (
    get_pretrained_architecture,
    load_pretrained_weights,
)
from tests.models.program_inputs import make_random_inputs

ARCHITECTURE = Architecture(channels=2, context=24, horizon=4, layers=1, patch=8)


@pytest.mark.parametrize("task", ["predict", "learn"])
def test_compiled_equals_eager_for_any_weights_and_is_cached(task):
    signature = ProgramSignature(architecture=ARCHITECTURE, task=task, batch_size=16)
    runner, eager = (
        ProgramRunner(signature, ModelConfig(device="cpu")),
        ProgramRunner(signature, ModelConfig(compile=False)),
    )
    if not runner.is_compilable:
        pytest.skip("there is no C++ compiler")
    runner.compile_program(wait=True)
    weights, *rest = make_random_inputs(eager)
    for variant in (weights, weights * 1.1):
        for actual, expected in zip(runner(variant, *rest), eager(variant, *rest), strict=True):
            torch.testing.assert_close(actual, expected.cpu(), atol=1e-4, rtol=1e-4)

    cached_runner = ProgramRunner(signature, ModelConfig(device="cpu"))
    cached_runner.compile_program()
    assert runner.library
    assert cached_runner.library
    assert not cached_runner.build_process


@pytest.fixture
def library_path(monkeypatch, tmp_path):
    monkeypatch.setattr(
        runner_module, "_get_library_path", lambda signature: tmp_path / "program.so"
    )
    runner_module._warn_eager_fallback.cache_clear()
    return tmp_path / "program.so"


def test_missing_compiler_falls_back_to_eager_and_warns_once(library_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    signature = ProgramSignature(architecture=ARCHITECTURE, task="predict", batch_size=16)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            runner = ProgramRunner(signature, ModelConfig(device="cpu"))
            runner.compile_program(wait=True)
            assert runner(*make_random_inputs(runner))[0].isfinite().all()
    assert caplog.text.count("no C++ compiler") == 1


def test_corrupt_library_falls_back_to_eager_and_is_deleted(library_path, caplog):
    library_path.write_bytes(b"no library")
    runner = ProgramRunner(
        ProgramSignature(architecture=ARCHITECTURE, task="predict", batch_size=16),
        ModelConfig(device="cpu"),
    )
    runner.compile_program()
    assert runner(*make_random_inputs(runner))[0].isfinite().all()
    assert "compilation failed" in caplog.text
    assert not library_path.exists()


def test_missing_private_loader_falls_back_to_eager(library_path, monkeypatch, caplog):
    library_path.touch()
    monkeypatch.delattr(torch._C._aoti, "AOTIModelContainerRunnerCpu")
    signature = ProgramSignature(architecture=ARCHITECTURE, task="predict", batch_size=16)
    runner = ProgramRunner(signature, ModelConfig(device="cpu"))
    runner.compile_program()
    assert runner(*make_random_inputs(runner))[0].isfinite().all()
    assert "compilation failed" in caplog.text


def test_pretrained_card_is_traced_with_the_compilers_rewrites():
    """Building its library takes too long for a test, but most faults show when it is traced."""
    architecture = get_pretrained_architecture(2, 60_000, 4)
    runner = ProgramRunner(
        ProgramSignature(architecture=architecture, task="predict", batch_size=2),
        ModelConfig(compile=False),
    )
    _, *inputs = make_random_inputs(runner)
    weights = torch.tensor(load_pretrained_weights())
    with torch.no_grad(), OpRewriteMode():
        actual = runner.program(weights, *inputs)[0]
    torch.testing.assert_close(actual, runner(weights, *inputs)[0], atol=1e-3, rtol=1e-3)
