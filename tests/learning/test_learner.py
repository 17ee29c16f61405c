import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from stream import api
from stream.batches.training import TrainingRows
from stream.config import Config
from stream.config.root import merge_settings
from stream.learning.fine_tuner import FineTuner
from stream.learning.learner import Learner
from tests.fixtures.models import SETTINGS, START, make_waves

LEARNING = merge_settings(SETTINGS, {"learning": {"enabled": True, "every": 200, "effort": 0.4}})
CONFIG = Config.from_settings(LEARNING)
#: A CARD without pretraining fits one period only, which makes the gate's verdicts clear-cut.
FROM_SCRATCH = {"model": {"pretrained": False}}


@pytest.fixture(scope="module")
def scratch_model():
    settings = merge_settings(SETTINGS, FROM_SCRATCH | {"learning": {"effort": 0.35}})
    return api.fit(make_waves(400, device_count=2, seed=99), settings)


def make_training_rows(frame, learnable=True):
    values = frame.select("temp", "rpm", "flow").to_numpy(order="c")
    is_learnable = np.broadcast_to(learnable, len(frame))
    return TrainingRows(frame["device"].to_numpy(), frame["time"].to_numpy(), values, is_learnable)


def step_and_list_actions(learner, rows):
    return [event.action for event, _ in learner.step([rows]) if event.action != "refitted"]


def test_truncating_input_changes_no_earlier_output():
    frame = make_waves(900)
    full, truncated = api.backtest(frame, LEARNING), api.backtest(frame.head(777), LEARNING)
    assert {"refitted", "trained", "promoted"} <= {
        each["action"] for each in truncated.summary["learning"]
    }
    assert_frame_equal(full.scores.head(777), truncated.scores, check_exact=True)
    assert_frame_equal(
        full.forecasts.head(len(truncated.forecasts)), truncated.forecasts, check_exact=True
    )


def test_first_version_is_final_when_learning_is_disabled():
    summary = api.backtest(
        make_waves(900), merge_settings(LEARNING, {"learning": {"enabled": False}})
    ).summary
    assert [each["action"] for each in summary["learning"]] == ["trained"]
    assert len(summary["model_versions"]) == 1


def test_fine_tuning_adapts_to_regime_change(small_model):
    def compute_mse(enabled):
        config = merge_settings(
            LEARNING, {"learning": {"enabled": enabled}, "forecast": {"members": ["network"]}}
        )
        result = api.backtest(make_waves(1000, period=13), config, small_model, forecasts=False)
        return result.summary["errors"]["forecast"]["mse"]

    assert compute_mse(True) < 0.95 * compute_mse(False)


@pytest.mark.parametrize("corrupt", [lambda weights: weights * np.nan, lambda weights: weights * 3])
def test_diverged_candidate_is_rejected(small_model, monkeypatch, corrupt):
    def fine_tune(trainer, weights, split):
        return corrupt(weights), trainer.compute_validation_loss(corrupt(weights), split)

    monkeypatch.setattr(FineTuner, "fine_tune", fine_tune)
    learner = Learner(CONFIG, small_model)
    assert step_and_list_actions(learner, make_training_rows(make_waves(200))) == ["rejected"]
    np.testing.assert_array_equal(learner.version.weights["card"], small_model.weights["card"])


def test_candidate_trained_on_poisoned_rows_is_rejected(small_model):
    frame = pl.concat([make_waves(200, period=7).head(128), make_waves(200).tail(72)])
    learner = Learner(
        CONFIG.with_overrides({"learning": {"effort": 2}}),
        api.fit(make_waves(600), merge_settings(SETTINGS, {"learning": {"effort": 0.6}})),
    )
    assert step_and_list_actions(learner, make_training_rows(frame)) == ["rejected"]


def test_promotion_with_worse_live_loss_is_rolled_back(scratch_model):
    learner = Learner(
        CONFIG.with_overrides(FROM_SCRATCH | {"learning": {"effort": 2}}), scratch_model
    )
    assert step_and_list_actions(learner, make_training_rows(make_waves(200, period=7))) == [
        "promoted"
    ]
    assert step_and_list_actions(learner, make_training_rows(make_waves(320).tail(120))) == [
        "rolled_back"
    ]
    np.testing.assert_array_equal(learner.version.weights["card"], scratch_model.weights["card"])


def test_drift_triggers_early_fine_tuning(small_model):
    learner = Learner(CONFIG, small_model)
    assert step_and_list_actions(learner, make_training_rows(make_waves(120, period=13))) == []
    assert "card, drift" in [event.reason for event, _ in learner.step(drift_detected=True)]


def test_rejections_defer_fine_tuning_across_a_restart(small_model, monkeypatch):
    monkeypatch.setattr(FineTuner, "fine_tune", lambda _, weights, split: (weights, np.inf))
    learner, rows = Learner(CONFIG, small_model), make_training_rows(make_waves(600))
    assert step_and_list_actions(learner, rows[:200]) == ["rejected"]
    restored = Learner(CONFIG, learner.version)
    restored.restore_state(learner.export_state())
    assert {event.action for event, _ in restored.step([rows[200:400]])} == {"refitted"}
    assert step_and_list_actions(restored, rows[400:]) == ["rejected"]


def test_unlearnable_rows_do_not_affect_training(small_model):
    def train_version_id(fault_size):
        fault = np.isin(np.arange(250), range(100, 130))
        learner = Learner(CONFIG, small_model)
        step_and_list_actions(
            learner,
            make_training_rows(
                make_waves(250, period=13).with_columns(pl.col("temp") + fault_size * fault), ~fault
            ),
        )
        return learner.version.id

    assert train_version_id(0) == train_version_id(1000) != small_model.id


def test_few_rows_do_not_replace_linear_coefficients(small_model):
    learner = Learner(CONFIG, small_model)
    assert learner.step([make_training_rows(make_waves(70))]) == []


def test_replay_buffer_is_bounded_rotates_devices_and_keeps_all_ages():
    learner = Learner(CONFIG.with_overrides({"learning": {"memory": "1MiB"}}))
    rows, tracked = make_training_rows(make_waves(6000, device_count=40)), set()
    for start in range(0, len(rows), 4000):
        learner.add_examples([rows[start : start + 4000]])
        tracked |= set(learner._buffer.devices)
        assert learner._buffer.count_rows() * 32 <= 1.1 * 2**20
    ages = [(segment.time[0] - START) / 60_000 for _, segment in learner._buffer.reservoir]
    assert len(tracked) > 2 * learner._buffer.max_device_count
    assert min(ages) < 2000 < 4000 < max(ages)


def test_state_survives_restart_with_changed_channels():
    learner = Learner(CONFIG)
    learner.add_examples([make_training_rows(make_waves(1500, device_count=2))])
    restored = Learner(Config.from_settings(LEARNING | {"channels": ["flow", "new", "temp"]}))
    restored.restore_state(learner.export_state())
    before, after = (
        each._buffer.consume_rows("networks", include_reservoir=True)
        for each in (learner, restored)
    )
    np.testing.assert_array_equal(after[0].rows.values[:, [0, 2]], before[0].rows.values[:, [2, 0]])
    np.testing.assert_array_equal(after[1], before[1])
    assert np.isnan(after[0].rows.values[:, 1]).all()


def test_repeated_rows_are_buffered_once():
    learner, rows = Learner(CONFIG), make_training_rows(make_waves(100))
    learner.add_examples([rows[:60], TrainingRows.concatenate([rows[50:80], rows[70:]])])
    np.testing.assert_array_equal(
        learner._buffer.build_dataset(include_reservoir=False).rows.time, rows.time
    )


def test_restored_learner_makes_the_same_decisions_including_the_rollback(scratch_model):
    config = CONFIG.with_overrides(FROM_SCRATCH | {"learning": {"effort": 2}})
    learner = Learner(config, scratch_model)
    first_rows = make_training_rows(make_waves(200, period=7))
    assert step_and_list_actions(learner, first_rows) == ["promoted"]
    restored = Learner(config)
    restored.restore_state(learner.export_state())
    restored.adopt_version(learner.version)
    assert restored._buffer.newest_time == first_rows.time[-1]
    rows = make_training_rows(make_waves(420).tail(220))
    events = [[event for event, _ in each.step([rows])] for each in (learner, restored)]
    assert events[0] == events[1]
    assert events[0][0].action == "rolled_back"


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize("learnable_count", [0, 150])
def test_history_whose_later_rows_are_faulty_gives_a_version(pretrained, learnable_count):
    learner = Learner(CONFIG.with_overrides({"model": {"pretrained": pretrained}}))
    learner.fit_history(make_training_rows(make_waves(300), np.arange(300) < learnable_count))
    assert learner.version.network == ("card" if pretrained else None)


def test_pretrained_card_challenges_one_from_an_earlier_release(scratch_model):
    learner, rows = Learner(CONFIG, scratch_model), make_training_rows(make_waves(250, period=13))
    assert step_and_list_actions(learner, rows) == ["promoted"]
    assert learner.version.default_architecture.pretrained
