"""Several groups in one changelog, and devices that move between groups."""

import numpy as np
import pytest

from stream.config import Config
from stream.consumers.group_reassignment import GroupReassigner
from stream.state.changelog_entry import ChangelogEntry
from stream.state.changelog_reader import ChangelogReader
from stream.state.changelog_writer import ChangelogWriter
from stream.state.store import CHANNEL_AXIS, StateField, StateStore
from tests.state.example_store import LevelArrays


class Deployment:
    """Restores `log`, and appends to it."""

    def __init__(self, log, groups):
        config = Config.from_settings({"channels": ["x"], "groups": groups})
        self.stores = {name: StateStore(each) for name, each in config.resolve_groups().items()}
        for store in self.stores.values():
            fields = dict.fromkeys(LevelArrays._fields, StateField((CHANNEL_AXIS, 100)))
            store.declare_group("levels", LevelArrays, **fields)
        self.log, self.writer, reader = (
            log,
            ChangelogWriter(self.stores, lambda _: 0),
            ChangelogReader(),
        )
        entries = list(map(ChangelogEntry.from_bytes, log))
        for entry in entries[entries[-1].oldest_required_sequence if log else 0 :]:
            reader.apply_entry(entry)
        assert reader.is_complete
        reader.reassign_devices(GroupReassigner(config, self.stores).reassign_device)
        assert self.writer.restore_shard(0, reader)

    def increment_device(self, group, device):
        store = self.stores[group]
        store.mark_modified(slots := store.admit_devices([device]))
        store.get_array("levels", "mean")[slots] += 1
        self.commit_changes()

    def commit_changes(self):
        self.log += [entry.to_bytes() for _, entry in self.writer.collect_entries()]

    def get_counts(self):
        return {
            (group, device): store.get_array("levels", "mean")[slot, 0, 0]
            for group, store in self.stores.items()
            for device, slot in zip(store.list_devices(), store.get_occupied_slots(), strict=True)
        }


def test_idle_group_does_not_lengthen_the_tail():
    groups = {"idle": {"match": {"topic": "a"}, "channels": ["x", "y"]}, "busy": {}}
    deployment = Deployment([], groups)
    deployment.increment_device("idle", "a")
    for _ in range(100):
        deployment.increment_device("busy", "a")
    assert ChangelogEntry.from_bytes(deployment.log[-1]).oldest_required_sequence > 80
    assert Deployment(deployment.log, groups).get_counts() == {("idle", "a"): 1, ("busy", "a"): 100}


@pytest.mark.parametrize("seed", range(5))
def test_devices_follow_their_match_through_config_changes(seed):
    configs = {}, {"all": {}}, {"low": {"match": {"device": "[0-2]"}}, "all": {}}
    random, log, expected = np.random.default_rng(seed), [], {}
    for _ in range(25):
        groups = configs[random.integers(3)]
        deployment, config = Deployment(log, groups), Config.from_settings({"groups": groups})
        keys = {device: (config.find_group(device, None, {}), device) for device in "012345"}
        assert deployment.get_counts() == {keys[name]: count for name, count in expected.items()}
        for device in map(str, random.integers(6, size=2)):
            if device in expected and random.random() < 0.3:
                store = deployment.stores[keys[device][0]]
                store.evict_slots(store.find_slots([device]))
                deployment.commit_changes()
                del expected[device]
            else:
                deployment.increment_device(*keys[device])
                expected[device] = expected.get(device, 0) + 1


@pytest.mark.parametrize(
    "groups", [{"other": {"channels": ["y"]}}, {name: {"match": {"topic": name}} for name in "ab"}]
)
def test_device_without_exactly_one_compatible_group_is_dropped(groups):
    deployment = Deployment([], {})
    deployment.increment_device(None, "a")
    assert not Deployment(deployment.log, groups).get_counts()
