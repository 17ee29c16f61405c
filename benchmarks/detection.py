"""Detection accuracy on a panel of labelled series, with baselines and ablations.

    python -m benchmarks.detection --data DIR

Scores do not depend on the forecasters, so each series is replayed without them. `--backtest`
also runs the full `backtest` on each series, and fails unless the scores are identical.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import click
import numpy as np

from benchmarks.detection_data import DetectionCase, DetectionOutput, Series, iter_panel_cases
from benchmarks.detection_metrics import (
    IncidentCounts,
    compute_nab_score,
    compute_precision,
    count_incidents,
)
from benchmarks.detection_rivals import BASELINES
from stream import api
from stream.backtest.detection_metrics import find_runs
from stream.batches.base import FloatArray
from stream.batches.scores import ANOMALY_THRESHOLD
from stream.config.base import DAY
from stream.detection.terms.registry import LIMIT_TERMS, RESIDUAL_TERMS
from stream.process.thread_limits import temporarily_limit_threads

_DEFAULT = "sensorcast"
#: By name: factors on the terms' weights.
_VARIANTS: dict[str, dict[str, float]] = {
    **{f"without {term.name}": {term.name: 0} for term in RESIDUAL_TERMS},
    "without the limit terms": {term.name: 0 for term in LIMIT_TERMS},
}
_POWER, _INPUT = {"direction": "down"}, {"input_only": True}
_TURBINE_SETTINGS = {
    "no settings": {"power": {}, "wind": {}, "theoretical_power": {}},
    "wind as an input": {"power": _POWER, "wind": _INPUT},
    "and min_deviation: 200": {"power": _POWER | {"min_deviation": 200}, "wind": _INPUT},
    "both inputs": {"power": _POWER, "wind": _INPUT, "theoretical_power": _INPUT},
}
#: By method and family: the average precision of each series.
type _Precisions = dict[str, dict[str, list[float]]]


def _print_table(header: list[str], lines: Iterable[list[str]]) -> None:
    for line in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(line)} |")
    print()


def check_backtest(series: Series, output: DetectionOutput) -> None:
    """Raise `AssertionError` unless `backtest` gives the scores of `output`."""
    case = series.case
    result = api.backtest(
        case.path, case.settings, train_rows=case.history_count or None, label=case.label,
        forecasts=False,
    )  # fmt: skip
    scores = result.scores["score"].to_numpy().astype(np.float32)
    np.testing.assert_array_equal(scores, output.scores.score[case.history_count :])


def _print_precisions(precisions: _Precisions) -> None:
    families = list(precisions[_DEFAULT])
    means = {
        method: np.array([np.nanmean(by_family[family]) for family in families])
        for method, by_family in precisions.items()
    }
    candidates = np.array([means[name] for name in (_DEFAULT, *_VARIANTS) if name in means])
    if len(candidates) > 1:
        chosen = (candidates.sum(axis=1, keepdims=True) - candidates).argmax(axis=0)
        means["variant chosen on the other families"] = candidates[chosen, np.arange(len(families))]
    is_multivariate = np.array(families) != "NAB"
    _print_table(
        ["mean average precision", *families, "mean", "multivariate"],
        (
            [method, *(f"{value:.3f}" for value in (*row, row.mean(), row[is_multivariate].mean()))]
            for method, row in means.items()
        ),
    )


def _print_incidents(counts: Mapping[str, list[IncidentCounts]]) -> None:
    rates = {}
    for family, by_series in counts.items():
        total = IncidentCounts(*np.sum(by_series, axis=0))
        rates[family] = (
            total.caught_count / total.event_count,
            total.paged_count / total.event_count,
            1e4 * total.false_count / total.normal_row_count,
            total.open_row_count / total.normal_row_count,
        )
    rates["mean"] = tuple(np.mean(list(rates.values()), axis=0))
    _print_table(
        [
            "family",
            "recall",
            "with an event",
            "false per 10,000 rows",
            "normal rows in an incident",
        ],
        ([family, *(f"{rate:.3f}" for rate in row)] for family, row in rates.items()),
    )


def _print_turbine(series: Series) -> None:
    def describe_outages(channels: dict[str, dict[str, object]]) -> list[str]:
        output, _ = series.with_channel_settings(channels).replay_backtest()
        is_outage = (series.labels > 0) & (np.arange(len(series.rows)) >= series.first_counted_row)
        curve: FloatArray = series.rows.values[is_outage, 2]
        errors = np.abs(output.scores.channel_expected[is_outage, 0] / curve - 1)
        flagged = (output.scores.score[is_outage] >= ANOMALY_THRESHOLD).mean()
        return [f"{share:.1%}" for share in (flagged, np.nanmedian(errors), (errors < 0.2).mean())]

    _print_table(
        ["turbine", "outage rows flagged", "median error of `expected`", "within 20%"],
        ([name, *describe_outages(channels)] for name, channels in _TURBINE_SETTINGS.items()),
    )


def _print_tetouan(data: Path) -> None:
    series = Series.load(DetectionCase("Tetouan", data / "as-saved/tetouan.csv", 4320, label=None))
    output, _ = series.replay_backtest()
    months = (series.rows.time[-1] - series.rows.time[4320]) / (30 * DAY)
    incident_count = len(find_runs(output.scores.in_incident))
    update_count = len(output.alert_rows) - incident_count
    print(f"Tetouan: {incident_count} incidents and {update_count} updates in {months:.1f} months")


@click.command(help=__doc__)
@click.option(
    "--data", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--only", multiple=True, help="Run this family. Repeatable.")
@click.option("--variants/--no-variants", default=True, help="Remove each term in turn.")
@click.option("--rivals/--no-rivals", default=True, help="Run the baselines.")
@click.option("--backtest", is_flag=True, help="Compare with the full backtest, which is slow.")
def main(data: Path, only: tuple[str, ...], variants: bool, rivals: bool, backtest: bool) -> None:
    precisions: _Precisions = defaultdict(lambda: defaultdict(list))
    counts, nab_scores = defaultdict(list), []
    with temporarily_limit_threads():
        for case in (case for case in iter_panel_cases(data) if not only or case.family in only):
            series = Series.load(case)
            (output, heads), first = series.replay_backtest(), series.first_counted_row
            if backtest:
                check_backtest(series, output)
            scores = {_DEFAULT: output.scores.score}
            for name, factors in _VARIANTS.items() if variants else ():
                schedule = heads if factors.get("reconstruction", 1) else {}
                scores[name] = series.rescore_rows(schedule, factors).scores.score
            for name, score_baseline in BASELINES.items() if rivals else ():
                scores[name] = score_baseline(series.rows.values, first)
            labels = series.labels[first:]
            for name, score in scores.items():
                precisions[name][case.family].append(compute_precision(score[first:], labels))
            is_open = output.scores.in_incident[first:]
            counts[case.family].append(count_incidents(is_open, output.alert_rows - first, labels))
            if case.family == "NAB":
                nab_scores.append(compute_nab_score(output.alert_rows, series.labels, first))
            if case.family == "turbine":
                _print_turbine(series)
            click.echo(f"{case.path.stem}: {precisions[_DEFAULT][case.family][-1]:.3f}", err=True)
        _print_precisions(precisions)
        _print_incidents(counts)
        if nab_scores:
            raw_score, window_count = np.sum(nab_scores, axis=0)
            print(f"NAB standard score: {50 * (raw_score + window_count) / window_count:.1f}")
        if not only:
            _print_tetouan(data)


if __name__ == "__main__":
    main()
