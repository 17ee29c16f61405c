"""The interface through which the pipeline lists and resolves incidents of every kind."""

from typing import Protocol

from stream.batches.alerts import Alert
from stream.batches.base import IntArray


class IncidentSource(Protocol):
    """A stage that keeps open incidents in the state store.

    List it in `Pipeline._incident_sources`. Its incidents are then reported after a restart, and
    resolved when their device is muted or evicted.
    """

    def get_open_incidents(self, slots: IntArray) -> list[Alert]:
        """Return an `opened` alert for each open incident of the devices in `slots`."""

    def close_incidents(self, slots: IntArray) -> None:
        """Discard the open incidents of `slots`. The pipeline emits the `resolved` alerts."""

    def close_channel_incidents(self, slots: IntArray, channel: int) -> None:
        """Discard those open incidents of `slots` whose first cause is `channel`."""
