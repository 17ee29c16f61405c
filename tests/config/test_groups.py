import pytest

from stream.config import Config, load_config
from stream.config.groups import matches_device
from stream.errors import UserError

SETTINGS = {
    "step": "1s",
    "input": {"labels": ["site", "kind"]},
    "channels": {"temp": {"min_deviation": 2, "direction": "up"}, "wind": None},
    "forecast": {"horizon": 8, "every": 2},
    "groups": {
        "fans": {"match": {"kind": "fan"}, "step": "10s", "channels": ["rpm", "temp"]},
        "kilns": {
            "match": {"kind": ["kiln", 7], "device": "south/*"},
            "channels": {"temp": {"min_deviation": 30}},
            "forecast": {"horizon": 60},
        },
        "other": None,
    },
}


def test_group_inherits_what_it_does_not_set():
    groups = Config.from_settings(SETTINGS).with_overrides({"seed": 3}).resolve_groups()
    fans, kilns, other = groups.values()
    assert (fans.step, fans.channel_names, fans.seed) == (10_000, ["rpm", "temp"], 3)
    assert fans.channels["temp"].min_deviation == 2
    assert (kilns.step, kilns.forecast.horizon, kilns.forecast.every) == (1000, 60, 2)
    assert (kilns.channels["temp"].min_deviation, kilns.channels["temp"].direction) == (30, "up")
    assert other.channel_names == ["temp", "wind"]
    assert kilns.with_defaults({}).resolve_groups() == {"kilns": kilns}


def test_config_without_groups_is_one_group():
    config = Config()
    assert config.resolve_groups() == {None: config}


def test_first_matching_group_wins():
    config = Config.from_settings(SETTINGS)
    assert config.find_group("south/1", "sensors", {"kind": "7"}) == "kilns"
    assert config.find_group("north/1", "sensors", {"kind": "kiln"}) == "other"
    assert config.find_group("south/1", None, {"kind": "fan"}) == "fans"
    assert not matches_device({"site": ("*",)}, "south/1", "sensors", {})


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"groups": {"a": {"kafka": {}}}}, "groups.a: `kafka` cannot differ by group"),
        ({"groups": {"a": {"stp": "1s"}}}, "in groups.a, stp: unknown key"),
        ({"groups": {"a": {"channels": {"x": {"kind": "z"}}}}}, "in groups.a, channels.x.kind"),
        ({"groups": {"a/b": {}}}, "expected a group name"),
        ({"groups": {"a": {"match": {"line": 1}}}}, "groups.a.match: 'line' is neither"),
        ({"groups": {"a": {"match": {"device": []}}}}, "expected a pattern"),
        ({"input": {"labels": list("abcdefghi")}}, "at most 8"),
        ({"input": {"labels": ["topic"]}}, "invalid label 'topic'"),
        ({"input": {"labels": ["x"]}, "channels": ["x"]}, "in both input.labels and channels"),
    ],
)
def test_invalid_settings_are_refused(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Config.from_settings(settings)


def test_environment_and_assignments_reach_a_group(tmp_path, monkeypatch):
    (path := tmp_path / "plant.yaml").write_text("groups: {Fans: {channels: [Temp, a.b]}}")
    monkeypatch.setenv("SENSORCAST_GROUPS__FANS__CHANNELS__TEMP__HOLD", "true")
    config = load_config(path, ["groups.Fans.channels.a.b.input_only=true"])
    channels = config.resolve_groups()["Fans"].channels
    assert (channels["Temp"].hold, channels["a.b"].input_only) == (True, True)
