"""Decides which group restores a stored device after the config's `groups` have changed."""

from collections.abc import Iterator, Mapping
from functools import cache

from stream.batches.readings import Labels
from stream.config import Config
from stream.config.groups import matches_device
from stream.state.changelog_reader import DeviceKey
from stream.state.record_layout import RecordLayout
from stream.state.store import StateStore

#: A state group that is reset exactly if the step differs.
_STEP_DEPENDENT_STATE = "timeline"


class GroupReassigner:
    """A device stays in its group while that can still match it.

    Otherwise it moves to the one group that can match it and has its channels and step. If there
    is none, or several, it is dropped: in the wrong group it would be reported as silent.
    """

    def __init__(self, config: Config, stores: Mapping[str | None, StateStore]) -> None:
        self._matches = {
            name: config.groups[name].match if name in config.groups else {} for name in stores
        }
        self._layouts = {name: store.get_layout() for name, store in stores.items()}
        self._find_compatible_groups = cache(self._list_compatible_groups)

    def reassign_device(
        self, key: DeviceKey, labels: Labels, layout: RecordLayout
    ) -> DeviceKey | None:
        """Return the current key of the device that was stored under `key`, or None to drop it."""
        stored_group, device = key
        if stored_group in (groups := list(self._list_possible_groups(device, labels))):
            return key
        groups = [group for group in groups if group in self._find_compatible_groups(layout)]
        return (groups[0], device) if len(groups) == 1 else None

    def _list_possible_groups(self, device: str, labels: Labels) -> Iterator[str | None]:
        """Yield the groups that can be the first match. The topic and absent labels are unknown."""
        for group, match in self._matches.items():
            known = {key: match[key] for key in match if key == "device" or key in labels}
            if matches_device(known, device, None, labels):
                yield group
                if len(known) == len(match):
                    return

    def _list_compatible_groups(self, stored_layout: RecordLayout) -> list[str | None]:
        return [
            group
            for group, layout in self._layouts.items()
            if set(layout.channel_names) == set(stored_layout.channel_names)
            and _STEP_DEPENDENT_STATE not in layout.find_reset_groups(stored_layout)
        ]
