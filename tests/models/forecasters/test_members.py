"""The contract of every registered non-neural member."""

from typing import get_args

import numpy as np
import pytest

from stream.config import Config
from stream.config.forecast import MemberName
from stream.forecasting.ensemble_batch import NETWORK_MEMBER
from stream.models.forecasters.members import FALLBACK_MEMBER, MEMBERS
from stream.models.imputation import fill_gaps
from tests.fixtures.models import SETTINGS

CONFIG = Config.from_settings(SETTINGS)


def make_windows():
    windows = np.random.default_rng(0).standard_normal((5, 3, 64), np.float32)
    windows -= windows[..., -1:]
    return windows, fill_gaps(windows)[0]


def test_every_selectable_member_is_registered():
    assert set(get_args(MemberName)) <= {NETWORK_MEMBER, *MEMBERS}


@pytest.mark.parametrize("name", MEMBERS)
def test_forecast_is_finite_and_independent_of_batch(name, small_model):
    member, (windows, first_observed) = MEMBERS[name](CONFIG), make_windows()
    member.activate_version(small_model)
    forecast = member.predict(windows, first_observed)
    assert (forecast.shape, forecast.dtype) == ((5, 3, 8), np.float32)
    assert np.isfinite(forecast).all()
    np.testing.assert_array_equal(member.predict(windows[2:3], first_observed[2:3]), forecast[2:3])


def test_fallback_forecasts_without_version():
    assert np.isfinite(MEMBERS[FALLBACK_MEMBER](CONFIG).predict(*make_windows())).all()
