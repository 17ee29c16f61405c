"""`init` on files, and on samples of topics."""

import json

import numpy as np
import polars as pl
import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from stream.autoconfig import builder
from stream.autoconfig.cost_estimates import estimate_costs
from stream.autoconfig.yaml_writer import render_yaml
from stream.cli.commands import sensorcast
from stream.config import Config, load_config
from stream.config.base import HOUR, MINUTE, SECOND
from stream.errors import UserError
from stream.sources.files.reader import read_table
from tests.sources.files.sample_table import START_MS


def make_frame(row_count, step, *periods, device_count=1):
    row, random = np.arange(row_count).repeat(device_count), np.random.default_rng(0)
    signal = sum(np.sin(2 * np.pi * row / period) for period in periods) + random.normal(
        0, 0.2, len(row)
    )
    device = np.tile(np.arange(device_count), row_count)
    return pl.DataFrame({"ts": START_MS + row * step, "device": device, "x": signal})


@pytest.fixture
def run_init(tmp_path):
    """Return a function that runs `init` on a frame, and returns its output and config."""

    def run_init(frame, *arguments):
        frame.write_csv(tmp_path / "plant 1.csv")
        arguments = ["init", str(tmp_path / "plant 1.csv"), *arguments]
        result = CliRunner().invoke(sensorcast, arguments, catch_exceptions=False)
        (tmp_path / "config.yaml").write_bytes(result.stdout_bytes)
        return result.stdout, load_config(tmp_path / "config.yaml")

    return run_init


def test_generated_config_contains_all_inferred_settings(run_init, tmp_path):
    random = np.random.default_rng(1)
    daily = np.sin(np.arange(8000) // 2 * np.pi / 12)
    frame = make_frame(4000, HOUR, 24, device_count=2).with_columns(
        fridge=np.where(np.arange(8000) == 7, -127, random.normal(4, 0.2, 8000) + daily),
        energy=np.cumsum(random.random(8000)),
        wind_direction=random.uniform(0, 360, 8000),
        note=pl.lit("fine"),
    )
    text, config = run_init(frame)
    assert (config.input.time, config.input.device, config.step) == ("ts", "device", HOUR)
    assert (config.name, config.input.topics) == ("sensorcast-plant-1", ("plant-1",))
    assert config.channel_names == ["x", "fridge", "energy", "wind_direction"]
    assert config.get_explicit_settings()["channels"] == {
        "x": {},
        "fridge": {"sentinels": (-127,)},
        "energy": {"kind": "counter"},
        "wind_direction": {"kind": "circular"},
    }
    assert (config.model.context, config.forecast.horizon, config.forecast.every) == (96, 24, 1)
    assert config.grid.close_when_complete
    for expected_text in (
        "1 day (24 rows)",
        "'note' (text",
        "2 devices",
        "memory:",
        "cores:",
        "output:",
    ):
        assert expected_text in text
    assert read_table(tmp_path / "plant 1.csv", config).config == config


def test_weekly_period_in_minute_data_gives_context_over_one_week(run_init):
    _, config = run_init(make_frame(5 * 10_080, MINUTE, 1440, 10_080))
    assert 10_080 < config.model.context <= 2 * 10_080
    assert (config.forecast.horizon, config.forecast.every) == (240, 10)


def test_large_fast_fleet_gets_longer_forecast_interval(run_init):
    _, config = run_init(make_frame(20, SECOND, device_count=500).with_columns(y="x", z="x"))
    costs = estimate_costs(config, 500, 1)
    assert config.forecast.every > 1
    assert costs.forecast_bytes_per_day <= costs.score_bytes_per_day


def test_several_readings_per_step_disable_close_when_complete(run_init):
    _, config = run_init(make_frame(300, SECOND), "--set", "step=10s")
    assert (config.step, config.grid.close_when_complete) == (10 * SECOND, False)


def test_explicit_settings_are_preserved_and_secrets_omitted(run_init, tmp_path, monkeypatch):
    monkeypatch.setenv("SENSORCAST_KAFKA__PASSWORD", "hunter2")
    settings = [
        "kafka={security_protocol: SASL_SSL, username: me}", "input.registry.password=hunter3",
        "input.registry.ca_file=/ca.pem", "devices.memory=1GiB", "forecast.horizon=7",
    ]  # fmt: skip
    text, config = run_init(
        make_frame(300, HOUR, 24), "--topic", "t", *(f"--set={s}" for s in settings)
    )
    assert "hunter" not in text
    assert "SENSORCAST_INPUT__REGISTRY__PASSWORD" in text
    assert (config.kafka.username, config.input.topics) == ("me", ("t",))
    assert (config.forecast.horizon, config.devices.memory) == (7, 2**30)


@pytest.mark.parametrize(
    ("send_interval_ms", "grace"), [(1000, 6000), (0, None)], ids=["live", "one burst"]
)
def test_out_of_order_topic_with_set_point_gets_grace_and_hold(
    send_interval_ms, grace, monkeypatch
):
    seconds = np.arange(200).reshape(-1, 5)[:, ::-1].ravel().tolist()
    readings = [(second, "temp", np.sin(second)) for second in seconds]
    readings = [(0, "target", 60), *readings, (196, "target", 65), (199, "target", 60)]
    values = [
        json.dumps({"ts": START_MS + 1000 * second, "tag": tag, "value": value}).encode()
        for second, tag, value in readings
    ]
    sample = (
        [*values, b"no json"],
        [b"p1"] * 204,
        [START_MS + send_interval_ms * index for index in range(204)],
    )
    monkeypatch.setattr(builder, "sample_topic", lambda config, count: sample)
    text = CliRunner().invoke(sensorcast, ["init", "--topic=t"], catch_exceptions=False).stdout
    config = Config.from_settings(yaml.safe_load(text))
    assert (config.step, config.grid.close_when_complete) == (1000, False)
    assert config.grid.grace == grace
    assert (config.channels["temp"].hold, config.channels["target"].hold) == (False, True)
    assert "1 of them would go to the dead-letter topic" in text


def test_init_requires_file_or_topic():
    with pytest.raises(UserError, match="give a FILE, or a topic"):
        CliRunner().invoke(sensorcast, ["init"], catch_exceptions=False)


YAML_EDGE_CASE_NAMES = [
    "on",
    "null",
    "1e3",
    "1_0",
    "<<",
    "a: b #c",
    "x\nstep: 1",
    "\x85\u2028",
    "é" * 1200,
    "10m",
]


@given(st.lists(st.text(min_size=1), unique=True))
def test_arbitrary_names_round_trip_through_commented_yaml(names):
    names += YAML_EDGE_CASE_NAMES
    settings = {"input": {"ignore": names}, "channels": {name: {"period": 1e-7} for name in names}}
    comments = {(): names} | {("channels", name): [name] for name in names}
    assert yaml.safe_load(render_yaml(settings, comments).encode()) == settings


def test_separating_field_is_explained(monkeypatch):
    rows = [
        {"ts": START_MS + index // 2 * 1000, "pump": index % 2, "x": index % 7}
        for index in range(40)
    ]
    sample = [json.dumps(row).encode() for row in rows], [None] * 40, [START_MS] * 40
    monkeypatch.setattr(builder, "sample_topic", lambda config, count: sample)
    text = CliRunner().invoke(sensorcast, ["init", "--topic=t"], catch_exceptions=False).stdout
    assert "'pump' is in input.device, since it separates series" in text
