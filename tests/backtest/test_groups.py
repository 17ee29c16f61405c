"""`fit`, `backtest` and `OnlinePipeline` with `groups`."""

import json

import polars as pl
import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from polars.testing import assert_frame_equal

from stream import api
from stream.cli.commands import sensorcast
from testkit.plant import PLANT_SETTINGS, PLANT_START_MS, add_fault, make_plant_frame
from tests.fixtures.models import SETTINGS

TRAIN_ROWS = 200
SHARED_SETTINGS = {key: SETTINGS[key] for key in SETTINGS.keys() - {"step", "channels"}}
GROUPED_SETTINGS = SHARED_SETTINGS | PLANT_SETTINGS
FAULT_MS = PLANT_START_MS + 240 * 60_000
#: 260 rows of each device, which end at the same time.
PLANT = add_fault(make_plant_frame(260), "south/oven-1", "gas", FAULT_MS, 10).filter(
    pl.int_range(pl.len(), 0, -1).over("site", "unit") <= 260
)


@pytest.fixture(scope="module")
def models():
    return api.fit(PLANT, GROUPED_SETTINGS, train_rows=TRAIN_ROWS)


@pytest.fixture(scope="module")
def result(models):
    return api.backtest(PLANT, GROUPED_SETTINGS, models, TRAIN_ROWS)


@pytest.mark.parametrize("name", ["pump", "oven"])
def test_group_has_the_outputs_of_a_run_of_its_own(name, models, result):
    settings = SHARED_SETTINGS | {"input": PLANT_SETTINGS["input"]} | PLANT_SETTINGS["groups"][name]
    del settings["match"]
    model = api.fit(PLANT.filter(type=name), settings, train_rows=TRAIN_ROWS)
    assert model.id == models[name].id
    expected = api.backtest(PLANT.filter(type=name), settings, model, TRAIN_ROWS)
    assert_frame_equal(
        result.scores.filter(group=name).drop("group"),
        expected.scores.drop("group"),
        check_exact=True,
    )
    forecasts = result.forecasts.filter(group=name).drop("group")
    assert_frame_equal(forecasts, expected.forecasts.drop("group"), check_exact=True)
    assert expected.forecasts["group"].is_null().all()
    assert [replace(a, group=None) for a in result.alerts if a.group == name] == expected.alerts
    assert result.summary["groups"][name]["errors"] == expected.summary["errors"]


def test_model_file_carries_the_groups_to_the_command(models, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.save("plant.model")
    is_faulty = (pl.col("time") >= FAULT_MS) & (pl.col("site") + pl.col("type") == "southoven")
    PLANT.with_columns(broken=is_faulty.cast(int)).write_csv("plant.csv")
    command = "backtest plant.csv --out . --model plant.model --train-rows 200 --label broken"
    arguments = [*command.split(), "--forecasts", "--set=model.compile=false"]
    assert "Group oven:" in CliRunner().invoke(sensorcast, arguments, catch_exceptions=False).output
    assert_frame_equal(pl.read_parquet("scores.parquet"), result.scores)
    assert_frame_equal(pl.read_parquet("forecasts.parquet"), result.forecasts)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["devices"], summary["rows"]["streamed"]) == (4, 240)
    assert summary["detection"]["incidents_caught"] == 1
    labels = {"site": "south", "type": "oven", "line": "2"}
    assert ("oven", labels) in [(alert.group, alert.labels) for alert in result.alerts]
    report = (tmp_path / "report.html").read_text()
    assert all(text in report for text in ("north/pump-1", "south/oven-1", "1m (oven)"))


def test_override_by_label_selects_the_training_rows():
    frame = make_plant_frame(60).filter(type="pump").drop("gas")
    running = {"detection": {"running": {"channel": "rpm", "above": 1475}}}
    settings = SHARED_SETTINGS | {"input": PLANT_SETTINGS["input"]}
    by_label, by_device, unmatched = (
        api.fit(frame, settings | {"overrides": [{"match": match, **running}]}).id
        for match in ({"site": "south"}, {"device": "south/*"}, {"site": "west"})
    )
    assert by_label == by_device != unmatched


def test_model_for_other_groups_is_rejected(models):
    with pytest.raises(api.UserError, match="is for one group, but the config has pump, oven"):
        api.backtest(PLANT, GROUPED_SETTINGS, models["pump"])
    with pytest.raises(api.UserError, match="has the groups pump, oven, but the config has fan"):
        api.backtest(PLANT, {"groups": {"fan": {}}}, models)
    groups = PLANT_SETTINGS["groups"] | {"oven": {"step": "5m"}}
    with pytest.raises(api.UserError, match=r"In group oven: .* step is 1m in the model"):
        api.backtest(PLANT, GROUPED_SETTINGS | {"groups": groups}, models)


def test_online_pipeline_equals_the_backtest_across_save_and_load(models, result, tmp_path):
    is_history = pl.int_range(pl.len()).over("site", "unit") < TRAIN_ROWS
    pipeline = api.OnlinePipeline(GROUPED_SETTINGS, models, history=PLANT.filter(is_history))
    frame = PLANT.filter(~is_history)
    results = [pipeline.update(frame.head(150))]
    pipeline.save(tmp_path / "plant.pipeline")
    pipeline = api.OnlinePipeline.load(tmp_path / "plant.pipeline")
    results += [pipeline.update(frame.slice(150)), pipeline.flush()]
    scores = pl.concat(each.scores for each in results)
    assert_frame_equal(scores, result.scores, check_exact=True, check_row_order=False)
    assert [alert for each in results for alert in each.alerts] == result.alerts
    unmatched = pipeline.update(frame.row(0, named=True) | {"type": "fan"})
    assert unmatched.summary["readings"] == {"no_group": 2}
