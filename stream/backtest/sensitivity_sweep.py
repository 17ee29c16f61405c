"""Reruns the detector of a backtest at other values of `detection.sensitivity`.

Scores cannot simply be rescaled, because the rows that are flagged determine what the baselines
learn. Each rerun uses the backtest's model versions. A separate backtest gives the same incidents,
unless it fine-tunes: it then excludes other rows from training.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream.batches.alerts import Alert
from stream.batches.base import FloatArray
from stream.batches.readings import Labels, Rows
from stream.config import Config
from stream.detection.detector import AnomalyDetector
from stream.models.reconstruction.head import ReconstructionHead
from stream.models.version import ModelVersion
from stream.process.progress_bars import create_progress_bar
from stream.state.device_overrides import DeviceOverrides
from stream.state.store import StateStore

#: Multiples of the configured sensitivity.
_SENSITIVITY_FACTORS = 0.5, 0.7, 1.4, 2


class DetectorRun(NamedTuple):
    sensitivity: float
    #: By streamed row.
    score: FloatArray
    alerts: list[Alert]


class SensitivitySweep:
    """Pass the rows to `add_rows` in the order of scoring, then iterate over `run_detectors`."""

    def __init__(self, config: Config, get_labels: Callable[[list[str]], list[Labels]]) -> None:
        self._config, self._get_labels = config, get_labels
        #: Rows, the head that reconstructed them, and whether they are history.
        self._batches: list[tuple[Rows, ReconstructionHead | None, bool]] = []

    def add_rows(self, rows: Rows, version: ModelVersion | None, *, is_history: bool) -> None:
        if len(rows):
            head = version.reconstruction_head if version else None
            self._batches.append((rows, head, is_history))

    def run_detectors(self) -> Iterator[DetectorRun]:
        with create_progress_bar("Comparing sensitivities", len(_SENSITIVITY_FACTORS)) as progress:
            for factor in _SENSITIVITY_FACTORS:
                yield self._run_detector(float(f"{factor * self._config.detection.sensitivity:g}"))
                progress.update(1)

    def _run_detector(self, sensitivity: float) -> DetectorRun:
        config = self._config.with_overrides({"detection": {"sensitivity": sensitivity}})
        store = StateStore(config)
        overrides = DeviceOverrides(
            config, store, lambda slots: self._get_labels(store.device_names[slots].tolist())
        )
        detector, active_head = AnomalyDetector(config, store, overrides), None
        score_chunks, alerts = [], []
        for rows, head, is_history in self._batches:
            if head is not active_head:
                detector.activate_head(active_head := head)
            devices = rows.device.tolist()
            store.admit_devices(list(dict.fromkeys(devices)))
            scores, batch_alerts = detector.score_rows(
                replace(rows, slot=store.find_slots(devices)), is_history=is_history
            )
            if not is_history:
                score_chunks.append(scores.score)
                alerts += batch_alerts
        return DetectorRun(sensitivity, np.concatenate(score_chunks, dtype=float), alerts)
