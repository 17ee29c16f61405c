import numpy as np
import pytest

from stream.backtest.detection_metrics import compute_average_precision, evaluate_detection
from stream.batches.alerts import Alert
from stream.config.base import DAY


def make_incident_alerts(name, opened, resolved):
    return [
        Alert(id=name, event=event, kind="anomaly", device="a", time=day * DAY, started=0)
        for event, day in (("opened", opened), ("resolved", resolved))
    ]


def test_average_precision_flags_ties_together():
    anomalous = np.array([1, 0, 1, 0], bool)
    assert compute_average_precision(np.array([4.0, 3, 2, 1]), anomalous) == pytest.approx(
        (1 + 2 / 3) / 2
    )
    assert compute_average_precision(np.ones(4), anomalous) == 0.5


def test_metrics_count_rows_and_incidents_without_point_adjustment():
    label = [0, 1, 1, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, np.nan]
    score = [0.1, np.nan, 2, 0.5, 0.1, 0.1, 0.1, 3, 0.1, 0.1, 4, 0.1, 0.1, 0.1, 9]
    alerts = make_incident_alerts("true", 2, 4) + make_incident_alerts("false", 10, 12)
    metrics = evaluate_detection(
        np.full(15, "a", object), np.arange(15) * DAY, score, label, alerts, DAY
    )
    assert metrics["f1"] == 4 / 7 and metrics["false_alarm_rate"] == 0.1
    assert (metrics["incidents_labelled"], metrics["incidents_caught"]) == (2, 1)
    assert metrics["median_delay_seconds"] == 86_400
    assert metrics["false_incidents_per_device_week"] == 0.5


def test_undefined_metrics_are_none():
    metrics = evaluate_detection(np.array(["a"], object), np.array([0]), [0.1], [0], [], DAY)
    assert metrics["average_precision"] is metrics["f1"] is metrics["median_delay_seconds"] is None
