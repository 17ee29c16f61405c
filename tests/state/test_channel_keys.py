"""A channel whose values change their meaning is reset alone, in every stage."""

import numpy as np
import pytest

from stream.batches.readings import Readings
from stream.config import Config
from stream.pipeline import Pipeline
from stream.state.store import CHANNEL_AXIS

ROW_COUNT = 300


def make_pipeline(**energy_settings):
    channels = {"temp": {}, "energy": energy_settings, "total": {"kind": "counter"}}
    return Pipeline(Config.from_settings({"step": "10s", "channels": channels}))


def make_readings(start, end):
    noise = np.random.default_rng(0).normal(0, 1, (2 * ROW_COUNT, 3))
    values = np.column_stack([noise[:, 0], np.cumsum(100 + noise[:, 1:], axis=0)])
    times = 10_000 * np.arange(start, end)
    return Readings.from_table(["a"], np.zeros(end - start, int), times, values[start:end])


@pytest.fixture(scope="module")
def old_store():
    pipeline = make_pipeline()
    pipeline.process_readings(make_readings(0, ROW_COUNT))
    return pipeline.store


def restore_pipeline(old_store, **energy_settings):
    pipeline = make_pipeline(**energy_settings)
    records = old_store.export_records(np.array([0]))
    pipeline.store.restore_records(["a"], records, old_store.get_layout())
    return pipeline


@pytest.mark.parametrize(
    "settings", [{"kind": "counter"}, {"kind": "circular"}, {"aggregate": "sum"}], ids=str
)
def test_only_the_changed_channel_is_reset(old_store, settings):
    store = restore_pipeline(old_store, **settings).store
    changes = store.get_layout().describe_changes(old_store.get_layout())
    assert changes["reset_channels"] == ["energy"]
    assert not {"open_rows", "channel_transforms", "ring_buffer"} & set(changes.get("reset", ()))
    for group_name in store.groups.keys() - changes.get("reset", ()):
        for name, field in store.groups[group_name].fields.items():
            if field.shape.count(CHANNEL_AXIS) == 1:
                old, new = (
                    np.moveaxis(
                        each.get_array(group_name, name)[0], field.shape.index(CHANNEL_AXIS), 0
                    )
                    for each in (old_store, store)
                )
                np.testing.assert_array_equal(new[[0, 2]], old[[0, 2]], name)
                np.testing.assert_array_equal(new[1], np.full_like(new[1], field.fill), name)


def test_alerting_settings_reset_nothing(old_store):
    layout = make_pipeline(min_deviation=3, range=[0, 9]).store.get_layout()
    assert layout.describe_changes(old_store.get_layout()) == {}


def test_rates_are_not_scored_against_the_baseline_of_totals(old_store):
    pipeline = restore_pipeline(old_store, kind="counter")
    results = pipeline.process_readings(make_readings(ROW_COUNT, 2 * ROW_COUNT))
    scores = np.concatenate([batch.scores.score for batch in results.scored_batches])
    assert results.alerts == []
    assert np.isfinite(scores).all()
