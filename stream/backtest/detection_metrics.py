"""Evaluates scores and incidents against labels, row by row and without point adjustment."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stream.batches.alerts import Alert
from stream.batches.base import BoolArray, FloatArray, IntArray, NameArray
from stream.batches.scores import ANOMALY_THRESHOLD
from stream.config.base import SECOND, WEEK

#: The event times at which an incident opened and resolved.
_Interval = tuple[int, int]


def evaluate_detection(
    device: NameArray, time: IntArray, score: FloatArray, label: FloatArray,
    alerts: Sequence[Alert], step_ms: int,
) -> dict[str, Any]:  # fmt: skip
    """Return the detection metrics of the rows (`device`, `time`). Undefined metrics are None.

    A nonzero label marks an anomalous row, and rows with a NaN label are excluded. A NaN score is
    not flagged and ranks last. A run of anomalous rows is *caught* if one of them is flagged
    within an anomaly incident. An incident is *false* if none of its flagged rows is anomalous.
    """
    label = np.asarray(label, float)
    has_label = ~np.isnan(label)
    device, time = np.asarray(device)[has_label], np.asarray(time)[has_label]
    score = np.nan_to_num(np.asarray(score, float)[has_label], nan=-np.inf)
    flagged, anomalous = score >= ANOMALY_THRESHOLD, label[has_label] != 0
    true_negatives, false_positives, false_negatives, true_positives = np.bincount(
        2 * anomalous + flagged, minlength=4
    ).tolist()

    intervals, delays, run_count, false_incident_count = _get_incident_intervals(alerts), [], 0, 0
    for name, rows in _group_rows_by_device(device, time):
        device_delays, false_count = _match_incidents(
            time[rows], flagged[rows], anomalous[rows], intervals[name]
        )
        delays += device_delays
        run_count += len(find_runs(anomalous[rows]))
        false_incident_count += false_count
    device_weeks = len(time) * step_ms / WEEK
    return {
        "average_precision": compute_average_precision(score, anomalous),
        "f1": compute_ratio(
            2 * true_positives, 2 * true_positives + false_positives + false_negatives
        ),
        "false_alarm_rate": compute_ratio(false_positives, false_positives + true_negatives),
        "true_positives": true_positives,
        "false_positives": false_positives,
        "false_negatives": false_negatives,
        "true_negatives": true_negatives,
        "incidents_labelled": run_count,
        "incidents_caught": len(delays),
        "median_delay_seconds": float(np.median(delays)) / SECOND if delays else None,
        "false_incidents": false_incident_count,
        "device_weeks": device_weeks,
        "false_incidents_per_device_week": compute_ratio(false_incident_count, device_weeks),
    }


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return the quotient, or None if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None


def compute_average_precision(score: FloatArray, anomalous: BoolArray) -> float | None:
    """Return the mean precision at the anomalous rows, if any. Ties are flagged together."""
    if not anomalous.any():
        return None
    _, rank = np.unique(-score, return_inverse=True)
    positives = np.bincount(rank, anomalous)
    return float(positives @ (positives.cumsum() / np.bincount(rank).cumsum()) / positives.sum())


def find_runs(flags: BoolArray) -> IntArray:
    """Return [run, 2]: the start and exclusive end index of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _group_rows_by_device(device: NameArray, time: IntArray) -> Iterator[tuple[str, IntArray]]:
    names, device_index = np.unique(device, return_inverse=True)
    order = np.lexsort((time, device_index))
    return zip(names.tolist(), np.split(order, np.bincount(device_index).cumsum()), strict=False)


def _get_incident_intervals(alerts: Sequence[Alert]) -> dict[str, list[_Interval]]:
    end_times = {alert.id: alert.time for alert in alerts if alert.event == "resolved"}
    intervals = defaultdict(list)
    for alert in alerts:
        if alert.kind == "anomaly" and alert.event == "opened":
            intervals[alert.device].append(
                (alert.time, end_times.get(alert.id, np.iinfo(np.int64).max))
            )
    return intervals


def _match_incidents(
    time: IntArray, flagged: BoolArray, anomalous: BoolArray, intervals: list[_Interval]
) -> tuple[list[int], int]:
    """Return the delay of each caught run of one device, and its number of false incidents."""
    reported, false_count = np.zeros(len(time), bool), 0
    for opened, resolved in intervals:
        rows = slice(np.searchsorted(time, opened), np.searchsorted(time, resolved, "right"))
        reported[rows] = flagged[rows]
        false_count += len(time[rows]) > 0 and not (flagged[rows] & anomalous[rows]).any()
    delays = [
        int(time[start + reported[start:end].argmax()] - time[start])
        for start, end in find_runs(anomalous)
        if reported[start:end].any()
    ]
    return delays, false_count
