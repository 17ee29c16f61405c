import numpy as np
import polars as pl
import pytest

from stream import api
from stream.batches.alerts import DeviceCommand
from stream.batches.readings import Readings
from stream.config import Config
from stream.config.root import merge_settings
from stream.pipeline import Pipeline
from tests.fixtures.models import SETTINGS, START, make_waves


def backtest_single_channel(values, channel=None, **settings):
    frame = pl.DataFrame({"time": START + 60_000 * np.arange(len(values)), "x": values})
    base = {
        "channels": {"x": channel},
        "model": {"compile": False},
        "forecast": {"horizon": 8},
        "learning": {"effort": 0.1},
    }
    return api.backtest(frame, merge_settings(base, settings))


def test_ensemble_beats_naive_forecasts_with_90_percent_coverage(small_model):
    summary = api.backtest(make_waves(2500), SETTINGS, small_model, 300, forecasts=False).summary
    errors = {name: metrics["mse"] for name, metrics in summary["errors"].items()}
    assert errors["forecast"] < 0.7 * errors["seasonal_naive"] < errors["last_value"]
    assert summary["coverage"] == pytest.approx(dict.fromkeys(summary["coverage"], 0.9), abs=0.02)


def test_inaccurate_member_is_down_weighted(small_model):
    """The model's linear and seasonal members were fitted on another period."""
    frame, mse = make_waves(900, period=200, noise=0.02), {}
    for members in (["network"], ["linear"], ["seasonal"], ["network", "linear", "seasonal"]):
        config = merge_settings(SETTINGS, {"forecast": {"members": members}})
        summary = api.backtest(frame, config, small_model, 400, forecasts=False).summary
        mse[len(members), members[0]] = summary["errors"]["forecast"]["mse"]
    assert mse.pop((3, "network")) < 1.2 * min(mse.values())


def test_forecast_every_sets_origin_spacing(small_model):
    config = merge_settings(SETTINGS, {"forecast": {"every": 10}})
    result = api.backtest(make_waves(100), config, small_model)
    origins = result.forecasts["origin"].unique().sort().dt.epoch("ms")
    assert origins.to_list() == list(range(START, START + 100 * 60_000, 10 * 60_000))
    assert len(result.scores) == 100


@pytest.mark.parametrize(("factor", "offset"), [(1, 1e9), (1e-9, 0)])
def test_forecast_is_equivariant_to_scale_and_offset(factor, offset):
    frame = make_waves(300)
    rescaled = frame.with_columns(pl.col("temp") * factor + offset)
    plain, other = (
        api.backtest(data, SETTINGS, train_rows=250).forecasts.filter(channel="temp")
        for data in (frame, rescaled)
    )
    for column in ("value", "lower", "upper"):
        np.testing.assert_allclose((other[column] - offset) / factor, plain[column], atol=0.01)


def test_constant_channel_is_constant_and_absent_channel_is_null(small_model):
    frame = make_waves(100).with_columns(temp=5.0, flow=pl.lit(None, pl.Float64))
    forecasts = api.backtest(frame, SETTINGS, small_model).forecasts
    assert forecasts.filter(channel="temp")["value"].unique().to_list() == [5]
    assert forecasts.filter(channel="flow")["value"].is_null().all()
    assert forecasts.filter(channel="rpm")["value"].is_finite().all()


def test_circular_forecast_and_interval_wrap():
    result = backtest_single_channel(
        np.random.default_rng(0).normal(0, 2, 300) % 360, {"kind": "circular"}
    )
    late = result.forecasts.tail(400)
    assert late["lower"].is_between(340, 360).mean() > 0.8
    assert late["upper"].is_between(0, 20).mean() > 0.8
    assert result.summary["errors_by_channel"]["x"]["forecast"]["mae"] < 2.5


def test_limit_incident_opens_before_crossing_and_resolves_after():
    row = np.arange(600)
    values = 50 - 40 * np.cos(2 * np.pi * row / 100) * np.where(row < 400, 1, 0)
    alerts = backtest_single_channel(values, {"limits": [None, 85]}).alerts
    opened, resolved = [alert for alert in alerts if alert.kind == "forecast_limit"][-2:]
    crossing = START + 60_000 * (300 + np.argmax(values[300:] > 85))
    assert (opened.event, resolved.event, opened.id) == ("opened", "resolved", resolved.id)
    assert opened.time < crossing < resolved.time
    assert "x is forecast to rise above 85 in " in opened.summary


def test_device_switches_from_card_to_informer_without_gap():
    config = merge_settings(SETTINGS, {"model": {"context": 800}})
    model = api.fit(make_waves(1400), config)
    result = api.backtest(make_waves(850, seed=1), config, model)
    assert model.describe()["network"] == "informer"
    counts = result.summary["forecasts"]
    assert (counts["none"] <= 15, counts["informer"], sum(counts.values())) == (True, 51, 850)
    assert result.forecasts["value"].is_finite().sum() == 850 * 3 * 8


def test_card_forecasts_when_history_is_too_short_for_informer():
    config = merge_settings(SETTINGS, {"model": {"context": 800}})
    assert api.backtest(make_waves(330), config, train_rows=300).summary["forecasts"] == {
        "card": 31
    }


def test_memory_limit_error_shows_window_size():
    config = merge_settings(
        SETTINGS, {"model": {"context": 60_000}, "devices": {"memory": "500kB"}}
    )
    with pytest.raises(api.UserError, match=r"60,000 rows x 3 channels x 4 bytes"):
        api.backtest(make_waves(50), config)


@pytest.mark.parametrize("outlier", [65535, 1e28, 1e300])
def test_outlier_does_not_distort_later_forecasts(outlier):
    values = np.sin(np.arange(600) / 5) + np.random.default_rng(0).normal(0, 0.05, 600)
    values[400] = outlier
    assert backtest_single_channel(values).forecasts["value"].tail(8 * 150).abs().max() < 2


def test_interval_recovers_after_constant_period():
    values = np.random.default_rng(0).standard_normal(740)
    values[50:640] = 0
    first = backtest_single_channel(values).forecasts.filter(lead=1)[679:739]
    assert first.select(pl.lit(values[680:]).is_between("lower", "upper").mean()).item() > 0.75


def test_muted_device_opens_no_limit_incident():
    config = Config.from_settings({"step": "1m", "channels": {"x": {"limits": [None, 0]}}})
    pipeline = Pipeline(config)

    def list_limit_events(results):
        return [alert.event for alert in results.alerts if alert.kind == "forecast_limit"]

    def send_rows(first):
        time = START + 60_000 * np.arange(first, first + 20)
        return pipeline.process_readings(
            Readings.from_table(["d"], np.zeros(20, int), time, np.ones((20, 1)))
        )

    assert list_limit_events(send_rows(0)) == ["opened"]
    assert list_limit_events(
        pipeline.apply_command(DeviceCommand(action="mute", pattern="*", time=START))
    ) == ["resolved"]
    assert list_limit_events(send_rows(20)) == []


def test_constant_rows_are_forecast_and_sparse_history_is_rejected():
    assert backtest_single_channel(np.full(200, 3.0)).forecasts["value"].unique().to_list() == [3]
    with pytest.raises(api.UserError, match="check step"):
        api.fit(make_waves(3000).gather_every(10), SETTINGS)
