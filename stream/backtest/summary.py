"""Runs the backtest of one group to completion, and summarizes it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from stream import warm_start
from stream.backtest import arrow_tables
from stream.backtest.detection_metrics import compute_ratio, evaluate_detection
from stream.backtest.forecast_metrics import ForecastEvaluator
from stream.backtest.runner import BacktestRunner
from stream.backtest.sensitivity_sweep import DetectorRun, SensitivitySweep
from stream.batches.alerts import Alert
from stream.batches.base import FloatArray
from stream.batches.forecasts import Forecasts
from stream.batches.results import PipelineResults
from stream.config.base import format_duration
from stream.sources.table import ReadingTable


@dataclass(frozen=True)
class BacktestOutput:
    scores: pl.DataFrame
    alerts: list[Alert]
    summary: dict[str, Any]


def run_backtest(
    runner: BacktestRunner,
    on_forecasts: Callable[[pa.Table], None] | None = None,
    on_results: Callable[[PipelineResults], None] | None = None,
) -> BacktestOutput:
    """Run `runner` to the end. Forecasts are passed to `on_forecasts`, and are not retained."""
    config, is_history = runner.config, runner.is_history
    is_reference = is_history if is_history.any() else ~is_history
    evaluator = ForecastEvaluator(config, runner.rows, is_reference)
    score_tables, alerts = [], []

    def record_forecasts(forecasts: Forecasts) -> None:
        evaluator.add_forecasts(forecasts, runner.find_slots(forecasts))
        if on_forecasts and len(forecasts):
            on_forecasts(arrow_tables.build_forecast_table(forecasts, config))

    for forecasts in runner.process_history():
        record_forecasts(forecasts)
    sweep = SensitivitySweep(config, runner.get_device_labels)
    for rows in warm_start.split_batches(runner.rows[is_history], config):
        sweep.add_rows(rows, runner.serving_version, is_history=True)
    for results in runner.stream_rows():
        alerts += results.alerts
        for batch in results.scored_batches:
            score_tables.append(arrow_tables.build_score_table(batch, config))
            record_forecasts(batch.forecasts)
            sweep.add_rows(batch.rows, runner.get_version(batch.model_id), is_history=False)
        if on_results:
            on_results(results)
    scores = pl.DataFrame(pa.concat_tables(score_tables))
    summary = _build_summary(runner, scores, alerts, evaluator)
    summary |= _summarize_detection(runner.table, scores, alerts, sweep.run_detectors())
    return BacktestOutput(scores, alerts, summary)


def _build_summary(
    runner: BacktestRunner, scores: pl.DataFrame, alerts: list[Alert], evaluator: ForecastEvaluator
) -> dict[str, Any]:
    table, config, version = runner.table, runner.config, runner.serving_version
    return {
        "file": table.summary,
        "rows": {
            "read": table.summary["lines"],
            "dropped": table.summary["dropped"],
            "gridded": len(runner.rows),
            "history": len(runner.rows) - len(scores),
            "streamed": len(scores),
            "by_status": dict(scores["status"].value_counts().sort("status").rows()),
            "anomalous": scores["anomalous"].sum(),
        },
        "readings": dict(runner.input_statistics.reading_counts),
        "devices": len(table.devices),
        "channels": config.channel_names,
        "step": format_duration(config.step_ms),
        **evaluator.summarize_errors(),
        "incidents": dict(Counter(alert.kind for alert in alerts if alert.event == "opened")),
        "drift": msgspec.to_builtins(runner.drift_events),
        "learning": msgspec.to_builtins(runner.learning_events),
        "model_versions": scores["model"].drop_nulls().unique(maintain_order=True).to_list(),
        "last_model": version.describe() if version else None,
    }


def _summarize_detection(
    table: ReadingTable, scores: pl.DataFrame, alerts: list[Alert], reruns: Iterable[DetectorRun]
) -> dict[str, Any]:
    """Return the summary's `sensitivities`, and its `detection` if `table` has labels."""
    device, time = scores["device"].to_numpy(), scores["time"].dt.epoch("ms").to_numpy()
    label = None if table.label is None else align_labels(table, scores)
    main_run = DetectorRun(table.config.detection.sensitivity, scores["score"].to_numpy(), alerts)
    summary, entries = {}, []
    for run in chain([main_run], reruns):
        count = sum(alert.kind == "anomaly" and alert.event == "opened" for alert in run.alerts)
        entry: dict[str, Any] = {"sensitivity": run.sensitivity, "incidents": count}
        if label is not None:
            metrics = evaluate_detection(
                device, time, run.score, label, run.alerts, table.config.step_ms
            )
            if run is main_run:
                summary["detection"] = metrics
            entry |= {key: metrics[key] for key in ("incidents_caught", "false_incidents")}
            entry["recall"] = compute_ratio(
                entry["incidents_caught"], metrics["incidents_labelled"]
            )
        entries.append(entry)
    return summary | {"sensitivities": sorted(entries, key=lambda entry: entry["sensitivity"])}


def align_labels(table: ReadingTable, scores: pl.DataFrame) -> FloatArray:
    """Return, for each row of `scores`, the largest absolute label within its step, or NaN."""
    device = pl.Series(table.devices, dtype=pl.String).gather(table.device)
    lines = pl.DataFrame(
        {"device": device, "time": table.time, "label": table.label}, nan_to_null=True
    )
    rows = scores.select("device", time=pl.col("time").dt.epoch("ms")).with_row_index("row")
    matched = lines.join_asof(
        rows,
        on="time",
        by="device",
        strategy="nearest",
        tolerance=table.config.step_ms // 2,
        check_sortedness=False,
    )
    maxima = matched.drop_nulls().group_by("row").agg(pl.col("label").abs().max())
    labels = np.full(len(scores), np.nan)
    labels[maxima["row"].to_numpy()] = maxima["label"].to_numpy()
    return labels
