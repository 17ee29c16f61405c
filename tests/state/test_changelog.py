import base64
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.errors import UserError
from stream.state.changelog_entry import ChangelogEntry
from stream.state.changelog_reader import ChangelogReader
from tests.state.example_store import ExampleStore

devices = st.sampled_from([f"pump-{n}" for n in range(20)])
events = st.one_of(
    st.tuples(st.just("write_rows"), devices, st.integers(0, 12)),
    st.tuples(st.just("write_rows"), devices, st.integers(1, 2)),
    st.tuples(st.just("remove_device"), devices),
    st.tuples(st.sampled_from(["commit", "commit", "crash"])),
)


@settings(max_examples=150)
@given(st.lists(events, min_size=20, max_size=120), st.sampled_from([5, 101]), st.randoms())
def test_restored_store_equals_last_commit(events, length, random):
    example, committed = ExampleStore(length=length), {}
    for event, *arguments in [*events, ("commit",), ("crash",)]:
        if event == "commit":
            example.commit_changes(escapes_compaction=lambda: random.random() < 0.7)
            committed = example.get_records()
        elif event == "crash":
            example = ExampleStore(length=length, logs=example.logs)
            assert example.get_records() == committed
        else:
            getattr(example, event)(*arguments)


def write_rounds(example, round_count, churn=False):
    written_bytes = []
    for round_index in range(round_count):
        for device in range(40):
            example.write_rows(f"pump-{device}", 1)
        if churn:
            example.write_rows(f"transient-{round_index}", 1)
            example.remove_device(f"transient-{round_index - 1}")
        written_bytes.append(example.commit_changes())
    return written_bytes


@pytest.mark.parametrize("churn", [False, True])
def test_log_size_is_bounded_by_state_size(churn):
    example = ExampleStore(length=200)
    write_rounds(example, 150, churn)
    log_bytes = sum(len(data) for log in example.logs.values() for data in log)
    assert log_bytes < 4.6 * len(example.store) * example.store.bytes_per_device


def test_bytes_per_row_are_independent_of_context():
    short, long = (
        np.mean(write_rounds(ExampleStore(length=length), 200)[1:]) for length in (96, 8192)
    )
    assert long < 1.1 * short


def test_marking_without_modifying_writes_nothing():
    example = ExampleStore()
    write_rounds(example, 2)
    example.store.mark_modified(example.store.get_occupied_slots())
    assert example.commit_changes() == 0


def test_channels_are_matched_by_name():
    old = ExampleStore("abc")
    old.write_rows("pump", 3)
    old.commit_changes()
    new = ExampleStore("cxa", logs=old.logs)
    before, after = old.get_fields("pump"), new.get_fields("pump")
    assert after["mean"].tolist() == [before["mean"][2], -1, before["mean"][0]]
    assert after["pairs"][0, 2] == before["pairs"][2, 0] != before["pairs"][0, 2]
    assert np.array_equal(after["values"][:3, 0], before["values"][:3, 2])
    assert np.isnan(after["values"][:, 1]).all()
    changes = new.store.get_layout().describe_changes(old.store.get_layout())
    assert changes == {"new_channels": ["x"], "dropped_channels": ["b"]}


@pytest.mark.parametrize(
    ("change", "reset_group"),
    [({"length": 9}, "ring_buffer"), ({"compatibility_key": "x"}, "levels")],
)
def test_only_incompatible_group_is_reset(change, reset_group):
    old = ExampleStore()
    old.write_rows("pump", 3)
    old.commit_changes()
    new = ExampleStore(logs=old.logs, **change)
    assert new.store.get_layout().describe_changes(old.store.get_layout()) == {
        "reset": [reset_group]
    }
    assert new.get_fields("pump")["count"] == (0 if reset_group == "ring_buffer" else 3)
    assert (new.get_fields("pump")["mean"] == -1).all() == (reset_group == "levels")


def test_log_may_contain_two_layouts():
    old = ExampleStore("abc", length=500)
    write_rounds(old, 3)
    new = ExampleStore("abcd", length=500, logs=old.logs)
    new.write_rows("pump-7", 2)
    new.commit_changes()
    new.write_rows("pump-7", 1)
    new.commit_changes()
    assert ExampleStore("abcd", length=500, logs=new.logs).get_records() == new.get_records()


def test_shard_beyond_capacity_is_not_loaded():
    example = ExampleStore()
    write_rounds(example, 1)
    small = ExampleStore(logs=example.logs, devices={"max": 30})
    assert small.waiting_devices and len(small.waiting_devices) + len(small.store) == 40
    assert small.get_records().items() < example.get_records().items()


def test_missing_entry_is_detected():
    example, reader = ExampleStore(length=500), ChangelogReader()
    write_rounds(example, 4)
    for data in example.logs[0][:1] + example.logs[0][2:]:
        reader.apply_entry(ChangelogEntry.from_bytes(data))
    assert not reader.is_complete


def test_newer_format_and_foreign_messages_are_rejected():
    with pytest.raises(UserError, match="format version 99"):
        ChangelogEntry.from_bytes(msgspec.msgpack.encode({"format": 99, "runs": "other"}))
    with pytest.raises(UserError, match="not a changelog entry"):
        ChangelogEntry.from_bytes(b'{"device": "pump"}')


def make_format_1_example():
    example = ExampleStore(length=100)
    for round_index in range(4):
        for device in range(3 + round_index):
            example.write_rows(f"pump-{device}", round_index + 1)
        example.remove_device(f"pump-{round_index}" if round_index == 3 else "none")
        example.commit_changes()
    return example


def read_format_1_logs():
    stored = json.loads((Path(__file__).parent / "format-1.json").read_text())
    return {int(shard): list(map(base64.b64decode, log)) for shard, log in stored.items()}


def test_format_1_changelog_can_be_extended_and_restored():
    upgraded = ExampleStore(length=100, logs=read_format_1_logs())
    for _ in range(2):
        upgraded.write_rows("pump-1", 2)
        upgraded.commit_changes()
        assert ExampleStore(length=100, logs=upgraded.logs).get_records() == upgraded.get_records()


def test_format_1_changelog_is_restored():
    logs = read_format_1_logs()
    assert (
        ExampleStore(length=100, logs=logs).get_records() == make_format_1_example().get_records()
    )
