"""The learning loop: receives rows, and decides when a new model version should serve.

It has no I/O and no clock. Its schedule counts rows, so a backtest and a live trainer behave
identically, and a device with a wrong clock cannot affect it.
"""

from collections.abc import Iterable
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from stream.batches.base import IntArray
from stream.batches.training import LearningAction, LearningEvent, TrainingRows
from stream.config import Config
from stream.learning import first_version
from stream.learning.json_arrays import decode_json, encode_json
from stream.learning.network_trainer import ProgressTracker
from stream.learning.promotion_gate import GateResult, PromotionGate
from stream.learning.replay_buffer import PURPOSES, Purpose, ReplayBuffer
from stream.learning.training_plan import split_dataset
from stream.learning.training_schedule import TrainingCause, TrainingSchedule
from stream.migrations.trainer_state import TRAINER_STATE
from stream.models.architecture import choose_architecture
from stream.models.dataset import WindowDataset
from stream.models.forecasters.members import create_members
from stream.models.forecasters.networks import DEFAULT_NETWORK
from stream.models.forecasters.seasonal import SeasonalForecaster
from stream.models.reconstruction.learner import HeadLearner
from stream.models.version import ModelVersion

#: The minimum data for the first training of the non-neural members.
_MIN_MEMBER_ROWS = 64
_MEMBER_UPDATES_PER_FINE_TUNE = 4


class Decision(NamedTuple):
    event: LearningEvent
    #: The version to publish, or None if the serving version is unchanged.
    version: ModelVersion | None


class Learner:
    """Call `step` with new rows, and serve the versions in the decisions that it returns."""

    def __init__(self, config: Config, version: ModelVersion | None = None) -> None:
        self.config, self.version = config, version
        self._buffer, self._members = ReplayBuffer(config), create_members(config)
        self._head_learner = HeadLearner(config, version.reconstruction_head if version else None)
        self._gate = PromotionGate(config)
        self._schedule = TrainingSchedule(retrain_row_count=version.metadata.rows if version else 0)
        #: The version that served when the restored state was exported.
        self._restored_version_id: str | None = None
        #: The number of each segment's newest rows on which a candidate is validated.
        self._validation_row_count = max(config.learning.every // 5, config.forecast.horizon)

    @property
    def _serving(self) -> ModelVersion:
        """`version`, for the methods that run only once it exists."""
        assert self.version
        return self.version

    @property
    def _has_network(self) -> bool:
        return bool(self.version and self.version.network)

    @property
    def is_active(self) -> bool:
        """Whether `step` can still produce a version."""
        return self.config.learning.enabled or not self._has_network

    @property
    def progress(self) -> float:
        """The fraction, from 0 to 1, of the rows that the first network needs."""
        return 1.0 if self._has_network else self._get_readiness(DEFAULT_NETWORK)

    def add_examples(
        self, batches: Iterable[TrainingRows], *, drift_detected: bool = False
    ) -> None:
        """Buffer `batches` without training. `drift_detected` makes the next fine-tune earlier."""
        for rows in batches:
            self._buffer.add_rows(rows)
            self._head_learner.add_rows(rows)
        self._schedule.is_drift_pending |= drift_detected

    def step(
        self, batches: Iterable[TrainingRows] = (), *, drift_detected: bool = False
    ) -> list[Decision]:
        """Call `add_examples`, then run the training that is due.

        Return the decisions in order. The last one that has a version determines what serves.
        """
        self.add_examples(batches, drift_detected=drift_detected)
        return self._train_head() + self._train_forecasters()

    def _train_head(self) -> list[Decision]:
        if self.is_active and self._head_learner.train_if_due() and self.version:
            return [self._record_decision("refitted", self.version, "reconstruction head")]
        return []

    def _train_forecasters(self) -> list[Decision]:
        if not self._has_network:
            return self._train_initial_version()
        if not self.config.learning.enabled:
            return []
        interval, row_count = self.config.learning.every, self._buffer.count_rows()
        decisions, new_steps = [], self._count_new_steps("networks")
        if new_steps >= self._validation_row_count and self._gate.has_pending_check:
            decisions += self._roll_back_regressions()
        should_retrain = self._schedule.should_retrain(row_count)
        is_forced = should_retrain or bool(self._get_missing_networks())
        is_due = is_forced or self._schedule.has_drift or new_steps >= interval
        if is_due and new_steps >= (min_interval := 2 * self._validation_row_count):
            cause = self._schedule.claim_run(new_steps, interval, min_interval, is_forced=is_forced)
            decisions += self._run_training("more history" if should_retrain else cause)
        interval = min(interval, max(row_count, _MEMBER_UPDATES_PER_FINE_TUNE * _MIN_MEMBER_ROWS))
        if self._count_new_steps("members") >= interval // _MEMBER_UPDATES_PER_FINE_TUNE:
            decisions += self._update_members()
        return decisions

    def fit_history(
        self, rows: TrainingRows, track_progress: ProgressTracker = iter
    ) -> LearningEvent:
        """Train the first version on all of `rows`, or raise `UserError` if they are too few."""
        self.add_examples([rows])
        self._head_learner.train_if_due()
        dataset = first_version.build_history_dataset(self.config, rows)
        decision = self._train_first_networks(dataset, track_progress)
        # Too many of the rows may be faulty for a network. The members then serve until more come.
        return (decision or self._record_decision("refitted", self._fit_members(dataset))).event

    def mark_rows_consumed(self) -> None:
        """Exclude the rows buffered so far from the counts that schedule training."""
        self._buffer.mark_consumed(*PURPOSES)

    def adopt_version(self, version: ModelVersion) -> None:
        """Continue from a version that was published or pinned elsewhere."""
        if not self.version or version.id != self.version.id:
            self.version = version
            if version.id != self._restored_version_id:
                self._schedule.retrain_row_count = version.metadata.rows
            self._head_learner.head = version.reconstruction_head

    def _get_readiness(self, kind: str) -> float:
        return first_version.compute_readiness(self.config, kind, self._buffer.count_usable_rows())

    def _count_new_steps(self, purpose: Purpose) -> int:
        return int(self._buffer.count_new_rows(purpose).max(initial=0))

    def _record_decision(
        self,
        action: LearningAction,
        version: ModelVersion | None,
        reason: str = "",
        **losses: float | None,
    ) -> Decision:
        """Make `version`, if given, the serving one. Non-finite `losses` are omitted."""
        if version:
            version = replace(version, reconstruction_head=self._head_learner.head)
            version = self.version = version.with_metadata(
                parent=self.version.id if self.version else None, time=self._buffer.newest_time
            )
        losses = {name: loss for name, loss in losses.items() if loss is not None and loss < np.inf}
        model_id = self.version.id if self.version else None
        event = LearningEvent(
            action=action, time=self._buffer.newest_time, model=model_id, reason=reason, **losses
        )
        return Decision(event, version)

    def _train_initial_version(self) -> list[Decision]:
        """Train the first networks if there are enough rows, or else only the members."""
        if self.progress >= 1 and self._count_new_steps("networks"):
            dataset = self._buffer.build_dataset(include_reservoir=True)
            if decision := self._train_first_networks(dataset):
                return [decision]
        if (
            self._count_new_steps("members") < _MIN_MEMBER_ROWS
            or self._buffer.count_usable_rows().max() < _MIN_MEMBER_ROWS
            or not self.config.learning.enabled
        ):
            return []
        dataset, _ = self._buffer.consume_rows("members", include_reservoir=True)
        return [self._record_decision("refitted", self._fit_members(dataset))]

    def _fit_members(self, dataset: WindowDataset) -> ModelVersion:
        members, time = self._members.values(), self._buffer.newest_time
        return first_version.fit_members(self.config, members, dataset, time)

    def _train_first_networks(
        self, dataset: WindowDataset, track_progress: ProgressTracker = iter
    ) -> Decision | None:
        """Train a complete version. Return None if the scoring network cannot be trained."""
        self.mark_rows_consumed()
        version = first_version.add_first_networks(
            self.config, self._gate, dataset, self._fit_members(dataset), track_progress
        )
        if DEFAULT_NETWORK not in version.weights:
            return None
        self._schedule.retrain_row_count = len(dataset.rows.time)
        return self._record_decision(
            "trained", version, candidate_loss=version.metadata.validation_loss
        )

    def _update_members(self) -> list[Decision]:
        version = self._serving
        dataset, new_row_counts = self._buffer.consume_rows("members", include_reservoir=False)
        for member in self._members.values():
            if member.is_enabled:
                version = member.fit_incrementally(dataset, new_row_counts, version)
        return [] if version is self._serving else [self._record_decision("refitted", version)]

    def _run_training(self, cause: TrainingCause | None) -> list[Decision]:
        """Refit the seasonal member, then train the networks. A deferred run has no `cause`."""
        kinds = [*self._serving.weights, *self._get_missing_networks()]
        dataset, new_row_counts = self._buffer.consume_rows("networks", include_reservoir=True)
        decisions = self._refit_seasonal_and_scale(dataset, self._serving)
        if cause:
            return decisions + self._train_candidates(kinds, dataset, new_row_counts, cause)
        # Without any decision, the monitor would report the trainer as stalled.
        return decisions or [self._record_decision("refitted", None, "fine-tuning deferred")]

    def _train_candidates(
        self,
        kinds: list[str],
        dataset: WindowDataset,
        new_row_counts: IntArray,
        cause: TrainingCause,
    ) -> list[Decision]:
        """Train a candidate of each kind, validated on rows that no network has trained on."""
        row_count, decisions, gate_results = len(dataset.rows.time), [], []
        validation_row_counts = np.minimum(new_row_counts // 2, self._validation_row_count)
        if from_scratch := cause == "more history":
            self._schedule.retrain_row_count = row_count
        for kind in kinds:
            architecture = choose_architecture(self.config, kind, row_count)
            serving = self._serving.metadata.architectures.get(kind)
            # After an upgrade, the pretrained CARD challenges one that was trained from scratch.
            is_upgrade = architecture.pretrained and not self._schedule.attempt_row_count
            if serving and not from_scratch and (serving.pretrained or not is_upgrade):
                architecture, recent_row_counts = serving, new_row_counts
            else:
                recent_row_counts, self._schedule.attempt_row_count = None, row_count
            if split := split_dataset(
                dataset, validation_row_counts, architecture, self._serving.scale, recent_row_counts
            ):
                gate_result = self._gate.evaluate_candidate(
                    self._serving, architecture, split, from_scratch=recent_row_counts is None
                )
                gate_results.append(gate_result)
                reason = f"{kind}, {cause}"
                decisions.append(
                    self._record_gate_result(
                        gate_result, reason, rows=self._schedule.retrain_row_count
                    )
                )
        self._schedule.record_results(gate_results, cause)
        return decisions

    def _get_missing_networks(self) -> list[str]:
        """Return the untrained kinds that have enough rows, and more than at the last attempt."""
        if not self._schedule.can_retry(self._buffer.count_rows()):
            return []
        kinds = first_version.list_network_kinds(self.config)
        missing = (kind for kind in kinds if kind not in self._serving.weights)
        return [kind for kind in missing if self._get_readiness(kind) >= 1]

    def _refit_seasonal_and_scale(
        self, dataset: WindowDataset, serving: ModelVersion
    ) -> list[Decision]:
        """Refit the seasonal member, and each channel scale that has changed more than tenfold."""
        name, scale = SeasonalForecaster.name, dataset.compute_scale()
        scale = np.where(
            np.abs(np.log10(scale) - np.log10(serving.scale)) > 1, scale, serving.scale
        )
        version = replace(self._members[name].fit(dataset, serving), scale=scale)
        is_unchanged = (
            np.array_equal(scale, serving.scale)
            and np.array_equal(version.member_parameters[name], serving.member_parameters[name])
            and version.metadata.periods == serving.metadata.periods
        )
        return [] if is_unchanged else [self._record_decision("refitted", version)]

    def _record_gate_result(
        self, gate_result: GateResult, reason: str, **metadata: int
    ) -> Decision:
        version = None
        if gate_result.network:
            architecture, weights, loss = gate_result.network
            version = self._serving.with_network(
                architecture, weights, validation_loss=loss, **metadata
            )
        losses = {
            "candidate_loss": gate_result.candidate_loss,
            "serving_loss": gate_result.serving_loss,
        }
        return self._record_decision(gate_result.action, version, reason, **losses)

    def _roll_back_regressions(self) -> list[Decision]:
        dataset = self._buffer.build_dataset(include_reservoir=False)
        new_row_counts = self._buffer.count_new_rows("networks")
        gate_results = list(self._gate.find_regressions(self._serving, dataset, new_row_counts))
        self._schedule.record_results(gate_results)
        return [
            self._record_gate_result(gate_result, f"{gate_result.network[0].kind}, worse live")
            for gate_result in gate_results
            if gate_result.network
        ]

    def export_state(self) -> bytes:
        """Return all that later decisions depend on, except `version`, as safetensors."""
        header = {
            "format": TRAINER_STATE.version,
            "step": self.config.step_ms,
            "channels": self.config.channel_names,
            "devices": list(self._buffer.devices),
            "schedule": astuple(self._schedule),
            "version": self.version.id if self.version else None,
        }
        arrays = {"about": encode_json(header)}
        arrays |= self._head_learner.export_arrays() | self._gate.export_arrays()
        for member in self._members.values():
            arrays |= member.export_arrays()
        return safetensors.numpy.save(arrays | self._buffer.export_arrays())

    def restore_state(self, data: bytes) -> None:
        """Restore the result of `export_state`, or raise `UnsupportedFormatError`.

        Channels are matched by name. State that was stored with another step is discarded.
        """
        arrays = safetensors.numpy.load(data)
        header = decode_json(arrays["about"])
        arrays = TRAINER_STATE.migrate_document(arrays, header["format"], "the sample topic")
        if header["step"] != self.config.step_ms:
            return
        if "values" in arrays:
            columns = {name: index for index, name in enumerate(header["channels"])}
            # A new channel gets index -1: an appended column of NaN.
            padded = np.pad(arrays["values"], ((0, 0), (0, 1)), constant_values=np.nan)
            arrays["values"] = padded.take(
                [columns.get(name, -1) for name in self.config.channels], axis=1
            )
        self._head_learner.restore_arrays(arrays)
        self._gate.restore_arrays(arrays)
        if "schedule" in header:
            self._schedule = TrainingSchedule(*header["schedule"])
            self._restored_version_id = header["version"]
        self._buffer.restore_arrays(header["devices"], arrays)
        for member in self._members.values():
            member.restore_arrays(arrays)
