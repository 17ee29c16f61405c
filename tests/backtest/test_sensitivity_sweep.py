import numpy as np
import polars as pl

from stream import api
from tests.fixtures.models import SETTINGS, make_waves


def test_each_sensitivity_equals_a_separate_backtest(small_model):
    def run_backtest(sensitivity):
        settings = SETTINGS | {"detection": {"sensitivity": sensitivity}}
        return api.backtest(
            frame, settings, model=small_model, train_rows=400, label="fault"
        ).summary

    offsets = np.zeros((1000, 2))
    for index, offset in enumerate([0.15, 0.25, 0.4, 0.6, 1, 5]):
        offsets[450 + 90 * index :][:10, index % 2] = offset
    frame = make_waves(1000, 2).with_columns(
        pl.col("temp") + offsets.ravel(), fault=offsets.ravel() > 0
    )
    entries = run_backtest(1)["sensitivities"]
    assert [entry["sensitivity"] for entry in entries] == [0.5, 0.7, 1, 1.4, 2]
    assert 0 < entries[0]["recall"] < entries[-1]["recall"]
    for entry in entries[0], entries[-1]:
        summary = run_backtest(entry["sensitivity"])
        assert entry == {
            "sensitivity": entry["sensitivity"],
            "incidents": summary["incidents"]["anomaly"],
            "incidents_caught": summary["detection"]["incidents_caught"],
            "false_incidents": summary["detection"]["false_incidents"],
            "recall": summary["detection"]["incidents_caught"] / 6,
        }


def test_overrides_by_label_apply_at_every_sensitivity(small_model):
    is_faulty = pl.int_range(pl.len()).is_between(450, 460)
    frame = make_waves(500).with_columns(pl.col("temp") + 20 * is_faulty, site=pl.lit("south"))
    settings = SETTINGS | {
        "input": SETTINGS["input"] | {"labels": ["site"]},
        "overrides": [{"match": {"site": "south"}, "detection": {"open_after": "2h"}}],
    }
    result = api.backtest(frame, settings, model=small_model, train_rows=400)
    assert result.scores["score"].max() > 2
    assert {entry["incidents"] for entry in result.summary["sensitivities"]} == {0}
