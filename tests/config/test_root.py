import pytest

from stream.config import Config
from stream.errors import UserError


def test_overrides_replace_explicit_settings_and_defaults_do_not():
    config = Config.from_settings({"step": "1m", "forecast": {"horizon": 5}})
    settings = {"forecast": {"horizon": 7, "every": 2}}
    assert config.with_overrides(settings).get_explicit_settings() == {"step": "1m", **settings}
    assert config.with_defaults(settings).get_explicit_settings() == {
        "step": "1m",
        "forecast": {"horizon": 5, "every": 2},
    }


@pytest.mark.parametrize(
    ("settings", "error_pattern"),
    [
        ({"forecast": {"horizn": 1}}, r"forecast\.horizn: unknown key \(valid keys: horizon, "),
        ({"channels": {"a": {"knd": 1}}}, r"channels\.a\.knd: unknown key \(valid keys: kind, "),
        ({"channels": ["a", "b", "a"]}, "channels: duplicate names: a"),
        ({"channels": {"a": {"range": [2, 1]}}}, "range must be"),
        ({"step": "0s", "seed": -1}, "step: must be at least 1ms; seed: "),
        ({"timezone": "Berlin"}, "unknown time zone 'Berlin'"),
        ({"file": {"encoding": "latin99"}}, "unknown encoding 'latin99'"),
        ({"input": {"channel": "tag"}}, "input: `channel` and `value` must both be set"),
        ({"input": {"format": "avro"}}, r"registry\.url"),
        ({"kafka": {"username": "user"}}, "requires security_protocol: SASL_SSL"),
    ],
)
def test_validation_error_names_key_and_cause(settings, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        Config.from_settings(settings)
