"""When the networks train. It counts steps of event time, and backs off while runs gain nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stream.learning.promotion_gate import GateResult

#: Networks are retrained from scratch each time the replay buffer has grown by this factor.
_RETRAIN_GROWTH_FACTOR = 4
#: A first long-context network that was rejected is retried after growth by this factor.
_RETRY_GROWTH_FACTOR = 1.5
#: A promotion ends the backoff if its loss divided by the serving network's is below this.
_MAX_RESET_LOSS_RATIO = 0.98
#: An interval doubles at most this many times.
_MAX_BACKOFF_EXPONENT = 3

type TrainingCause = Literal["more history", "drift", "schedule"]


@dataclass
class TrainingSchedule:
    """The fields are stored with the trainer's state, in this order."""

    #: Drift was detected since a run was last due.
    is_drift_pending: bool = False
    #: The buffer's row count when all networks last trained from scratch, promoted or not.
    retrain_row_count: int = 0
    #: The buffer's row count when any candidate last trained from scratch.
    attempt_row_count: int = 0
    #: The base-2 logarithms of the factors on the regular interval and on the drift interval.
    regular_backoff_exponent: int = 0
    drift_backoff_exponent: int = 0
    #: The steps of the runs that were deferred since the last one, and whether they had drift.
    deferred_step_count: int = 0
    is_drift_deferred: bool = False

    @property
    def has_drift(self) -> bool:
        return self.is_drift_pending or self.is_drift_deferred

    def should_retrain(self, row_count: int) -> bool:
        """Return whether a buffer of `row_count` rows calls for training from scratch."""
        return row_count >= _RETRAIN_GROWTH_FACTOR * self.retrain_row_count

    def can_retry(self, row_count: int) -> bool:
        """Return whether a buffer of `row_count` rows justifies retrying a missing network."""
        return row_count >= _RETRY_GROWTH_FACTOR * self.attempt_row_count

    def claim_run(
        self, new_step_count: int, regular_interval: int, drift_interval: int, *, is_forced: bool
    ) -> TrainingCause | None:
        """Return the cause of a run that is due, or None if the backoff defers it.

        `new_step_count` counts from the previous call. The intervals are those without backoff.
        """
        has_drift = self.has_drift
        if not has_drift:
            self.drift_backoff_exponent = max(self.drift_backoff_exponent - 1, 0)
        step_count, self.is_drift_pending = self.deferred_step_count + new_step_count, False
        interval = regular_interval << self.regular_backoff_exponent
        if has_drift:
            interval = min(interval, drift_interval << self.drift_backoff_exponent)
        if step_count < interval and not is_forced:
            self.deferred_step_count, self.is_drift_deferred = step_count, has_drift
            return None
        self.deferred_step_count, self.is_drift_deferred = 0, False
        return "drift" if has_drift else "schedule"

    def record_results(
        self, results: Sequence[GateResult], cause: TrainingCause | None = None
    ) -> None:
        """Adapt the intervals to the `results` of a run, or of a rollback, which has no `cause`.

        A candidate from scratch that loses says nothing about fine-tuning the serving network.
        """
        promotions = [result for result in results if result.action == "promoted"]
        if any(
            each.candidate_loss < _MAX_RESET_LOSS_RATIO * each.serving_loss for each in promotions
        ):
            self.regular_backoff_exponent = self.drift_backoff_exponent = 0
        elif results and cause != "more history":
            self.regular_backoff_exponent = min(
                self.regular_backoff_exponent + (not promotions), _MAX_BACKOFF_EXPONENT
            )
            self.drift_backoff_exponent = min(
                self.drift_backoff_exponent + (cause == "drift"), _MAX_BACKOFF_EXPONENT
            )
