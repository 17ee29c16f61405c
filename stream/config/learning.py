"""The `learning` section: training and fine-tuning."""

from typing import Literal

from pydantic import ByteSize, Field

from stream.config.base import ConfigSection


class LearningConfig(ConfigSection):
    enabled: bool = True
    """If false, the first model version, or the supplied one, is never replaced."""
    every: int = Field(1000, ge=50)
    """The interval between fine-tuning runs, in steps of event time. Drift triggers one earlier."""
    loss: Literal["signal_decay", "mse"] = "signal_decay"
    """The training loss of the network's forecasts."""
    effort: float = Field(1, gt=0, le=100)
    """The multiplier of the number of training steps."""
    memory: ByteSize = Field("256MiB", ge=2**20)  # type: ignore[assignment]
    """The memory limit of the trainer's replay buffer."""
