import numpy as np

from stream.migrations.device_state_document import StoredField, StoredGroup
from stream.migrations.device_state_windowing import migrate_windowing_v1


def test_timeline_pairs_are_split_and_new_fields_are_added():
    arrays = {
        "heard": [1, 2],
        "news": [1, 2],
        "shift": [[3, 4], [5, 6]],
        "beat": [[0.1, 0.2], [0.3, 0.4]],
    }
    fields = {name: StoredField(np.array(values)) for name, values in arrays.items()}
    document = {"timeline": StoredGroup("step 1000", fields, ("x",))}
    migrate_windowing_v1(document)
    expected = {
        "last_activity_time": [1, 2],
        "last_alive_time": [1, 2],
        "activity_flags": [5, 2],
        "clock_offset_steps": [0, 0],
        "previous_center_offset": [3, 5],
        "center_offset": [4, 6],
        "phase_mean_cos": [0.1, 0.3],
        "phase_mean_sin": [0.2, 0.4],
    }
    fields = document["timeline"].fields
    assert {name: fields[name].values.tolist() for name in expected} == expected


def test_channel_keys_are_derived_from_group_keys():
    names = ("energy", "peak", "temp")
    document = {
        "cells": StoredGroup("step 1000, methods [('energy', 4), ('peak', 2)]", {}, names),
        "meanings": StoredGroup("kinds [('energy', 'counter')]", {}, names),
    }
    migrate_windowing_v1(document)
    assert [group.compatibility_key for group in document.values()] == ["step 1000", ""]
    assert document["open_rows"].channel_keys == {
        "energy": ("counter", "last"),
        "peak": ("gauge", "max"),
        "temp": ("gauge", "mean"),
    }
