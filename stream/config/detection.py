"""The `detection` section: anomaly scores and incidents."""

from pydantic import Field

from stream.config.base import ConfigSection, Duration


class RunningConfig(ConfigSection):
    channel: str | None = None
    """The channel that indicates whether the machine is running. If absent, it always is."""
    above: float = 0
    """The machine is running while that channel is above this value."""
    settling: Duration | None = None
    """The time after a start in which rows are neither scored nor trained on. If absent, 5
    steps."""


class DetectionConfig(ConfigSection):
    sensitivity: float = Field(1, gt=0, allow_inf_nan=False)
    """The multiplier of all scores: above 1 flags more rows, below 1 fewer."""
    open_after: Duration | None = None
    """An anomaly incident opens when rows have been anomalous for this long. If absent, the delay
    adapts to the score and to the device."""
    resolve_after: Duration | None = None
    """An anomaly incident resolves when rows have been normal for this long. If absent, 30 rows."""
    silence: Duration | None = None
    """A device that sends nothing for this long is silent. If absent, 10 steps and at least 1m."""
    running: RunningConfig = RunningConfig()
