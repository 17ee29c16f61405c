from pathlib import Path

import numpy as np
import pytest

from stream import api
from stream.config import Config
from stream.errors import UserError
from stream.models.version import ModelVersion
from tests.fixtures.models import SETTINGS, make_waves

STORED_DIRECTORY = Path(__file__).parent / "stored"


def test_save_and_load_round_trip(small_model, small_model_file):
    loaded = ModelVersion.load(small_model_file)
    assert loaded.id == small_model.id
    assert loaded.describe() == small_model.describe()
    np.testing.assert_array_equal(loaded.weights["card"], small_model.weights["card"])


def test_format_1_file_gives_recorded_forecasts():
    """The file holds both networks, trained on simulated waves."""
    version = ModelVersion.load(STORED_DIRECTORY / "format-1.safetensors")
    config = {
        "model": {"compile": False},
        "learning": {"enabled": False},
        "forecast": {"members": ["network"]},
    }
    result = api.backtest(make_waves(200), config, version)
    assert result.summary["forecasts"].keys() == {"none", "card", "informer"}
    sampled = result.forecasts.filter(lead=8)["value"].to_numpy()[90::20]
    np.testing.assert_allclose(sampled, np.loadtxt(STORED_DIRECTORY / "format-1.txt"), rtol=1e-4)


def test_format_1_file_keeps_its_id_until_modified():
    version = ModelVersion.load(STORED_DIRECTORY / "format-1.safetensors")
    assert version.id == ModelVersion.from_bytes(version.to_bytes()).id == "723bdbf60433"
    child = ModelVersion.from_bytes(version.with_metadata(parent=version.id).to_bytes())
    assert child.id != version.id == child.metadata.parent
    np.testing.assert_equal(child.weights, version.weights)
    np.testing.assert_equal(child.member_parameters, version.member_parameters)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"channels": ["temp", "rpm"]}, r"channels is \['temp', 'rpm', 'flow'\] in the model"),
        ({"step": "5m"}, "step is 1m in the model and 5m in the config"),
        ({"forecast": {"horizon": 9}}, "forecast.horizon is 8 in the model and 9"),
        ({"model": {"context": 48}}, "model.context is 32 in the model and 48"),
    ],
)
def test_incompatible_config_error_names_difference(small_model, change, difference):
    with pytest.raises(UserError, match=difference):
        small_model.check_config(Config.from_settings(SETTINGS | change))


def test_complete_config_fills_unset_keys(small_model):
    config = small_model.complete_config(Config())
    assert (config.channel_names, config.forecast.horizon) == (["temp", "rpm", "flow"], 8)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: b"time,temp\n1,2\n",
        lambda data: data.replace(b"card.layers.0.mix.bias", b"card.layers.0.max.bias"),
        lambda data: data[:-4] + np.float32("nan").tobytes(),
    ],
)
def test_corrupt_model_is_rejected(small_model, corrupt):
    with pytest.raises(UserError, match="the data is corrupt"):
        ModelVersion.from_bytes(corrupt(small_model.to_bytes()))


def test_newer_format_error_suggests_upgrade(small_model):
    data = small_model.to_bytes().replace(b'format\\":2', b'format\\":9')
    with pytest.raises(UserError, match=r"format version 9 .* Upgrade sensorcast"):
        ModelVersion.from_bytes(data)


@pytest.mark.parametrize("is_format_1", [False, True])
def test_file_with_a_zeroed_second_half_is_refused(small_model, is_format_1):
    path = STORED_DIRECTORY / "format-1.safetensors"
    data = path.read_bytes() if is_format_1 else small_model.to_bytes()
    with pytest.raises(UserError, match="corrupt"):
        ModelVersion.from_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_file_with_one_changed_bit_is_refused_by_its_checksum(small_model):
    data = bytearray(small_model.to_bytes())
    data[len(data) // 2] ^= 1
    with pytest.raises(UserError, match="checksum"):
        ModelVersion.from_bytes(bytes(data))
