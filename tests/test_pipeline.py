"""A device's results depend only on its own events."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.config import Config
from stream.pipeline import Pipeline
from stream.sources.files.reader import read_table
from tests.fixtures.models import SETTINGS, make_waves

CONFIG = Config.from_settings(SETTINGS)
ROW_COUNT = 320


@pytest.fixture(scope="module")
def table():
    """Three devices with gaps, missing values and a fault."""
    random, frame = np.random.default_rng(0), make_waves(ROW_COUNT, device_count=3)
    fault = np.isin(np.arange(len(frame)) // 3, range(280, 295))
    temp = np.where(random.random(len(frame)) < 0.03, np.nan, frame["temp"] + 9 * fault)
    return read_table(
        frame.with_columns(temp=temp).filter(random.random(len(frame)) > 0.03), CONFIG
    )


def make_pipeline(model):
    pipeline = Pipeline(CONFIG)
    pipeline.activate_version(model)
    return pipeline


def collect_outputs(table, model, splits=(), restarts=()):
    """Return all outputs of pump-0, with batch boundaries at `splits` and `restarts`."""
    pipeline, results, boundaries = (
        make_pipeline(model),
        [],
        sorted({0, *splits, *restarts, len(table)}),
    )
    for start, end in pairwise(boundaries):
        if start in restarts:
            slots, old_store, pipeline = (
                pipeline.store.get_occupied_slots(),
                pipeline.store,
                make_pipeline(model),
            )
            pipeline.store.restore_records(
                old_store.device_names[slots].tolist(), old_store.export_records(slots)
            )
        results.append(pipeline.process_readings(table[start:end].to_readings()))
    results.append(pipeline.flush_open_rows())
    scored = [batch for result in results for batch in result.scored_batches]
    batches_by_name = {
        "scores": [batch.scores[batch.rows.device == "pump-0"] for batch in scored],
        "aligned_forecasts": [
            batch.aligned_forecasts[batch.rows.device == "pump-0"] for batch in scored
        ],
        "forecasts": [batch.forecasts[batch.forecasts.device == "pump-0"] for batch in scored],
    }
    alerts = [alert for result in results for alert in result.alerts if alert.device == "pump-0"]
    return {
        name: batches[0].concatenate(batches).get_columns()
        for name, batches in batches_by_name.items()
    }, alerts


@pytest.fixture(scope="module")
def reference_outputs(table, small_model):
    columns, alerts = collect_outputs(table, small_model)
    assert np.isfinite(columns["scores"]["reconstruction"]).sum() > 20
    assert alerts
    return columns, alerts


LINE_INDICES = st.sets(st.integers(1, 900), max_size=12)


@settings(max_examples=12)
@given(
    splits=LINE_INDICES,
    restarts=LINE_INDICES,
    other_devices=st.sets(st.sampled_from(["pump-1", "pump-2"])),
)
def test_results_are_independent_of_batches_restarts_and_other_devices(
    table, small_model, reference_outputs, splits, restarts, other_devices
):
    subset = table[np.isin(np.array(table.devices)[table.device], ["pump-0", *other_devices])]
    splits, restarts = ({line % len(subset) for line in lines} for lines in (splits, restarts))
    np.testing.assert_equal(
        collect_outputs(subset, small_model, splits, restarts), reference_outputs
    )
