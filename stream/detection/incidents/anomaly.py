"""The state machine that turns anomalous rows into incidents."""

import math
from typing import Annotated

import numpy as np

from stream.batches.base import Float32Array, FloatArray, IntArray
from stream.batches.scores import ANOMALY_THRESHOLD, TOP_CHANNEL_COUNT
from stream.detection.context import RowContext
from stream.detection.parameters import DetectorParameters
from stream.jit import Float32, Int32, Record, inner_kernel

#: The evidence that opens an incident. An anomalous row adds the base gain, plus the slope times
#: the logarithm of its absolute score.
_MIN_EVIDENCE_THRESHOLD = 3.0
_BASE_GAIN = 0.4
_GAIN_SLOPE = 1.65
_MAX_GAIN = 3.0
#: One row opens an incident from this absolute score on, if its score is also above that of all
#: earlier episodes. That record decays over this many rows.
_MIN_RECORD_SCORE = 2.2
_RECORD_DECAY_ROWS = 20_000.0
#: Each short excursion raises a device's evidence threshold by at most this factor, to this limit.
_MAX_THRESHOLD_GROWTH = 2.0
_MAX_EVIDENCE_THRESHOLD = 15.0
#: The time constant of its decay. A shorter one would alert on every gust at a weather station.
_THRESHOLD_DECAY_ROWS = 60_000.0
#: An episode ends after this many consecutive rows below this score.
_RECOVERY_ROWS = 30
RECOVERY_SCORE = 0.7

NO_EVENT, OPENED, UPDATED, RESOLVED = range(4)


class Explanation(Record):
    #: The index in `TERMS` of the term that gave the top channel the most evidence.
    term: Int32
    #: By rank, padded with -1.
    channel: Annotated[IntArray, (np.int64, TOP_CHANNEL_COUNT)]
    share: Annotated[Float32Array, (np.float32, TOP_CHANNEL_COUNT)]
    actual: Annotated[FloatArray, (np.float64, TOP_CHANNEL_COUNT)]
    expected: Annotated[FloatArray, (np.float64, TOP_CHANNEL_COUNT)]
    lower: Annotated[FloatArray, (np.float64, TOP_CHANNEL_COUNT)]
    upper: Annotated[FloatArray, (np.float64, TOP_CHANNEL_COUNT)]


class AnomalyIncident(Record):
    """An incident consists of one or more episodes: runs of anomalous rows."""

    is_open: bool
    is_episode_active: bool
    #: A persistent change keeps the incident open.
    is_persistent: bool
    #: The previous row was history, whose evidence opens no incident.
    was_history: bool
    start_time: int
    peak_score: Float32
    #: The current episode's highest score, and that row's explanation with channel name hashes.
    episode_peak_score: Float32
    explanation: Explanation
    evidence: Float32
    peak_evidence: Float32
    #: Added to `_MIN_EVIDENCE_THRESHOLD`.
    evidence_threshold_offset: Float32
    recovered_row_count: Int32
    #: The decayed highest score before the last recovery, and the highest one since.
    record_score: Float32
    recent_peak_score: Float32


@inner_kernel
def accumulate_evidence(
    incident: AnomalyIncident, parameters: DetectorParameters, score: float,
    threshold_ratio: float, row: RowContext, is_out_of_range: bool,
) -> bool:  # fmt: skip
    """Add a row's `score`. Return whether it is the episode's peak, whose explanation is stored.

    The absolute score, `score` times `threshold_ratio`, is that of a device with Gaussian noise.
    A row does not count towards recovery while the incident's top channel `is_out_of_range`. With
    `open_after`, the evidence is the number of anomalous steps less the number of normal ones.
    """
    if incident.was_history and not row.is_history:
        incident.evidence = 0
        incident.record_score = max(incident.record_score, incident.recent_peak_score)
    incident.was_history, offset = row.is_history, incident.evidence_threshold_offset
    incident.evidence_threshold_offset = max(
        offset - (offset + _MIN_EVIDENCE_THRESHOLD) / _THRESHOLD_DECAY_ROWS, 0
    )
    if score >= RECOVERY_SCORE or is_out_of_range:
        incident.recovered_row_count = 0
    else:
        is_timed = parameters.resolve_row_count and incident.recovered_row_count
        row_count = incident.recovered_row_count + (row.step_count if is_timed else 1)
        incident.recovered_row_count = int(min(row_count, _get_recovery_row_count(parameters)))
    step_count = row.step_count if parameters.open_row_count and incident.evidence else 1.0
    incident.record_score *= 1 - 1 / _RECORD_DECAY_ROWS
    incident.recent_peak_score = max(incident.recent_peak_score, score)
    if incident.recovered_row_count >= _get_recovery_row_count(parameters):
        incident.record_score = max(incident.record_score, incident.recent_peak_score)
        incident.recent_peak_score = 0
    if score < ANOMALY_THRESHOLD:
        incident.evidence = max(incident.evidence - step_count, 0)
        return False
    if not incident.evidence and not incident.is_episode_active:
        incident.episode_peak_score = 0
        if not incident.is_open:
            incident.start_time, incident.peak_score = row.time, 0
    gain = min(_BASE_GAIN + _GAIN_SLOPE * math.log(score * threshold_ratio), _MAX_GAIN)
    if parameters.open_row_count:
        incident.evidence = min(incident.evidence + step_count, parameters.open_row_count)
    else:
        incident.evidence = min(incident.evidence + gain, 2 * _MAX_EVIDENCE_THRESHOLD)
        incident.peak_evidence = max(incident.peak_evidence, incident.evidence)
        if score * threshold_ratio >= _MIN_RECORD_SCORE and score > incident.record_score:
            # The margin survives rounding to single precision.
            incident.evidence = max(incident.evidence, _get_evidence_threshold(incident) + 0.01)
    is_peak = score > incident.episode_peak_score
    incident.episode_peak_score = max(incident.episode_peak_score, score)
    incident.peak_score = max(incident.peak_score, score)
    return is_peak


@inner_kernel
def _get_recovery_row_count(parameters: DetectorParameters) -> int:
    return parameters.resolve_row_count or _RECOVERY_ROWS


@inner_kernel
def update_incident(
    incident: AnomalyIncident, parameters: DetectorParameters, is_persistent: bool, row: RowContext
) -> int:
    """Advance the state machine and return its event. A new episode updates an open incident."""
    threshold = _get_evidence_threshold(incident)
    if parameters.open_row_count:
        threshold = float(parameters.open_row_count)
        step_count = (row.time - incident.start_time) // row.step_ms + 1
        is_persistent = is_persistent and (incident.is_open or step_count >= threshold)
    is_recovered = incident.recovered_row_count >= _get_recovery_row_count(parameters)
    starts_episode = (
        not incident.is_episode_active and incident.evidence >= threshold and not row.is_history
    )
    incident.is_episode_active = starts_episode or (incident.is_episode_active and not is_recovered)
    if is_recovered:
        incident.evidence = 0
    if incident.peak_evidence and not incident.evidence and not incident.is_episode_active:
        _raise_evidence_threshold(incident, threshold)
    if starts_episode or (is_persistent and not incident.is_persistent and not row.is_history):
        if not incident.is_open and not starts_episode:
            # A lasting change has outlived a mute, which resolved its previous incident.
            incident.start_time, incident.peak_score = row.time, incident.episode_peak_score
        event = UPDATED if incident.is_open else OPENED
        incident.is_open, incident.is_persistent = True, incident.is_persistent or is_persistent
        return event
    if incident.is_open and not incident.is_episode_active and not is_persistent:
        incident.is_open = incident.is_persistent = False
        return RESOLVED
    return NO_EVENT


@inner_kernel
def _get_evidence_threshold(incident: AnomalyIncident) -> float:
    return _MIN_EVIDENCE_THRESHOLD + incident.evidence_threshold_offset


@inner_kernel
def _raise_evidence_threshold(incident: AnomalyIncident, threshold: float) -> None:
    """Adapt to an excursion that has ended, unless its evidence saturated: that was a fault."""
    if incident.peak_evidence < 2 * _MAX_EVIDENCE_THRESHOLD:
        target = min(
            1.2 * incident.peak_evidence, _MAX_THRESHOLD_GROWTH * threshold, _MAX_EVIDENCE_THRESHOLD
        )
        incident.evidence_threshold_offset = max(threshold, target) - _MIN_EVIDENCE_THRESHOLD
    incident.peak_evidence = 0
