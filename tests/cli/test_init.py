"""From a topic or a file to scores, on a real broker, with the config as `init` prints it."""

import numpy as np
import pytest

from stream import api
from stream.autoconfig.cost_estimates import estimate_forecast_bytes, estimate_score_bytes
from stream.config import load_config
from testkit.message_formats import (
    MESSAGE_ENCODERS,
    REGISTRY_FORMATS,
    register_reading_schemas,
    serve_schema_registry,
)
from testkit.workers import invoke_cli, run_worker_to_end
from tests.fixtures.models import SETTINGS, make_waves

pytestmark = pytest.mark.service
CHANNELS = SETTINGS["channels"]
FRAME = make_waves(160, device_count=2).with_columns(
    device="line." + make_waves(160, device_count=2)["device"]
)
#: The settings that `small_model` requires. `init` infers all input settings.
MODEL_OPTIONS = [
    "--set=model={context: 32, compile: false}",
    "--set=forecast={horizon: 8, lookback: 64}",
    "--set=kafka.partitions=1",
]


@pytest.fixture(scope="module")
def expected_scores(small_model):
    scores = api.backtest(FRAME, SETTINGS, small_model, forecasts=False).scores
    assert scores["score"].count() > 100
    return scores.sort("device", "time")


@pytest.fixture(scope="module")
def registry():
    with serve_schema_registry() as registry:
        register_reading_schemas(registry, CHANNELS)
        yield registry


def run_init(directory, *arguments):
    (directory / "config.yaml").write_text(invoke_cli("init", *arguments), "utf-8")
    return load_config(directory / "config.yaml")


def assert_scores_match(broker, config, expected_scores):
    messages = sorted(
        broker.read_json(f"{config.name}.scores"), key=lambda s: (s["device"], s["time"])
    )
    assert [score["device"] for score in messages] == expected_scores["device"].to_list()
    assert [score["time"] for score in messages] == expected_scores["time"].dt.epoch("ms").to_list()
    scores = np.array([score["score"] for score in messages], float)
    np.testing.assert_allclose(scores, expected_scores["score"].to_numpy(), rtol=1e-4)


@pytest.mark.parametrize("name", MESSAGE_ENCODERS)
def test_init_then_run_gives_backtest_scores_for_every_format(
    name, broker, registry, small_model, expected_scores, tmp_path
):
    topic = broker.make_config().input.topics[0]
    broker.create_topic(topic)
    messages = (
        (key, value)
        for row in FRAME.iter_rows(named=True)
        for value, key in MESSAGE_ENCODERS[name](row.pop("device"), row.pop("time"), row)
    )
    broker.send_messages(topic, messages)
    settings = [
        *MODEL_OPTIONS,
        *[f"--set=input.registry.url={registry.url}"] * (name in REGISTRY_FORMATS),
    ]
    config = run_init(tmp_path, "--brokers", broker.address, "--topic", topic, *settings)
    assert (config.channel_names, config.step) == (CHANNELS, 60_000)
    assert config.grid.close_when_complete
    run_worker_to_end(config, small_model)
    assert_scores_match(broker, config, expected_scores)


def test_replayed_file_gives_backtest_scores(broker, small_model, expected_scores, tmp_path):
    file, topic = tmp_path / "pumps.csv", broker.make_config().input.topics[0]
    FRAME.rename({"device": "Machine ID", "time": "Time (UTC)"}).write_csv(file, separator=";")
    config = run_init(tmp_path, file, "--brokers", broker.address, "--topic", topic, *MODEL_OPTIONS)
    invoke_cli("replay", file, "--config", tmp_path / "config.yaml")
    run_worker_to_end(config, small_model)
    assert_scores_match(broker, config, expected_scores)
    for kind, estimate_bytes in (
        ("scores", estimate_score_bytes),
        ("forecasts", estimate_forecast_bytes),
    ):
        newest = broker.read_records(f"{config.name}.{kind}")[-50:]
        assert np.mean([len(record.value) for record in newest]) == pytest.approx(
            estimate_bytes(config), rel=0.35
        )
