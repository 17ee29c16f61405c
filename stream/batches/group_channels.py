"""One index for the channels of all groups, so that a batch of readings can span groups."""

from dataclasses import replace

import numpy as np

from stream.batches.readings import Readings
from stream.config import Config


class GroupChannels:
    """Numbers the channels of each group in turn. Without `groups`, these are the config's indices.

    The decoder, the merger and the routed topic use this index. A `Pipeline` uses its group's own.
    """

    def __init__(self, config: Config) -> None:
        groups = config.resolve_groups()
        self.group_names = list(groups)
        #: The group and the name of each channel.
        self.keys = [(group, name) for group in groups for name in groups[group].channel_names]
        self.index_by_key = {key: index for index, key in enumerate(self.keys)}
        counts = np.array([len(group.channels) for group in groups.values()])
        self._first_indices = np.cumsum(counts) - counts
        self._group_by_channel = np.repeat(np.arange(len(groups), dtype=np.uint8), counts)

    def split_readings(self, readings: Readings) -> dict[str | None, Readings]:
        """Return the readings of each group that has any, with the group's own channel indices."""
        if len(self.group_names) == 1:
            return {self.group_names[0]: readings}
        group_index = self._group_by_channel[readings.channel]
        readings = replace(readings, channel=readings.channel - self._first_indices[group_index])
        ends = np.cumsum(np.bincount(group_index))
        selections = np.split(np.argsort(group_index, kind="stable"), ends[:-1])
        return {
            name: drop_unused_devices(readings[selection])
            for name, selection in zip(self.group_names, selections, strict=False)
            if len(selection)
        }


def drop_unused_devices(readings: Readings) -> Readings:
    """Return `readings` with only those `device_names` that have a reading."""
    is_used = np.zeros(len(readings.device_names), bool)
    is_used[readings.device_index] = True
    used, labels = np.flatnonzero(is_used).tolist(), readings.device_labels
    return replace(
        readings,
        device_index=(np.cumsum(is_used) - 1)[readings.device_index],
        device_names=list(map(readings.device_names.__getitem__, used)),
        device_labels=None if labels is None else list(map(labels.__getitem__, used)),
    )
