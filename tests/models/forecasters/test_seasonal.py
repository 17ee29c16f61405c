import numpy as np
import pytest

from stream.models.forecasters.seasonal import compute_offset_decay, predict_seasonal
from stream.models.imputation import fill_gaps


def forecast_series(series, period, persistence=1.0, horizon=6):
    windows = np.array([[series]], np.float32)
    windows -= windows[..., -1:]
    first_observed, _ = fill_gaps(windows)
    offset_decay = compute_offset_decay(np.float32([persistence]), horizon)
    return (
        predict_seasonal(windows, first_observed, np.array([period]), offset_decay)[0, 0]
        + series[-1]
    )


def test_cycle_repeats_and_offset_decays():
    assert forecast_series([1, 2, 3, 4] * 3, 4) == pytest.approx([1, 2, 3, 4, 1, 2])
    assert forecast_series([0, 0, 0, 0, 8], 4, 0.5, horizon=3) == pytest.approx([4, 2, 1])


def test_incomplete_cycle_gives_last_value():
    assert forecast_series([np.nan] * 9 + [1, 2, 3], 4) == pytest.approx([3] * 6)
