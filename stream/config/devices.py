"""The `devices` section: the capacity of a worker, and device expiry."""

from pydantic import ByteSize, Field

from stream.config.base import ConfigSection, Duration


class DevicesConfig(ConfigSection):
    max: int = Field(100_000, gt=0)
    """The maximum number of devices on one worker."""
    memory: ByteSize = Field("4GiB", gt=0)  # type: ignore[assignment]
    """The memory limit of one worker's device state. It lowers `max` if necessary."""
    expiry: Duration = "7d"  # type: ignore[assignment]
    """A device that is silent for this long, and for at least ten steps, is evicted."""
