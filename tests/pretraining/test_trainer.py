import pytest
import safetensors.torch
import torch

from stream.errors import UserError
from stream.models.forecasters.card.pretrained import WEIGHTS_FILE
from stream.pretraining import simulator, trainer
from stream.pretraining.trainer import Pretrainer, PretrainingSettings

SETTINGS = PretrainingSettings(steps=4, batch_size=2)


@pytest.fixture(autouse=True)
def use_short_blocks(monkeypatch):
    monkeypatch.setattr(trainer, "_BLOCK_STEPS", 2)
    monkeypatch.setattr(trainer, "_DEVICES_PER_WINDOW", 1)


def test_resumed_run_gives_the_same_weights(tmp_path):
    interrupted = Pretrainer(SETTINGS)
    interrupted.train_block()
    interrupted.save_checkpoint(tmp_path / "resumed")
    weights = {}
    for name in ("resumed", "whole"):
        pretrainer = Pretrainer(SETTINGS)
        pretrainer.train(tmp_path / name)
        pretrainer.save_weights(tmp_path / "weights")
        weights[name] = safetensors.torch.load((tmp_path / "weights").read_bytes())
    torch.testing.assert_close(weights["resumed"], weights["whole"], rtol=0, atol=0)
    assert weights["whole"].keys() == safetensors.torch.load(WEIGHTS_FILE.read_bytes()).keys()


def test_checkpoint_of_other_settings_is_refused(tmp_path):
    Pretrainer(SETTINGS).save_checkpoint(tmp_path / "checkpoint")
    with pytest.raises(UserError, match="has the settings"):
        Pretrainer(PretrainingSettings(steps=4, batch_size=2, seed=1)).train(
            tmp_path / "checkpoint"
        )


def test_simulated_windows_are_finite_and_relative_to_the_newest_value():
    generator = torch.Generator().manual_seed(0)
    windows = simulator.cut_windows(simulator.simulate_devices(16, generator), 64, 40, generator)
    assert all(x.isfinite().all() for series in windows[:3] for x in series)
    assert not (windows.past.values[-1] * windows.past.mask[-1]).any()
    assert 0.2 < windows.past.mask[0].mean() < 0.8


def test_packaged_weights_take_at_most_2_mb():
    assert len(WEIGHTS_FILE.read_bytes()) <= 2_000_000
