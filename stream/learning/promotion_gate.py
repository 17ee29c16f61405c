"""Decides whether a trained network may serve, and whether it should go on serving."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import Float32Array, IntArray
from stream.batches.training import LearningAction
from stream.config import Config
from stream.learning.fine_tuner import FineTuner
from stream.learning.json_arrays import decode_json, encode_json
from stream.learning.network_trainer import NetworkTrainer
from stream.learning.training_plan import (
    MAX_PROMOTION_LOSS_RATIO,
    TrainValidationSplit,
    split_dataset,
)
from stream.models.base import Architecture
from stream.models.dataset import WindowDataset
from stream.models.forecasters.networks import DEFAULT_NETWORK
from stream.models.version import ModelVersion

#: A promoted network is rolled back if its loss divided by the replaced network's is above this.
_MIN_ROLLBACK_LOSS_RATIO = 1.02


class GateResult(NamedTuple):
    action: LearningAction
    #: The network that should serve from now on, or None to keep the serving one.
    network: tuple[Architecture, Float32Array, float] | None
    candidate_loss: float
    serving_loss: float


class _ReplacedNetwork(NamedTuple):
    architecture: Architecture
    weights: Float32Array
    #: Identifies the weights that were promoted in their place.
    successor_hash: str


def _hash_weights(weights: Float32Array) -> str:
    return hashlib.sha256(weights.tobytes()).hexdigest()


class PromotionGate:
    """Trains candidates, and keeps each replaced network until its successor has proved itself."""

    def __init__(self, config: Config) -> None:
        self._config, self._rng = config, np.random.default_rng(config.seed)
        self._trainers: dict[Architecture, FineTuner | NetworkTrainer] = {}
        #: By kind.
        self._replaced: dict[str, _ReplacedNetwork] = {}

    @property
    def has_pending_check(self) -> bool:
        return bool(self._replaced)

    def get_trainer(self, architecture: Architecture) -> FineTuner | NetworkTrainer:
        if architecture not in self._trainers:
            trainer_class = FineTuner if architecture.pretrained else NetworkTrainer
            self._trainers[architecture] = trainer_class(architecture, self._config, self._rng)
        return self._trainers[architecture]

    def evaluate_candidate(
        self,
        serving: ModelVersion,
        architecture: Architecture,
        split: TrainValidationSplit,
        *,
        from_scratch: bool,
    ) -> GateResult:
        """Train a candidate, and promote it if its validation loss is below the serving one's."""
        kind, trainer = architecture.kind, self.get_trainer(architecture)
        self._replaced.pop(kind, None)
        if from_scratch:
            weights, loss = trainer.train_from_scratch(split)
        else:
            weights, loss = trainer.fine_tune(serving.weights[kind], split)
        # A first long-context network must outperform the CARD that it would replace.
        baseline_kind = kind if kind in serving.weights else DEFAULT_NETWORK
        serving_loss = self._compute_serving_loss(serving, baseline_kind, split)
        if not loss < MAX_PROMOTION_LOSS_RATIO * serving_loss:
            return GateResult("rejected", None, loss, serving_loss)
        if kind in serving.weights:
            self._replaced[kind] = _ReplacedNetwork(
                serving.metadata.architectures[kind], serving.weights[kind], _hash_weights(weights)
            )
        return GateResult("promoted", (architecture, weights, loss), loss, serving_loss)

    def find_regressions(
        self, serving: ModelVersion, dataset: WindowDataset, new_row_counts: IntArray
    ) -> Iterator[GateResult]:
        """Yield each replaced network that beats its successor on the rows since the promotion.

        A successor that no longer serves, as after an operator's choice of version, is skipped.
        """
        replaced, self._replaced = self._replaced, {}
        for kind, (architecture, weights, successor_hash) in replaced.items():
            if (
                kind not in serving.weights
                or _hash_weights(serving.weights[kind]) != successor_hash
            ):
                continue
            if split := split_dataset(dataset, new_row_counts, architecture, serving.scale):
                loss = self.get_trainer(architecture).compute_validation_loss(weights, split)
                promoted_loss = self._compute_serving_loss(serving, kind, split)
                if promoted_loss > _MIN_ROLLBACK_LOSS_RATIO * loss:
                    yield GateResult(
                        "rolled_back", (architecture, weights, loss), promoted_loss, loss
                    )

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        """Return all that later verdicts depend on, including the pending checks."""
        header = {
            "random": self._rng.bit_generator.state,
            "replaced": [
                (each.architecture.model_dump(), each.successor_hash)
                for each in self._replaced.values()
            ],
            "trained_tokens": [
                (architecture.model_dump(), trainer.trained_tokens)
                for architecture, trainer in self._trainers.items()
                if isinstance(trainer, NetworkTrainer)
            ],
        }
        weights = {f"gate.{kind}": each.weights for kind, each in self._replaced.items()}
        return {"gate": encode_json(header), **weights}

    def restore_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Restore the result of `export_arrays`, if `arrays` has one."""
        if "gate" not in arrays:
            return
        header = decode_json(arrays["gate"])
        self._rng.bit_generator.state = header["random"]
        for fields, successor_hash in header["replaced"]:
            architecture = Architecture.model_validate(fields)
            weights = arrays[f"gate.{architecture.kind}"].copy()
            self._replaced[architecture.kind] = _ReplacedNetwork(
                architecture, weights, successor_hash
            )
        for fields, token_count in header["trained_tokens"]:
            trainer = self.get_trainer(Architecture.model_validate(fields))
            if isinstance(trainer, NetworkTrainer):
                trainer.trained_tokens = token_count

    def _compute_serving_loss(
        self, serving: ModelVersion, kind: str, split: TrainValidationSplit
    ) -> float:
        trainer = self.get_trainer(serving.metadata.architectures[kind])
        return trainer.compute_validation_loss(serving.weights[kind], split)
