import numpy as np
import polars as pl
import pytest

from stream.config import Config
from stream.sources.channel_inference import infer_channel_settings
from stream.sources.files.reader import read_table
from tests.sources.files.sample_table import START_MS

ROW_COUNT = 600
RNG = np.random.default_rng(0)
NOISE = RNG.normal(4, 0.2, ROW_COUNT)
COUNTER = np.cumsum(RNG.integers(0, 9, ROW_COUNT)) + 40_000.0
WIND_DIRECTION = (350 + np.cumsum(RNG.normal(0, 6, ROW_COUNT))) % 360


def replace_values(values, replacements):
    values = values.copy()
    values[list(replacements)] = list(replacements.values())
    return values


CASES = {
    "fridge": (replace_values(NOISE, {5: 85, 9: -127}), {"sentinels": [-127, 85]}),
    "single": (
        replace_values(NOISE, {5: -999.9}).astype("f4"),
        {"sentinels": [np.float32(-999.9)]},
    ),
    "spike": (replace_values(NOISE, {5: 73}), {}),
    "boiler": (replace_values(NOISE + 70, {5: 85, 6: 85}), {}),
    "set_point": (RNG.choice([-200.0, 0, 200], ROW_COUNT), {}),
    "pulses": (replace_values(COUNTER, {300: 0}), {"kind": "counter"}),
    "energy_kWh": (np.r_[COUNTER[:300], COUNTER[:300] - 40_000] // 50, {"kind": "counter"}),
    "total_flow": (NOISE, {}),
    "warming": (np.linspace(20, 60, ROW_COUNT) + NOISE, {}),
    "WindDirection": (WIND_DIRECTION, {"kind": "circular"}),
    "vane": (WIND_DIRECTION, {"kind": "circular"}),
    "heading": (np.radians(WIND_DIRECTION - 180), {"kind": "circular", "period": 2 * np.pi}),
    "pitch_angle": (RNG.uniform(0, 90, ROW_COUNT), {}),
    "heater_watts": (np.where(np.arange(ROW_COUNT) % 40 < 20, 0, 355 + NOISE), {}),
    "target": (replace_values(NOISE * np.nan, {0: 60, 70: 65, 400: 60}), {"hold": True}),
    "slow": (np.where(np.arange(ROW_COUNT) % 10, np.nan, NOISE), {}),
    "once": (replace_values(NOISE * np.nan, {9: 60}), {"hold": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_infers_channel_settings(name):
    values, expected = CASES[name]
    frame = pl.DataFrame({"time": START_MS + 1000 * np.arange(ROW_COUNT), "x": NOISE, name: values})
    inferred = infer_channel_settings(
        read_table(frame, Config.from_settings({"channels": ["x", name]}))
    )
    assert {setting.key: setting.value for setting in inferred[name]} == expected
    assert inferred["x"] == []
