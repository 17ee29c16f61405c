from typing import NamedTuple

import numpy as np

from stream.config import Config
from stream.state.store import _MIN_MMAP_BYTES, StateField, StateStore


class SingleArray(NamedTuple):
    values: np.ndarray


def test_values_survive_growth_into_mapped_memory():
    store = StateStore(Config.from_settings({"channels": ["a"]}))
    group = store.declare_group("group", SingleArray, values=StateField((4096,), fill=1))
    first = store.admit_devices(["first"])
    group.arrays.values[first] = 7
    others = store.admit_devices([f"device-{number}" for number in range(200)])
    assert group.arrays.values.nbytes >= _MIN_MMAP_BYTES
    assert (group.arrays.values[first] == 7).all() and (group.arrays.values[others] == 1).all()


def test_admit_listeners_run_in_order_for_new_devices_only():
    store, calls = StateStore(Config.from_settings({"channels": ["a"]})), []
    store.admit_devices(["old"])
    store.add_admit_listener(lambda slots: calls.append(("first", *store.device_names[slots])))
    store.add_admit_listener(lambda slots: calls.append(("second", *store.device_names[slots])))
    store.admit_devices(["old", "new"])
    store.admit_devices(["new"])
    assert calls == [("first", "new"), ("second", "new")]


def test_full_store_admits_device_only_after_eviction():
    store = StateStore(Config.from_settings({"channels": ["a"], "devices": {"max": 2}}))
    group = store.declare_group("group", SingleArray, values=StateField(fill=1))
    assert store.admit_devices(["a", "b", "c"]).tolist() == [0, 1, -1]
    group.arrays.values[:] = 7
    assert store.evict_slots(store.find_slots(["a"])) == ["a"]
    assert store.admit_devices(["c"]).tolist() == [0]
    assert (store.list_devices(), group.arrays.values.tolist()) == (["b", "c"], [1, 7])
