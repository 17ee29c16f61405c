"""The CUDA path. On a machine with a GPU, most other tests run on it too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stream import api
from stream.config.model import ModelConfig
from stream.models.base import Architecture
from stream.models.compiler.functional import ProgramSignature, build_network
from stream.models.compiler.runner import ProgramRunner
from stream.models.forecasters.informer.network import Informer
from tests.fixtures.models import SETTINGS, make_waves
from tests.models.program_inputs import make_random_inputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

ARCHITECTURES = {
    "card": Architecture(channels=7, context=96, horizon=24),
    "informer": Informer.choose_architecture(2, 1500, 24),
}


def make_settings(device, **model):
    return SETTINGS | {"model": {"context": 32, "device": device, **model}}


def make_runners(kind, task, **model):
    signature = ProgramSignature(architecture=ARCHITECTURES[kind], task=task, batch_size=16)
    return ProgramRunner(signature, ModelConfig(**model)), ProgramRunner(
        signature, ModelConfig(device="cpu", compile=False)
    )


def assert_outputs_close(actual, expected):
    assert all(tensor.is_cuda for tensor in actual)
    torch.testing.assert_close([x.cpu() for x in actual], list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("task", ["predict", "learn"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_gpu_equals_cpu_for_any_weights(kind, task, compiled):
    gpu, cpu = make_runners(kind, task, compile=compiled)
    weights, *rest = make_random_inputs(cpu)
    versions = [weights + 0.02 * torch.rand_like(weights) for _ in range(3)]
    outputs = [gpu(version, *rest) for version in versions]
    assert bool(gpu.cuda_graph) == compiled
    for version, output in zip(versions, outputs, strict=True):
        assert_outputs_close(output, cpu(version, *rest))


def test_threads_capture_and_replay_concurrently():
    pairs = [make_runners(kind, task) for kind in ARCHITECTURES for task in ("predict", "learn")]
    inputs = [make_random_inputs(cpu) for _, cpu in pairs]

    def run_repeatedly(pair, arguments):
        return [[x.cpu() for x in pair[0](*arguments)] for _ in range(20)][-1]

    with ThreadPoolExecutor(len(pairs)) as executor:
        outputs = list(executor.map(run_repeatedly, pairs, inputs))
    for (_, cpu), arguments, output in zip(pairs, inputs, outputs, strict=True):
        torch.testing.assert_close(output, list(cpu(*arguments)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_gpu_fit_is_reproducible_and_serves_on_cpu(kind, tmp_path):
    history, live = make_waves(600, device_count=2), make_waves(300, device_count=3, seed=1)
    model, repeated = (api.fit(history, make_settings("cuda", kind=kind)) for _ in range(2))
    assert model.network == kind
    assert model.id == repeated.id
    model.save(tmp_path / "model.safetensors")
    gpu, cpu = (
        api.backtest(live, settings, tmp_path / "model.safetensors")
        for settings in (
            make_settings("cuda", kind=kind),
            make_settings("cpu", kind=kind, compile=False),
        )
    )
    assert gpu.scores["score"].is_finite().sum() > 300
    np.testing.assert_allclose(gpu.scores["score"], cpu.scores["score"], atol=1e-2)
    np.testing.assert_allclose(gpu.forecasts["value"], cpu.forecasts["value"], rtol=1e-4)


def test_build_network_preserves_cuda_seed():
    torch.cuda.manual_seed(7)
    build_network(ARCHITECTURES["card"])
    assert torch.cuda.initial_seed() == 7
