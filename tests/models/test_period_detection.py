import numpy as np
import pytest

from stream.config.base import HOUR, MINUTE
from stream.models.period_detection import find_periods


@pytest.mark.parametrize("period", [7, 24, 150, 2000])
def test_period_is_found_despite_noise_trend_and_gaps(period):
    rng, row = np.random.default_rng(0), np.arange(max(8 * period, 500))
    values = np.sin(2 * np.pi * row / period) + 0.4 * rng.standard_normal(len(row)) + row / 300
    values[rng.random(len(row)) < 0.1] = np.nan
    assert find_periods(values[:, None], 7 * MINUTE)[0] == pytest.approx(period, rel=0.02)


def test_weekly_and_daily_periods_are_both_found():
    hour = np.arange(24 * 7 * 6)
    load = (hour % 24 >= 8) * (hour // 24 % 7 < 5) + 0.1 * np.random.default_rng(0).random(
        len(hour)
    )
    assert find_periods(load[:, None], HOUR) == [168, 24]


def test_noise_and_constants_have_no_period():
    noise = np.random.default_rng(0).standard_normal((3000, 2))
    assert find_periods(noise, MINUTE) == find_periods(np.ones((500, 1)), MINUTE) == []
