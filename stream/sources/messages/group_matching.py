"""Assigns each record to a group, and each of its values to one of that group's channels."""

import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stream.batches.base import IntArray
from stream.batches.group_channels import GroupChannels
from stream.config import Config
from stream.sources.messages.device_and_time import DevicesAndTimes
from stream.sources.messages.field_extraction import factorize_values

_logger = logging.getLogger(__name__)

#: The group index of a record that matches no group.
NO_GROUP = -1
_MAX_CACHED_MATCHES = 2**17


class GroupMatcher:
    """Group indices follow the order of `config.groups`."""

    def __init__(self, config: Config, channel_names: Sequence[str], unknown_channel: int) -> None:
        """`channel_names` are the distinct names in all groups."""
        self._config, channels = config, GroupChannels(config)
        self._index_by_group = {name: index for index, name in enumerate(channels.group_names)}
        #: [group, index into `channel_names`]: the `GroupChannels` index, or `unknown_channel`.
        self.channel_table = np.full((len(config.groups), len(channel_names)), unknown_channel)
        index_by_name = {name: index for index, name in enumerate(channel_names)}
        for index, (group, name) in enumerate(channels.keys):
            self.channel_table[self._index_by_group[group], index_by_name[name]] = index
        self._match_keys = {key for group in config.groups.values() for key in group.match}
        self._find_cached_index = lru_cache(_MAX_CACHED_MATCHES)(self._find_group_index)
        self._has_logged_unmatched = False

    def match_records(
        self, resolved: DevicesAndTimes, origin: IntArray, topics: Sequence[str] | None
    ) -> IntArray:
        """Return each record's group index. `origin` indexes `topics`, which has each message's."""
        topic_index, topic_names = np.zeros_like(origin), [None]
        if topics and "topic" in self._match_keys:
            message_topic_index, topic_names = factorize_values(topics)
            topic_index = message_topic_index[origin]
        codes, pair_index = np.unique(
            resolved.device_index * len(topic_names) + topic_index, return_inverse=True
        )
        uses_device, labels, indices = "device" in self._match_keys, resolved.device_labels, []
        for code in codes.tolist():
            device, topic = divmod(code, len(topic_names))
            name, items = resolved.device_names[device], labels[device].items() if labels else ()
            if not resolved.is_valid_device[device]:
                indices.append(NO_GROUP)
                continue
            index = self._find_cached_index(name * uses_device, topic_names[topic], tuple(items))
            indices.append(index)
            if index == NO_GROUP and not self._has_logged_unmatched:
                self._has_logged_unmatched = True
                _logger.warning(
                    "Ignoring readings that match no group, such as those of device %r with labels "
                    "%r. They are counted with the outcome no_group.", name, dict(items),
                )  # fmt: skip
        return np.array(indices, np.int64)[pair_index]

    def _find_group_index(
        self, device: str, topic: str | None, labels: tuple[tuple[str, str], ...]
    ) -> int:
        group = self._config.find_group(device, topic, dict(labels))
        return self._index_by_group.get(group, NO_GROUP)
