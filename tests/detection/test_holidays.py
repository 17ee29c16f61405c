"""`calendar` on a simulated plant that works from Monday to Friday, 6:00 to 18:00."""

from datetime import date

import numpy as np
import pytest

from stream.batches.readings import Readings
from stream.config import Config
from stream.config.base import DAY
from stream.errors import UserError
from stream.holiday_calendar import HolidayCalendar
from tests.detection.harness import DetectorHarness, make_noise

ROWS_PER_DAY = 96
#: Day 0 is Monday, 2026-01-05, so days 30 and 44 are Wednesdays.
CALENDAR = {"dates": ["2026-02-04", "2026-02-18"]}
WORKING, RESTING, SHUT_DOWN = "working", "resting", "shut down"
WEEK = [WORKING] * 5 + [RESTING] * 2


def simulate_days(modes, seed):
    hours = np.arange(ROWS_PER_DAY) * 24 / ROWS_PER_DAY
    loads = {
        WORKING: 20 + 60.0 * ((hours >= 6) & (hours < 18)),
        RESTING: 20 + 0 * hours,
        SHUT_DOWN: 0 * hours,
    }
    load = np.concatenate([loads[mode] for mode in modes])
    return load[:, None] * [1, 0.5, 2] + make_noise(len(load), seed)


def create_harness(calendar):
    """Return a harness whose next day is the first holiday."""
    settings = {
        "step": "15m",
        "channels": ["power", "temp", "flow"],
        "forecast": {"members": ["seasonal"], "lookback": 800, "every": 4, "horizon": 20},
        "calendar": calendar,
    }
    return DetectorHarness(simulate_days((WEEK * 5)[:30], 0), settings)


@pytest.mark.parametrize(
    ("calendar", "mode", "is_reported"),
    [
        (CALENDAR, RESTING, False),
        (CALENDAR, WORKING, True),
        ({}, RESTING, True),
        ({}, WORKING, False),
    ],
)
def test_holiday_is_expected_to_be_a_day_of_rest(calendar, mode, is_reported):
    result = create_harness(calendar).score_values(simulate_days([mode], 1))
    assert bool(result.alerts) == is_reported
    assert not (calendar and result.scores.learnable.any())


def test_holiday_is_not_learned_as_a_working_day():
    harness = create_harness(CALENDAR)
    result = harness.score_values(simulate_days([RESTING, *WEEK[3:], *WEEK[:3]], 1))
    assert result.alerts == []
    next_wednesday_noon = 7 * ROWS_PER_DAY + 48
    assert result.scores.channel_expected[next_wednesday_noon, 0] == pytest.approx(80, abs=4)


def test_holiday_may_resemble_the_previous_holiday():
    harness = create_harness(CALENDAR)
    assert harness.score_values(simulate_days([SHUT_DOWN], 1)).alerts
    harness.score_values(simulate_days([*WEEK[3:], *WEEK, *WEEK[:2]], 2))
    result = harness.score_values(simulate_days([SHUT_DOWN, WORKING], 3))
    assert result.alerts == []
    assert np.isfinite(result.score).all()


@pytest.mark.parametrize("calendar", [CALENDAR, {}])
def test_forecast_of_a_holiday_and_of_the_day_after(calendar):
    harness = create_harness(calendar)

    def forecast_power_at_nine(values):
        """Score `values`, which end at 4:00, and return the power forecast for 9:00."""
        harness.score_values(values[:-1])
        readings = Readings.from_table(
            ["pump"], np.zeros(1, int), np.array([harness.time]), values[-1:]
        )
        harness.time += harness.config.step_ms
        results = harness.pipeline.process_readings(readings), harness.pipeline.flush_open_rows()
        (batch,) = [batch for result in results for batch in result.scored_batches]
        return batch.forecasts.value[0, 0, 19]

    values = simulate_days([RESTING, WORKING], 1)
    holiday_power = forecast_power_at_nine(values[:17])
    next_power = forecast_power_at_nine(values[17 : ROWS_PER_DAY + 17])
    if calendar:
        assert holiday_power < 25
        assert next_power > 60
    else:
        assert holiday_power > 50


def test_public_holidays_move_to_the_day_of_rest():
    def shift_date(text, **settings):
        calendar = HolidayCalendar(Config.from_settings({"calendar": settings}).calendar)
        time = np.array([text], "datetime64[ms]").astype(np.int64)
        return (calendar.shift_holidays(time) // DAY).astype("datetime64[D]")[0].item()

    assert shift_date("2027-01-06T12", holidays="DE-BY") == date(2027, 1, 3)
    assert shift_date("2027-01-06T12", holidays="de") == date(2027, 1, 6)
    assert shift_date("2027-01-06T12", holidays="IT", rest_day="friday") == date(2027, 1, 1)


@pytest.mark.parametrize(
    ("region", "message"),
    [("XX", "unknown country 'XX'"), ("DE-XX", "valid codes: BB, BE"), (False, "quote Norway")],
)
def test_unknown_region_is_rejected(region, message):
    with pytest.raises(UserError, match=message):
        Config.from_settings({"calendar": {"holidays": region}})
