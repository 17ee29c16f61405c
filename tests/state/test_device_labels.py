import numpy as np

from stream.batches.readings import Readings
from stream.config import Config
from stream.config.base import DAY
from stream.state.device_labels import DeviceLabels, read_stored_labels
from stream.state.store import StateStore

SLOTS = np.array([0])


def make_labels():
    store = StateStore(Config.from_settings({"channels": ["x"]}))
    labels = DeviceLabels(["site", "line"], store)
    store.admit_devices(["a"])

    def update_labels(*values, time=0):
        index = np.arange(len(values))
        readings = Readings(
            index, index + time, index * 0, index * 1.0, index, ["a"] * len(values), None, values
        )
        labels.update_labels(readings.merge_duplicate_devices())
        return labels.get_labels(SLOTS)[0]

    return store, update_labels


def test_last_value_is_stored_within_the_length_limit_and_an_absent_one_is_kept():
    store, update_labels = make_labels()
    assert update_labels({"line": "1"}) == {"line": "1"}
    expected = {"site": "€" * 42, "line": "2"}
    assert update_labels({"site": "x", "line": "2"}, {"site": "\0" + "€" * 1000}) == expected
    assert read_stored_labels(store.get_layout(), store.export_records(SLOTS)[0].data) == expected


def test_changes_are_limited_per_day(caplog):
    _, update_labels = make_labels()
    assert len({update_labels({"line": str(number)})["line"] for number in range(50)}) == 11
    assert caplog.text.count("changed more than 10 times") == 1
    assert update_labels({"line": "new"}, time=DAY) == {"line": "new"}
