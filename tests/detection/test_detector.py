"""Invariants of `AnomalyDetector`, tested without the pipeline."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stream.batches.readings import Rows
from stream.batches.scores import Scores, ScoreStatus
from stream.config import Config
from stream.config.base import MINUTE
from stream.detection.detector import AnomalyDetector
from stream.pipeline import Pipeline
from stream.sources.simulator import PumpSimulator
from stream.state.store import StateStore
from tests.detection.harness import MONDAY, make_noise


def run_detector(values, head=None, splits=(), device_count=1, step_ms=MINUTE):
    """Score `values`, assigned to devices round-robin. Restart from stored state at each split."""
    channels = [f"c{index}" for index in range(values.shape[1])]
    config = Config.from_settings({"step": f"{step_ms}ms", "channels": channels})
    names = np.array([f"d{index}" for index in range(device_count)], object)
    step_index, slot = np.divmod(np.arange(len(values)), device_count)
    rows = Rows(
        slot, names[slot], MONDAY + step_ms * step_index, values, np.zeros(values.shape, bool)
    )
    scores, alerts, records = [], [], None
    for start, end in zip([0, *splits], [*splits, len(values)], strict=True):
        store = StateStore(config)
        detector = AnomalyDetector(config, store)
        detector.activate_head(head)
        slots = (
            store.admit_devices(names) if records is None else store.restore_records(names, records)
        )
        batch_scores, batch_alerts = detector.score_rows(rows[start:end])
        scores.append(batch_scores)
        alerts += batch_alerts
        records = store.export_records(slots)
    return Scores.concatenate(scores), alerts


def make_faulty_series(row_count, seed):
    values = make_noise(row_count, seed)
    values[300:1100, 0] += 20
    values[1200:1300, 1] = values[1200, 1]
    values[np.random.default_rng(seed).random(values.shape) < 0.02] = np.nan
    return values


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3000), max_size=6).map(sorted))
def test_results_are_independent_of_batches_restarts_and_other_devices(small_model, splits):
    values, other_values = make_faulty_series(1500, 1), make_faulty_series(1500, 2)
    single_scores, alerts = run_detector(values, small_model.reconstruction_head)
    combined = np.stack([values, other_values], 1).reshape(-1, 3)
    combined_scores, combined_alerts = run_detector(
        combined, small_model.reconstruction_head, splits, device_count=2
    )
    for name, column in single_scores.get_columns().items():
        np.testing.assert_array_equal(combined_scores.get_columns()[name][::2], column)
    assert (
        len(alerts) >= 3 and [alert for alert in combined_alerts if alert.device == "d0"] == alerts
    )


def test_scores_are_causal():
    values = make_faulty_series(1500, 1)
    np.testing.assert_array_equal(
        run_detector(values[:700])[0].score, run_detector(values)[0].score[:700]
    )


@pytest.mark.parametrize(("level", "scale"), [(1e9, 1), (1e-9, 1e-10), (0, 1e12)])
def test_scores_are_invariant_to_offset_and_scale(level, scale):
    values = make_faulty_series(1500, 1)
    reference, transformed = run_detector(1 + values)[0], run_detector(level + scale * values)[0]
    np.testing.assert_allclose(transformed.score, reference.score, atol=0.01)


@given(arrays(float, (6, 3), elements=st.floats(allow_infinity=False)), st.integers(0, 300))
def test_extreme_values_give_finite_scores(small_model, extreme_values, start_row):
    values = make_noise(400)
    values[start_row : start_row + 6] = extreme_values
    scores, _ = run_detector(values, small_model.reconstruction_head)
    is_scored = scores.status == ScoreStatus.OK
    assert (
        is_scored[-1]
        and np.isfinite(scores.score[is_scored]).all()
        and (scores.score[is_scored] > 0).all()
    )
    assert np.isfinite(scores.share).all()


def test_absent_new_and_dropped_channels_are_not_anomalous():
    values = make_noise(2000, channel_count=4)
    values[:, 1] += 10 * values[:, 0]
    values[:, 3], values[:900, 2], values[1500:, 1] = np.nan, np.nan, np.nan
    assert (run_detector(values)[0].score[900:] < 1).all()


def test_spike_in_one_of_200_channels_is_attributed():
    values = make_noise(700, channel_count=200)
    values[600, 150] = 10
    scores, _ = run_detector(values)
    assert scores.score[600] >= 1 and scores.channel[600, 0] == 150
    assert (scores.score >= 1).mean() < 0.02


def test_healthy_fleet_opens_at_most_one_incident_per_100_000_rows():
    simulator = PumpSimulator(50, seed=3)
    _, alerts = run_detector(
        simulator.generate_rows(0, 4000)[2], device_count=50, step_ms=simulator.step_ms
    )
    assert sum(alert.event == "opened" for alert in alerts) <= 2


def test_state_size_is_linear_in_channel_count():
    def get_state_bytes(channel_count):
        config = Config.from_settings(
            {"step": "1m", "channels": list(map(str, range(channel_count)))}
        )
        store = StateStore(config)
        AnomalyDetector(config, store)
        return store.bytes_per_device

    assert get_state_bytes(7) < 35_000 and get_state_bytes(1000) < 10.1 * get_state_bytes(100)


@pytest.mark.parametrize("step", ["100ms", "1s", "1m", "1h", "1d"])
def test_device_with_seven_channels_takes_at_most_64_kilobytes(step):
    config = Config.from_settings({"step": step, "channels": list("abcdefg")})
    assert Pipeline(config).store.bytes_per_device <= 64_000


@pytest.mark.parametrize("row", [0, 1, 20])
def test_extreme_early_reading_is_forgotten_within_the_warm_up(row):
    values = 50 + make_noise(600)
    values[row, 0], values[500, 0] = 1e25, 60
    scores, alerts = run_detector(values)
    assert 100 + np.flatnonzero(scores.score[100:] >= 1)[0] == 500 and alerts == []


def test_added_input_channel_leaves_the_other_channels_warm():
    wind = 8 + 3 * np.sin(np.arange(1700) / 23) + 0.5 * make_noise(1700, 1)[:, 0]
    values = np.stack([wind**2 + make_noise(1700)[:, 0], wind, make_noise(1700, 2)[:, 0]], axis=1)
    values[1650:, 0] -= 30
    channels = {"power": {}, "wind": {"input_only": True}}
    records = layout = None
    for start, end in ((0, 1500), (1500, 1700)):
        config = Config.from_settings({"step": "1m", "channels": channels})
        store = StateStore(config)
        detector = AnomalyDetector(config, store)
        slots = (
            store.restore_records(["d"], records, layout) if layout else store.admit_devices(["d"])
        )
        some = values[start:end, : len(channels)]
        times, row_slots = MONDAY + MINUTE * np.arange(start, end), np.repeat(slots, end - start)
        rows = Rows(row_slots, store.device_names[row_slots], times, some, np.isnan(some))
        scores, alerts = detector.score_rows(rows, is_history=not layout)
        records, layout = store.export_records(slots), store.get_layout()
        channels = channels | {"ambient": {"input_only": True}}
    assert (scores.status == ScoreStatus.OK).all()
    assert (scores.score[:150] >= 1).mean() < 0.02 and (scores.score[152:] >= 1).all()
    assert [alert.started for alert in alerts] == [times[150]]
