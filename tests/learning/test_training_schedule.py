import numpy as np
import pytest

from stream.learning.promotion_gate import GateResult
from stream.learning.training_schedule import TrainingSchedule

REGULAR_INTERVAL, DRIFT_INTERVAL = 1000, 400


def list_run_intervals(schedule, loss_ratios, has_drift):
    """Return the steps before each run. A run's candidate has the next of `loss_ratios`."""
    times, time = [0], 0
    for ratio in loss_ratios:
        cause = None
        while not cause:
            schedule.is_drift_pending = has_drift
            step_count = DRIFT_INTERVAL if has_drift else REGULAR_INTERVAL
            time += step_count
            cause = schedule.claim_run(
                step_count, REGULAR_INTERVAL, DRIFT_INTERVAL, is_forced=False
            )
        result = GateResult("promoted" if ratio < 0.995 else "rejected", None, ratio, 1)
        schedule.record_results([result], cause)
        times.append(time)
    return np.diff(times).tolist()


@pytest.mark.parametrize(
    ("has_drift", "interval"), [(False, REGULAR_INTERVAL), (True, DRIFT_INTERVAL)]
)
def test_backoff_is_exponential_bounded_and_reset_by_a_gain(has_drift, interval):
    intervals = list_run_intervals(TrainingSchedule(), [1, 1, 1, 1, 0.9, 1], has_drift)
    assert intervals == [factor * interval for factor in (1, 2, 4, 8, 8, 1)]


def test_small_gains_back_off_only_runs_on_drift():
    assert list_run_intervals(TrainingSchedule(), [0.99] * 3, False) == [1000] * 3
    assert list_run_intervals(TrainingSchedule(), [0.99] * 3, True) == [400, 800, 1200]


def test_rejected_training_from_scratch_causes_no_backoff():
    schedule = TrainingSchedule()
    schedule.record_results([GateResult("rejected", None, 1, 1)], "more history")
    assert list_run_intervals(schedule, [1], False) == [REGULAR_INTERVAL]


def test_drift_after_a_stable_period_is_not_deferred():
    schedule = TrainingSchedule()
    list_run_intervals(schedule, [1] * 4, True)
    list_run_intervals(schedule, [1], False)
    assert list_run_intervals(schedule, [1], True) == [DRIFT_INTERVAL]


def test_deferred_drift_runs_without_another_drift():
    schedule = TrainingSchedule(True, regular_backoff_exponent=3, drift_backoff_exponent=1)
    causes = [
        schedule.claim_run(step_count, REGULAR_INTERVAL, DRIFT_INTERVAL, is_forced=False)
        for step_count in (400, 1000, 1000)
    ]
    assert causes == [None, "drift", None]


def test_deferred_drift_stays_due_and_runs_at_its_backed_off_interval():
    schedule, causes = TrainingSchedule(True, drift_backoff_exponent=2), []
    while schedule.has_drift:
        causes.append(schedule.claim_run(DRIFT_INTERVAL, 10_000, DRIFT_INTERVAL, is_forced=False))
    assert causes == [None, None, None, "drift"]
