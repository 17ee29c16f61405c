"""`init` on fleets with labels, several equipment types and external conditions."""

import numpy as np
import polars as pl
import pytest
import yaml

from stream.autoconfig import builder
from stream.autoconfig.input_detection import detect_input_config
from stream.autoconfig.window_lengths import choose_window_lengths
from stream.config import Config
from stream.config.base import MINUTE
from stream.sources.files.reader import read_table
from testkit.plant import PLANT_SETTINGS, PLANT_START_MS, encode_plant_messages, make_plant_frame

PLANT = make_plant_frame(20, units_per_type=2)


@pytest.fixture(params=["topic", "topic without keys", "file"])
def run_init(request, monkeypatch, tmp_path):
    """Return a function that runs `init` on a frame, as a topic or a file."""

    def run_init(frame, **settings):
        config = Config.from_settings({"input": {"topics": ["plant"]}} | settings)
        if request.param != "file":
            values, keys, timestamps = encode_plant_messages(frame)
            keys = keys if request.param == "topic" else [None] * len(keys)
            monkeypatch.setattr(builder, "sample_topic", lambda *_: (values, keys, timestamps))
            text = builder.generate_topic_config(config)
        else:
            frame.write_csv(tmp_path / "plant.csv")
            text = builder.generate_file_config(tmp_path / "plant.csv", config)
        return Config.from_settings(yaml.safe_load(text))

    return run_init


def describe_groups(config):
    return {name: (each.step, each.channel_names) for name, each in config.resolve_groups().items()}


def get_matches(config):
    return {name: group.match for name, group in config.groups.items()}


@pytest.mark.parametrize("units_per_type", [1, 3])
def test_plant_gets_groups_composite_ids_and_labels(run_init, units_per_type):
    config = run_init(make_plant_frame(20, units_per_type))
    expected = Config.from_settings(PLANT_SETTINGS)
    assert describe_groups(config) == describe_groups(expected)
    assert get_matches(config) == get_matches(expected)
    assert config.input.labels == ("site", "type", "line")
    assert config.input.device == ("site", "unit")
    assert all(each.grid.close_when_complete for each in config.resolve_groups().values())


def test_without_a_separating_label_groups_match_device_names(run_init):
    config = run_init(PLANT.drop("type"))
    assert get_matches(config) == {
        "oven": {"device": ("*/oven-*",)},
        "pump": {"device": ("*/pump-*",)},
    }


def test_key_that_joins_fields_is_replaced_by_those_fields():
    values, _, timestamps = encode_plant_messages(PLANT)
    keys = [f"{site}/{unit}".encode() for site, unit in PLANT.select("site", "unit").iter_rows()]
    assert detect_input_config(values, keys, timestamps, Config()).input.device == ("site", "unit")


def test_step_alone_separates_groups(run_init):
    config = run_init(PLANT.drop("rpm", "vibration", "gas"))
    assert describe_groups(config) == {"oven": (MINUTE, ["temp"]), "pump": (10_000, ["temp"])}


def test_missing_sensor_is_no_group_and_set_point_and_status_are_no_labels(run_init):
    has_sensor = (pl.col("unit") != "pump-1") | (pl.col("site") != "north")
    frame = PLANT.filter(type="pump").drop("gas")
    config = run_init(
        frame.with_columns(pl.when(has_sensor).then("vibration"), target=60, state=pl.col("site"))
    )
    assert set(config.channels) == {"temp", "rpm", "vibration", "target"}
    assert (config.groups, config.input.labels) == ({}, ("site", "type", "line"))


def test_explicit_groups_are_completed(run_init):
    groups = {"hot": {"match": {"device": "*/oven-*"}, "channels": ["gas"]}, "other": {}}
    assert describe_groups(run_init(PLANT, groups=groups)) == {
        "hot": (MINUTE, ["gas"]),
        "other": (10_000, ["temp", "rpm", "vibration"]),
    }


def test_external_condition_that_explains_a_channel_is_input_only(run_init):
    frame = PLANT.filter(type="pump").select("time", "site", "unit", "temp")
    noise = pl.Series(np.random.default_rng(0).normal(0, 0.3, len(frame)))
    config = run_init(frame.with_columns(AmbientTemp=pl.col("temp") - 40 + noise, winding=noise))
    assert [name for name, each in config.channels.items() if each.input_only] == ["AmbientTemp"]
    assert not run_init(frame.with_columns(wind=noise)).channels["wind"].input_only


@pytest.mark.parametrize(("amplitude", "expected_count"), [(0, 0), (4, 10)])
def test_slow_random_signal_has_no_cycle_unless_one_is_added(amplitude, expected_count):
    row, period_count = np.arange(46 * 48), 0
    for seed in range(10):
        noise = np.random.default_rng(seed).normal(0, 0.2, len(row) + 499)
        wind = np.convolve(noise, 0.98 ** np.arange(500), "valid")
        cycle = amplitude * np.sin(2 * np.pi * row / 400)
        frame = pl.DataFrame({"time": PLANT_START_MS + 30 * MINUTE * row, "x": wind + cycle})
        period_count += len(choose_window_lengths(read_table(frame, Config())).periods)
    assert period_count == expected_count
