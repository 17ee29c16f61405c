"""The runs of rows that are labelled anomalous, and whether an incident caught each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from stream.backtest.detection_metrics import evaluate_detection
from stream.batches.alerts import Alert
from stream.batches.base import FloatArray


class LabelledSpan(NamedTuple):
    #: The times of the first and last row.
    started: int
    ended: int
    is_caught: bool


def find_labelled_spans(
    scores: pl.DataFrame, label: FloatArray, alerts: Sequence[Alert], step_ms: int
) -> dict[str, list[LabelledSpan]]:
    """Return the spans that `evaluate_detection` counts, by device. `label` is by score row."""
    alerts_by_device, spans = defaultdict(list), defaultdict(list)
    for alert in alerts:
        alerts_by_device[alert.device].append(alert)
    rows = (
        scores.select("device", "score", time=pl.col("time").dt.epoch("ms"), label=pl.Series(label))
        .drop_nans("label")
        .sort("device", "time")
        .with_columns(run=pl.struct("device", pl.col("label") != 0).rle_id())
        .filter(pl.col("label") != 0)
    )
    for _, run in rows.group_by("run", maintain_order=True):
        device, time, score, run_label = (
            run[name].to_numpy() for name in ("device", "time", "score", "label")
        )
        metrics = evaluate_detection(
            device, time, score, run_label, alerts_by_device[device[0]], step_ms
        )
        spans[device[0]].append(
            LabelledSpan(int(time[0]), int(time[-1]), metrics["incidents_caught"] > 0)
        )
    return dict(spans)
