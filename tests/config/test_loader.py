import pytest

from stream.config import load_config
from stream.errors import UserError


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "config.yaml"


def test_assignment_overrides_environment_which_overrides_file(config_file, monkeypatch):
    config_file.write_text("forecast: {horizon: 1, every: 1, lookback: 10}")
    monkeypatch.setenv("SENSORCAST_FORECAST", "{horizon: 2}")
    monkeypatch.setenv("SENSORCAST_FORECAST__EVERY", "2")
    forecast = load_config(config_file, ["forecast.every=3"]).forecast
    assert (forecast.lookback, forecast.horizon, forecast.every) == (10, 2, 3)


def test_assignment_to_dotted_channel_name_keeps_other_channels(config_file):
    config_file.write_text("channels: [mem.used, temp]")
    channels = load_config(config_file, ["channels.mem.used.hold=true"]).channels
    assert {name: channels[name].hold for name in channels} == {"mem.used": True, "temp": False}


def test_password_in_environment_is_not_parsed_as_yaml(monkeypatch):
    monkeypatch.setenv("SENSORCAST_INPUT__REGISTRY__PASSWORD", "[a: {")
    assert load_config().input.registry.password.get_secret_value() == "[a: {"


def test_kubernetes_variable_is_ignored_but_misspelled_section_is_rejected(monkeypatch):
    monkeypatch.setenv("SENSORCAST_PORT", "tcp://127.0.0.1:9464")
    assert load_config().get_explicit_settings() == {}
    monkeypatch.setenv("SENSORCAST_FORCAST__HORIZON", "3")
    with pytest.raises(UserError, match="forcast: unknown key"):
        load_config()


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("step: 1m\nkafka: {password: hunter2: x}", "not valid YAML at line 2"),
        ("- hunter2", "must contain a mapping"),
        ("#" * (2**20 + 1), "size limit of 1 MiB"),
    ],
    ids=["syntax", "list", "size"],
)
def test_invalid_file_is_rejected_without_quoting_it(content, error_pattern, config_file):
    config_file.write_text(content)
    with pytest.raises(UserError, match=error_pattern) as error:
        load_config(config_file)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "value",
    [
        "\n  password: !Hunter2x",
        "\n  password: *Hunter2x",
        "\n  password: !Hunter2x!y",
        "\n  password: !!int Hunter2x",
        "\n  password: [Hunter2x]",
        "\n  password:Hunter2x",
        "{password:Hunter2x}",
        "{password Hunter2x}",
        "{password: my,Hunter2x}",
        "{password: {Hunter2x}}",
    ],
)
def test_malformed_password_is_not_quoted(value, config_file):
    config_file.write_text(f"kafka: {value}")
    with pytest.raises(UserError) as error:
        load_config(config_file)
    assert "Hunter" not in str(error.value)


@pytest.mark.parametrize("value", ["off", "no", "false"])
@pytest.mark.parametrize("key", ["kafka.retention", "devices.expiry", "detection.silence"])
def test_boolean_is_not_a_duration(key, value):
    with pytest.raises(UserError, match=f"{key}: invalid duration"):
        load_config(assignments=[f"{key}={value}"])


@pytest.mark.parametrize(
    "content", ["kafka: {keyed: true}\nkafka: {partitions: 2}", "channels: {1: {},\n'1': {}}"]
)
def test_duplicate_key_is_rejected(content, config_file):
    config_file.write_text(content)
    with pytest.raises(UserError, match=r"duplicate key at line 2, column 1.* is at line 1"):
        load_config(config_file)


def test_merged_key_may_be_overridden(config_file):
    config_file.write_text("channels: {a: &a {hold: yes, period: 1}, b: {<<: *a, period: 2}}")
    channel = load_config(config_file).channels["b"]
    assert (channel.hold, channel.period) == (True, 2)


@pytest.mark.parametrize("template", ["[{}]", "{{{}}}"], ids=["list", "mapping"])
def test_names_stay_as_typed(template, config_file):
    names = ["on", "NO", "true", "010", "10", "1.10", "1.1", "0x1F", "1_0", "1:30", "2027-01-08"]
    channels = template.format(", ".join(names))
    config_file.write_text(f"channels: {channels}\nname: 007\ninput: {{topics: [off, 0x1F]}}")
    config = load_config(config_file)
    assert config.channel_names == names
    assert (config.name, config.input.topics) == ("007", ("off", "0x1F"))


@pytest.mark.parametrize("name", ["null", "[a]", "{a: b}"])
def test_channel_name_that_is_not_text_is_rejected(name):
    with pytest.raises(UserError, match="channels: each name must be text"):
        load_config(assignments=[f"channels=[{name}]"])


def test_numbers_and_booleans_are_converted_where_expected(config_file):
    config_file.write_text("""
        channels: {a: {sentinels: [0xFFFF, 1.0e+3, -0.50], range: [-.inf, 1_000], hold: on}}
        forecast: {horizon: 010}
        model: {blend: 1, compile: False}
        input: {registry: {password: 0123}}
    """)
    config = load_config(config_file)
    channel = config.channels["a"]
    assert (channel.sentinels, channel.range) == ((65535, 1000, -0.5), (-float("inf"), 1000))
    assert (channel.hold, config.model.compile, config.model.blend) == (True, False, 1)
    assert config.forecast.horizon == 10
    assert config.input.registry.password.get_secret_value() == "0123"


@pytest.mark.parametrize(
    ("channels", "typed_name", "expected_names"),
    [
        ("[Temp]", "Temp", ["Temp"]),
        ("[temp]", "TEMP", ["temp"]),
        ("[temp, Temp]", "Temp", ["temp", "Temp"]),
        ("{rpm: {}}", "Temp", ["rpm", "Temp"]),
    ],
)
def test_variable_addresses_channel_in_its_letter_case(
    channels, typed_name, expected_names, config_file, monkeypatch
):
    config_file.write_text(f"channels: {channels}")
    monkeypatch.setenv(f"SENSORCAST_CHANNELS__{typed_name}__KIND", "counter")
    config = load_config(config_file)
    assert config.channel_names == expected_names
    assert config.channels[expected_names[-1]].kind == "counter"


def test_variable_that_matches_several_channels_is_rejected(monkeypatch):
    monkeypatch.setenv("SENSORCAST_CHANNELS", "[temp, Temp]")
    monkeypatch.setenv("SENSORCAST_CHANNELS__TEMP__KIND", "counter")
    with pytest.raises(UserError, match="matches temp and Temp"):
        load_config()


def test_invalid_name_error_lists_allowed_characters():
    with pytest.raises(UserError, match="name: expected 1 to 200 ASCII letters"):
        load_config(assignments=["name=Kühlung"])
