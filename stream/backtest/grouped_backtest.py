"""Runs one independent backtest for each group of a config, and combines their outputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from msgspec.structs import replace

from stream.backtest.detection_metrics import evaluate_detection
from stream.backtest.html_report import HtmlReport
from stream.backtest.labelled_spans import find_labelled_spans
from stream.backtest.runner import BacktestRunner
from stream.backtest.summary import BacktestOutput, align_labels, run_backtest
from stream.config.group_completion import name_group_in_errors
from stream.models.group_models import GroupModels, collect_models
from stream.models.version import ModelVersion
from stream.sources.table import GroupTables

#: The counts under `rows` in a summary that add up over the groups.
_ROW_COUNT_KEYS = ("gridded", "history", "streamed", "anomalous")


class GroupedBacktest:
    """A config without `groups` is one group, whose output is returned unchanged."""

    def __init__(
        self,
        tables: GroupTables,
        versions: Mapping[str | None, ModelVersion],
        train_rows: int | None,
    ) -> None:
        self.tables = tables
        self._runners: dict[str | None, BacktestRunner] = {}
        for name, table in tables.items():
            with name_group_in_errors(name):
                self._runners[name] = BacktestRunner(table, versions.get(name), train_rows)

    @property
    def serving_models(self) -> ModelVersion | GroupModels | None:
        versions = {name: runner.serving_version for name, runner in self._runners.items()}
        return collect_models(self.tables.config, versions)

    def run_groups(
        self,
        on_forecasts: Callable[[pa.Table], None] | None,
        reports: Mapping[str | None, HtmlReport] | None = None,
    ) -> BacktestOutput:
        """Run the groups one after another. Each of `reports` receives its group's results."""
        outputs = {}
        for name, runner in self._runners.items():
            report = reports[name] if reports else None
            with name_group_in_errors(name):
                output = run_backtest(
                    runner, on_forecasts, report.observe_results if report else None
                )
            if report and runner.table.label is not None:
                label = align_labels(runner.table, output.scores)
                report.set_labelled_spans(
                    find_labelled_spans(output.scores, label, output.alerts, runner.config.step_ms)
                )
            outputs[name] = output
        if not self.tables.config.groups:
            return outputs[self.tables.config.group_name]
        return self._combine_outputs(outputs)

    def _combine_outputs(self, outputs: Mapping[str | None, BacktestOutput]) -> BacktestOutput:
        """The summary has the totals, and each group's own summary under `groups`."""
        scores = pl.concat([output.scores for output in outputs.values()])
        alerts = [alert for output in outputs.values() for alert in output.alerts]
        summaries = [output.summary for output in outputs.values()]
        summary: dict[str, Any] = {
            "file": self.tables.summary,
            "rows": {
                "read": self.tables.summary["lines"],
                "dropped": self.tables.summary["dropped"],
                **{key: sum(each["rows"][key] for each in summaries) for key in _ROW_COUNT_KEYS},
                "by_status": add_counts(each["rows"]["by_status"] for each in summaries),
            },
            "readings": add_counts(each["readings"] for each in summaries),
            "devices": sum(each["devices"] for each in summaries),
            "incidents": add_counts(each["incidents"] for each in summaries),
        }
        if "detection" in summaries[0]:
            labels = [
                align_labels(self.tables[name], each.scores) for name, each in outputs.items()
            ]
            steps_ms = [self.tables[name].config.step_ms for name in outputs]
            row_counts = [np.count_nonzero(~np.isnan(label)) for label in labels]
            mean_step_ms = round(np.dot(steps_ms, row_counts) / max(sum(row_counts), 1))
            # One id in two groups is two devices.
            devices = scores["group"] + "/" + scores["device"]
            group_alerts = [replace(each, device=f"{each.group}/{each.device}") for each in alerts]
            summary["detection"] = evaluate_detection(
                devices.to_numpy(), scores["time"].dt.epoch("ms").to_numpy(),
                scores["score"].to_numpy(), np.concatenate(labels), group_alerts, mean_step_ms,
            )  # fmt: skip
        summary["groups"] = dict(zip(outputs, summaries, strict=True))
        scores = scores.sort("time", maintain_order=True)
        return BacktestOutput(scores, sorted(alerts, key=lambda alert: alert.time), summary)


def add_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))
