import numpy as np
import polars as pl
import pytest

from stream import api
from tests.fixtures.models import START


def backtest_values(values, step_ms, channel=None, **settings):
    """Return the forecasts of one channel, with each one's target row and actual value."""
    frame = pl.DataFrame({"time": START + step_ms * np.arange(len(values)), "x": values})
    base = {"channels": {"x": channel}, "model": {"compile": False}, "learning": {"effort": 0.1}}
    forecasts = api.backtest(frame, base | settings).forecasts
    row = (pl.col("origin").dt.epoch("ms") - START) // step_ms + pl.col("lead")
    forecasts = forecasts.with_columns(row=row).filter(pl.col("row") < len(values))
    return forecasts.with_columns(
        actual=values[forecasts["row"]], width=pl.col("upper") - pl.col("lower")
    )


def test_solar_interval_is_never_negative_narrow_at_night_and_covers_the_day():
    rng, hour = np.random.default_rng(1), np.arange(20 * 96) % 96 / 4
    clear_sky = np.clip(np.sin((hour - 6) / 12 * np.pi), 0, None)
    power = 3000 * clear_sky * rng.uniform(0.6, 1, 20).repeat(96) * rng.normal(1, 0.05, len(hour))
    forecasts = backtest_values(power.round(), 900_000)
    assert forecasts["lower"].min() == 0
    forecasts, hour = forecasts.filter(pl.col("row") >= 500), pl.col("row") % 96 / 4
    assert forecasts.filter(~hour.is_between(5, 19))["width"].mean() < 100
    for start in (7, 12):
        day = forecasts.filter(hour.is_between(start, start + 5))
        assert day.select(pl.col("actual").is_between("lower", "upper").mean()).item() > 0.82


def test_forecast_can_cross_a_lower_limit_of_zero():
    forecasts = backtest_values(np.linspace(30, 0.05, 300), 60_000, {"limits": [0, None]})
    assert forecasts["lower"].min() < 0


def test_forecast_and_interval_stay_within_range():
    values = np.clip(70 + 50 * np.sin(np.arange(250) / 6), 30, 100)
    forecasts = backtest_values(values, 60_000, {"range": [30, 100]})
    assert (forecasts["lower"].min(), forecasts["upper"].max()) == (30, 100)


def test_positive_channel_that_does_not_rest_at_zero_may_be_forecast_below_it():
    frame = pl.DataFrame({"time": START + 60_000 * np.arange(120), "x": np.linspace(20, 1, 120)})
    assert api.backtest(frame, {"model": {"compile": False}}).forecasts["value"][-1] < 0


@pytest.mark.parametrize("members", [["network", "linear", "seasonal"], ["seasonal"]])
@pytest.mark.parametrize("outlier_row", [200, 201, 224])
def test_interval_recovers_from_an_outlier_with_rare_forecasts(members, outlier_row):
    values = 20 + np.random.default_rng(0).standard_normal(350)
    values[outlier_row] = 65535
    forecasts = backtest_values(values, 60_000, forecast={"every": 50, "members": members})
    assert forecasts.filter(pl.col("row") > 300)["width"].max() < 25
