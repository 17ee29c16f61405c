import numpy as np
import torch

from stream.config import Config
from stream.forecasting.rolling_forecast import ForecastOrigins, RollingForecast
from stream.models.forecasters.card.quantile_head import QuantileForecast, advance_forecast
from stream.state.store import StateStore

CONFIG = Config.from_settings({"step": "1s", "channels": ["x", "y"]})
OUTPUTS = np.random.default_rng(0).uniform(0.1, 0.9, (2, 7, 31)).astype(np.float32)


def predict_rows(values, steps, device="f"):
    """Return the forecasts at `steps` of `values` [step, channel], and the steps with a pass."""
    store, steps, pass_steps = StateStore(CONFIG), np.array(steps), []
    rolling_forecast = RollingForecast(CONFIG, store)
    # The name "f" has the phase 0.
    padded = np.pad(values, ((15, 0), (0, 0)), constant_values=np.nan)
    windows = np.stack([(padded[step : step + 16] - values[step]).T for step in steps])
    origins = ForecastOrigins(
        store.admit_devices([device]).repeat(len(steps)), 1000 * steps, values[steps],
        np.ones((len(steps), 2), np.float32), np.ascontiguousarray(windows, np.float32),
    )  # fmt: skip

    def run_network(indices):
        pass_steps.extend(steps[indices].tolist())
        return np.stack([OUTPUTS] * len(indices))

    return rolling_forecast.predict(origins, run_network), pass_steps


def test_correction_equals_the_one_that_is_trained():
    values = np.random.default_rng(1).standard_normal((8, 2))
    values[3] = np.nan
    steps = [0, 1, 2, 4, 5, 6, 7]
    forecasts, _ = predict_rows(values, steps)
    outputs = torch.tensor(OUTPUTS).transpose(0, 1)[..., None]
    expected = QuantileForecast(*outputs[:3], outputs[3:])
    for step in range(1, 8):
        change = torch.tensor(values[step] - values[0], dtype=torch.float32)[:, None]
        expected = advance_forecast(expected, change.nan_to_num(), change.isfinite().float())
        if step in steps:
            parts = [expected.median - change[:, None], expected.lower_width, expected.upper_width]
            actual = forecasts[:, steps.index(step)]
            np.testing.assert_allclose(actual, torch.stack(parts)[:, :, :24, 0], atol=1e-5)


def test_network_runs_every_eighth_step_and_after_a_jump():
    values = np.zeros((40, 2))
    values[21:, 1] = 7
    assert predict_rows(values, [*range(30), 38, 39])[1] == [0, 8, 16, 21, 24, 38]


def test_passes_of_a_fleet_are_spread_over_all_steps():
    values = np.zeros((16, 2))
    last_pass_steps = {predict_rows(values, range(16), f"pump-{n}")[1][-1] for n in range(40)}
    assert last_pass_steps == set(range(8, 16))
