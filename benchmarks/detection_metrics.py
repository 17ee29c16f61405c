"""The panel's metrics for one series. None uses point adjustment or a threshold sweep."""

from typing import NamedTuple

import numpy as np

from stream.backtest.detection_metrics import compute_average_precision, find_runs
from stream.batches.base import BoolArray, FloatArray, IntArray

#: An event is still caught this many rows after its end.
_GRACE_ROW_COUNT = 5
#: Incidents at most this many rows apart count once.
_MERGE_ROW_COUNT = 30
#: The cost of a false positive in NAB's standard profile. A miss costs 1.
_NAB_FALSE_POSITIVE_COST = 0.11


class IncidentCounts(NamedTuple):
    event_count: int
    caught_count: int
    #: Events in which an `opened` or `updated` event was sent.
    paged_count: int
    false_count: int
    normal_row_count: int
    #: Normal rows during which an incident is open.
    open_row_count: int


def compute_precision(score: FloatArray, labels: FloatArray) -> float:
    """Return the average precision over the labelled rows, or NaN if none is anomalous."""
    has_label = ~np.isnan(labels)
    score = np.nan_to_num(score[has_label], nan=-1)
    return compute_average_precision(score, labels[has_label] > 0) or np.nan


def count_incidents(is_open: BoolArray, alert_rows: IntArray, labels: FloatArray) -> IncidentCounts:
    events, is_excused = find_runs(labels > 0) + np.array([0, _GRACE_ROW_COUNT]), np.isnan(labels)
    for start, end in events:
        is_excused[start:end] = True
    incidents: list[list[int]] = []
    for start, end in find_runs(is_open).tolist():
        if incidents and start - incidents[-1][1] <= _MERGE_ROW_COUNT:
            incidents[-1][1] = end
        else:
            incidents.append([start, end])
    return IncidentCounts(
        event_count=len(events),
        caught_count=sum(is_open[start:end].any() for start, end in events),
        paged_count=sum(
            ((alert_rows >= start) & (alert_rows < end)).any() for start, end in events
        ),
        false_count=sum(not is_excused[start:end].any() for start, end in incidents),
        normal_row_count=int((labels == 0).sum()),
        open_row_count=int((is_open & (labels == 0)).sum()),
    )


def _apply_nab_sigmoid(position: float) -> float:
    return -1.0 if position > 3 else float(2 / (1 + np.exp(5 * position)) - 1)


def compute_nab_score(
    alert_rows: IntArray, labels: FloatArray, first_row: int
) -> tuple[float, int]:
    """Return the raw score under NAB's standard profile, and the number of windows."""
    windows = [(start, end) for start, end in find_runs(labels > 0).tolist() if end > first_row]
    rewards, cost = dict.fromkeys(windows, -1.0), 0.0
    for row in alert_rows[alert_rows >= first_row].tolist():
        start, end = max((window for window in windows if window[0] <= row), default=(0, 0))
        if row < end:
            reward = _apply_nab_sigmoid((row - end) / (end - start)) / _apply_nab_sigmoid(-1)
            rewards[start, end] = max(rewards[start, end], reward)
        else:
            cost += _apply_nab_sigmoid((row - end + 1) / max(end - start - 1, 1)) if end else -1
    return sum(rewards.values()) + _NAB_FALSE_POSITIVE_COST * cost, len(windows)
