"""The pretraining loop. A run depends on its settings alone, also if it was interrupted."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from stream.config.base import HOUR
from stream.errors import UserError
from stream.models.forecasters.card.features import build_features
from stream.models.forecasters.card.network import Card
from stream.models.forecasters.card.pretrained import get_pretrained_architecture
from stream.models.forecasters.card.quantile_loss import compute_quantile_loss
from stream.models.muon import Muon
from stream.pretraining import simulator

_logger = logging.getLogger(__name__)
#: Windows are cut from one set of simulated devices for this many steps, then a checkpoint is due.
_BLOCK_STEPS = 200
#: The simulated devices in a block, for each window of a batch.
_DEVICES_PER_WINDOW = 6
_LEARNING_RATE, _WARM_UP_STEPS = 3e-3, 50
#: The last share of the steps, in which the learning rate falls linearly.
_DECAY_SHARE = 0.375
#: Most steps train only these first leads, which costs less. Every fourth trains all.
_SHORT_FUTURE_ROWS = 40


@dataclass(frozen=True)
class PretrainingSettings:
    """The defaults made the weights in the package."""

    steps: int = 24_000
    batch_size: int = 64
    seed: int = 0


class Pretrainer:
    def __init__(self, settings: PretrainingSettings, device: str = "cpu") -> None:
        self._settings, self._device = settings, device
        architecture = get_pretrained_architecture(
            simulator.CHANNEL_COUNT, HOUR, simulator.MAX_FUTURE_ROWS
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self._network = Card(architecture).to(device)
        self._optimiser = Muon(dict(self._network.named_parameters()))

    @property
    def completed_steps(self) -> int:
        return int(self._optimiser.state["step"])

    def train(self, checkpoint_path: Path) -> None:
        """Train to the last step, from the checkpoint if there is one, and keep it up to date."""
        if checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
        while self.completed_steps < self._settings.steps:
            loss = self.train_block()
            self.save_checkpoint(checkpoint_path)
            _logger.info(
                "Step %d of %d: loss %.4f", self.completed_steps, self._settings.steps, loss
            )

    def train_block(self) -> float:
        """Simulate new devices and train on them. Return the median loss of the steps."""
        start, batch_size = self.completed_steps, self._settings.batch_size
        generator = torch.Generator(self._device)
        generator.manual_seed(self._settings.seed * 1_000_003 + start // _BLOCK_STEPS)
        parts = [
            simulator.simulate_devices(batch_size, generator) for _ in range(_DEVICES_PER_WINDOW)
        ]
        devices = simulator.SimulatedDevices(*map(torch.cat, zip(*parts, strict=True)))
        losses = []
        for step in range(start, min(start + _BLOCK_STEPS, self._settings.steps)):
            future_rows = _SHORT_FUTURE_ROWS if step % 4 else simulator.MAX_FUTURE_ROWS
            windows = simulator.cut_windows(devices, batch_size, future_rows, generator)
            losses.append(self._train_step(windows, self._get_learning_rate(step)))
        return float(torch.stack(losses).median())

    def _get_learning_rate(self, step: int) -> float:
        remaining = (1 - step / self._settings.steps) / _DECAY_SHARE
        return _LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, 1, remaining)

    def _train_step(self, windows: simulator.SimulatedWindows, learning_rate: float) -> Tensor:
        features = build_features(windows.past, windows.periods, windows.estimate)
        forecast = self._network.predict_quantiles(features)
        # Errors count relative to the predicted interval, so predictable series matter as much as
        # noisy ones. A weight that depended on the targets would bias the quantiles.
        width = (forecast.lower_width + forecast.upper_width)[:, :32].detach().mean(1, keepdim=True)
        target, mask = (x.transpose(0, 1) for x in windows.future)
        unit = width + 0.15 * features.scale[:, None]
        loss = compute_quantile_loss("signal_decay", forecast, target, mask, unit)
        self._optimiser.minimise_loss(loss, learning_rate)
        return loss.detach()

    def _describe_run(self) -> dict[str, str]:
        return {name: str(value) for name, value in asdict(self._settings).items()}

    def save_checkpoint(self, path: Path) -> None:
        _save_tensors(
            self._network.state_dict() | self._optimiser.state, path, self._describe_run()
        )

    def _load_checkpoint(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "pt") as checkpoint:
                if checkpoint.metadata() != self._describe_run():
                    raise UserError(
                        f"Checkpoint {path} has the settings {checkpoint.metadata()}, not "
                        f"{self._describe_run()}. Give those settings, or another checkpoint path."
                    )
                for name, tensor in (self._network.state_dict() | self._optimiser.state).items():
                    tensor.copy_(checkpoint.get_tensor(name))
        except safetensors.SafetensorError as error:
            raise UserError(f"Invalid checkpoint {path}: {error}. Delete it.") from None

    def save_weights(self, path: Path) -> None:
        _save_tensors(self._network.state_dict(), path, self._describe_run())


def _save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Replace the file atomically, so that an interruption leaves the old or the new content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".partial")
    partial_path.write_bytes(safetensors.torch.save(tensors, metadata))
    partial_path.replace(path)
