"""The backtest's `report.html`, whose data is accumulated from the results in bounded memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stream.backtest.labelled_spans import LabelledSpan
from stream.batches.alerts import Alert
from stream.batches.base import IntArray
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.config.base import format_duration
from stream.monitor.device_table import DeviceTable
from stream.monitor.forecast_accuracy import AccuracyTracker
from stream.monitor.recent_rows import ROW_SERIES, PlotRows
from stream.web import views
from stream.web.html import render_report_page

_MAX_PLOTTED_DEVICES, _MAX_POINTS_PER_DEVICE = 24, 1500
#: Values retained for the devices that are not plotted, since any of them may be selected later.
_MAX_RESERVE_VALUES = 2_000_000
#: The entries of a group's summary that the report of several groups shows.
_GROUP_SUMMARY_KEYS = (
    "devices",
    "channels",
    "step",
    "errors",
    "coverage",
    "incidents",
    "detection",
    "sensitivities",
)


@dataclass(frozen=True)
class _RetainedRows(PlotRows):
    #: The device's slot in the `DeviceTable`.
    slot: IntArray


class HtmlReport:
    """Pass all results to `observe_results`, then call `write_file`."""

    def __init__(self, config: Config, group_count: int = 1) -> None:
        """The limits on memory and plots are divided among the `group_count` groups of a page."""
        self._config, self._table, self._accuracy = config, DeviceTable(), AccuracyTracker(config)
        self._max_reserve_rows = _MAX_RESERVE_VALUES // (
            len(ROW_SERIES) * len(config.channel_names) * group_count
        )
        self._max_plotted_devices = max(
            4,
            min(
                4 * self._max_reserve_rows // _MAX_POINTS_PER_DEVICE,
                _MAX_PLOTTED_DEVICES // group_count,
            ),
        )
        self._row_chunks: list[_RetainedRows] = []
        #: Rows retained by the last downsampling, and rows added since.
        self._retained_row_count = self._added_row_count = 0
        #: The latest alert of each incident, by device and incident id.
        self._incidents: dict[str, dict[str, Alert]] = {}
        self._labelled_spans: Mapping[str, Sequence[LabelledSpan]] = {}

    def observe_results(self, results: PipelineResults) -> None:
        for batch in results.scored_batches:
            slots = self._table.observe_batch(batch)
            self._accuracy.observe_batch(batch, len(self._table))
            self._row_chunks.append(
                _RetainedRows.from_batch(batch, np.arange(len(slots)), slot=slots)
            )
            self._added_row_count += len(slots)
            if self._added_row_count > max(self._max_reserve_rows, self._retained_row_count):
                self._downsample_rows()
        for alert in results.alerts:
            self._incidents.setdefault(alert.device, {})[alert.id] = alert

    def set_labelled_spans(self, spans_by_device: Mapping[str, Sequence[LabelledSpan]]) -> None:
        self._labelled_spans = spans_by_device

    def write_file(self, path: Path, summary: dict[str, Any]) -> None:
        """Write the report to `path`. `summary` is the content of `summary.json`."""
        _write_page(path, self._config.name, self.build_view(summary))

    def build_view(self, summary: dict[str, Any]) -> views.View:
        if len(self._table):
            self._downsample_rows()
        slots = self._select_plotted_slots()
        events = [*summary.get("drift", []), *summary.get("learning", [])]
        return {
            "device_count": len(self._table),
            "alerting_device_count": len(self._incidents),
            "incident_count": sum(map(len, self._incidents.values())),
            "row_count": int(self._table.device_statistics["row_count"].sum()),
            "timezone": self._config.timezone,
            "step": format_duration(self._config.step_ms),
            "sensitivity": self._config.detection.sensitivity,
            "ranking": [self._build_ranking_entry(slot) for slot in slots],
            "plots": [self._build_device_view(slot) for slot in slots],
            "accuracy": views.build_accuracy_views(self._accuracy.total_sums, self._accuracy.leads),
            "events": views.build_event_views(events, self._config),
            "summary": summary,
        }

    def _select_plotted_slots(self) -> list[int]:
        """Return devices with a missed span, with an incident, then others, each by peak score.

        Those with a missed span take at most half of the plots ahead of those with an incident.
        """
        table, count = self._table, self._max_plotted_devices
        missed_slots = table.find_known_slots(
            [device for device in self._labelled_spans if self._count_missed_spans(device)]
        )
        slots = table.get_top_slots("peak_score", count // 2, missed_slots)
        slots += table.get_top_slots("peak_score", count, table.find_known_slots(self._incidents))
        slots += table.get_top_slots("peak_score", count, missed_slots)
        slots += table.get_top_slots("peak_score", count)
        return list(dict.fromkeys(slots))[:count]

    def _downsample_rows(self) -> None:
        """Divide each device's time range into equal bins; keep the highest-scoring row of each.

        A device's last row is also kept, because open incidents display it.
        """
        rows, statistics = (
            _RetainedRows.concatenate(self._row_chunks),
            self._table.device_statistics,
        )
        reserve_points = np.clip(
            self._max_reserve_rows // len(self._table), 1, _MAX_POINTS_PER_DEVICE
        )
        max_points = np.full(len(statistics), reserve_points)
        max_points[self._select_plotted_slots()] = _MAX_POINTS_PER_DEVICE
        step_ms, first_time = self._config.step_ms, statistics["first_time"]
        step_counts = np.maximum(statistics["last_time"] - first_time, 0) // step_ms + 1
        # Bin widths are powers of two, so that later calls only merge existing bins.
        log2_width = np.ceil(np.log2(np.maximum(step_counts / max_points, 1))).astype(np.int64)
        log2_width[statistics["row_count"] <= max_points] = 0
        bins = (rows.time - first_time[rows.slot]) // step_ms >> log2_width[rows.slot]

        # A group is the rows of one device and bin.
        order = np.lexsort((bins, rows.slot))
        is_start = np.diff(bins[order], prepend=-1) | np.diff(rows.slot[order], prepend=-1) != 0
        score, group = np.nan_to_num(rows.score[order], nan=-1), is_start.cumsum() - 1
        maxima = np.flatnonzero(
            score == np.maximum.reduceat(score, np.flatnonzero(is_start))[group]
        )
        first_maxima = maxima[np.diff(group[maxima], prepend=-1) > 0]
        is_retained = (rows.time == statistics["last_time"][rows.slot])[order]
        is_retained[first_maxima] = True
        self._row_chunks = [rows[order[is_retained]]]
        self._retained_row_count, self._added_row_count = int(is_retained.sum()), 0

    def _get_alerts(self, slot: int) -> list[Alert]:
        return list(self._incidents.get(self._table.device_names[slot], {}).values())

    def _count_missed_spans(self, device: str) -> int:
        return sum(not span.is_caught for span in self._labelled_spans.get(device, ()))

    def _build_ranking_entry(self, slot: int) -> views.View:
        device = self._table.device_names[slot]
        return views.build_ranking_entry(
            self._table, slot, "peak_score", self._get_alerts(slot)
        ) | {
            "span_count": len(self._labelled_spans.get(device, ())),
            "missed_span_count": self._count_missed_spans(device),
        }

    def _build_device_view(self, slot: int) -> views.View:
        device, alerts, (rows,) = (
            self._table.device_names[slot],
            self._get_alerts(slot),
            self._row_chunks,
        )
        return views.build_device_view(device, rows[rows.slot == slot], alerts, self._config) | {
            "row_count": int(self._table.device_statistics["row_count"][slot]),
            "labelled_spans": [
                {
                    "started": views.to_display_time(span.started, self._config),
                    "ended": views.to_display_time(span.ended, self._config),
                    "is_caught": span.is_caught,
                }
                for span in self._labelled_spans.get(device, ())
            ],
        }


def write_group_report(
    path: Path, title: str, reports: Mapping[str | None, HtmlReport], summary: dict[str, Any]
) -> None:
    """Write one page for all `reports`. `summary["groups"]` has the summary of each."""
    page_summary = {key: value for key, value in summary.items() if key != "groups"}
    parts = {name: report.build_view(summary["groups"][name]) for name, report in reports.items()}
    view: views.View = {"summary": page_summary, "accuracy": []}
    for name, part in parts.items():
        group_summary = {k: v for k, v in part["summary"].items() if k in _GROUP_SUMMARY_KEYS}
        page_summary[f"group {name}"] = group_summary
    for key in ("device_count", "alerting_device_count", "incident_count", "row_count"):
        view[key] = sum(part[key] for part in parts.values())
    for key in ("ranking", "plots", "events"):
        view[key] = [entry for part in parts.values() for entry in part[key]]
    for key in ("step", "timezone"):
        is_shared = len({part[key] for part in parts.values()}) == 1
        texts = (
            part[key] if is_shared else f"{part[key]} ({name})" for name, part in parts.items()
        )
        view[key] = ", ".join(dict.fromkeys(texts))
    view["events"].sort(key=lambda event: -event["time"])
    view["ranking"].sort(key=lambda entry: -np.nan_to_num(entry["score"]))
    view["ranking"].sort(
        key=lambda entry: (not entry["missed_span_count"], not entry["incident_kind"])
    )
    ranks = {entry["name"]: rank for rank, entry in enumerate(view["ranking"])}
    view["plots"].sort(key=lambda plot: ranks[plot["name"]])
    _write_page(path, title, view)


def _write_page(path: Path, title: str, report_view: views.View) -> None:
    path.write_text(render_report_page(title, report_view), "utf-8", newline="")
