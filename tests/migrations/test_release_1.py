"""What release 0.1.0 stored opens whole. `release_1/README.md` describes the files."""

import json
import threading
from bisect import bisect_left
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import zstandard
from kafka import TopicPartition
from kafka.errors import KafkaError, NoError
from kafka.structs import OffsetAndMetadata
from polars.testing import assert_frame_equal

from stream import api
from stream.batches.alerts import DeviceCommand
from stream.config import Config
from stream.kafka import create_consumer
from stream.learning.learner import Learner
from stream.sources.simulator import PumpSimulator, SimulatedFault, make_recurring_faults
from stream.topics.device_commands import CommandTable
from stream.topics.pipeline_identity import claim_pipeline
from stream.trainer.leader_election import TrainerService
from testkit.waiting import wait_until
from testkit.workers import (
    invoke_cli,
    prepare_all_topics,
    read_outputs,
    run_worker_to_end,
    send_fleet_rows,
    write_config_file,
)

DIRECTORY = Path(__file__).parent / "release_1"
FLEET = PumpSimulator(4, faults=[SimulatedFault("bearing", 1, 330, 50)])
MODEL_ID = "7c42831d4a01"


def read_compressed(name):
    return zstandard.decompress((DIRECTORY / name).read_bytes())


def load_topics(broker, dump):
    """Produce the dumped records, commit the group offsets, and return the config.

    The dump has no transaction markers, so each offset is translated to its new position.
    """
    config = Config.from_settings(dump["settings"])
    config = config.with_overrides({"kafka": {"brokers": broker.address}})
    broker.create_topic(config.input.topics[0])
    prepare_all_topics(config)
    for topic, contents in dump["topics"].items():
        messages = [(key, value, partition) for partition, _, key, value in contents["records"]]
        broker.send_messages(topic, messages)

    def translate_offset(topic, partition, offset):
        records = dump["topics"][topic]["records"]
        return bisect_left([record[1] for record in records if record[0] == partition], offset)

    with broker.create_admin_client() as admin:
        for group, offsets in dump["offsets"].items():
            commits = {}
            for topic, partition, offset, metadata in offsets:
                if metadata:
                    fields = json.loads(metadata)
                    fields["start"] = translate_offset("released.state", partition, fields["start"])
                    metadata = json.dumps(fields)
                offset = translate_offset(topic, partition, offset)
                commits[TopicPartition(topic, partition)] = OffsetAndMetadata(offset, metadata)
            commit = partial(admin.alter_group_offsets, group, commits)
            wait_until(
                lambda commit=commit: set(commit().values()) == {NoError},
                ignored_errors=(KafkaError,),
            )
    return config


@pytest.fixture(scope="module")
def config(broker):
    return load_topics(broker, msgspec.msgpack.decode(read_compressed("topics.msgpack.zst")))


@pytest.fixture(scope="module")
def expected():
    return json.loads(read_compressed("topics-outputs.json.zst"))


@pytest.fixture(scope="module")
def outputs(broker, config):
    send_fleet_rows(broker, config, FLEET, 347, 440)
    claim_pipeline(config, prepare_all_topics(config))
    run_worker_to_end(config)
    return read_outputs(broker, config, ["scores", "forecasts", "alerts", "dead-letter"])


@pytest.mark.service
def test_each_row_is_scored_once_without_warm_up(outputs, expected):
    assert not [key for key in outputs if key[0] == "dead-letter"]
    for device, expected_scores in expected["scores"].items():
        scores = outputs["scores", device]
        for field in ("time", "status", "progress", "model"):
            assert [row[field] for row in scores] == [row[field] for row in expected_scores]
        # The score has changed since that release, but it flags no row that was clearly normal.
        for row, original in zip(scores, expected_scores, strict=True):
            assert row["score"] is None or row["score"] < 1 or original["score"] > 0.5


@pytest.mark.service
def test_open_incident_resolves_under_its_id(outputs, expected):
    (opened,) = expected["alerts_before"]
    alerts = [alert for (kind, _), each in outputs.items() if kind == "alerts" for alert in each]
    assert {alert["id"] for alert in alerts} == {opened["id"]}
    assert "opened" not in [alert["event"] for alert in alerts]
    assert alerts[-1]["event"] == "resolved"
    assert alerts[-1]["time"] >= FLEET.start_time + 380 * FLEET.step_ms


@pytest.mark.service
def test_forecasts_continue_unchanged(outputs, expected):
    for device, expected_forecasts in expected["forecasts"].items():
        for forecast, original in zip(outputs["forecasts", device], expected_forecasts):  # noqa: B905
            assert (forecast["origin"], forecast["model"]) == (original["origin"], MODEL_ID)
            for channel, band in original["channels"].items():
                for name, values in band.items():
                    np.testing.assert_allclose(forecast["channels"][channel][name], values, 1e-3)


@pytest.mark.service
def test_model_registry_lists_the_serving_version(config, tmp_path):
    listing = invoke_cli("models", "list", write_config_file(config, tmp_path))
    assert listing.splitlines()[1].split()[:2] == [MODEL_ID, "serving"]


@pytest.mark.service
def test_trainer_continues_from_its_sample_and_the_rows_after_it(
    broker, config, outputs, monkeypatch
):
    # The value follows a table entry's header of 5 bytes.
    stored = safetensors.numpy.load(broker.read_records("released.sample")[0].value[5:])
    rows_end_offset = broker.read_records("released.rows")[-1].offset + 1
    monkeypatch.setattr(Learner, "step", lambda _: [])
    with closing(TrainerService(config, threading.Event())) as service:
        wait_until(lambda: service.run_iteration(rows_end_offset) and service.active_trainer)
        arrays = safetensors.numpy.load(service.active_trainer.groups[None].learner.export_state())
    steps = (arrays["time"] - FLEET.start_time) // FLEET.step_ms
    assert steps.tolist() == list(range(440)) * len(FLEET.devices)
    assert 0 < stored["lengths"].max() <= 345
    for before, after in zip(
        np.split(stored["values"], np.cumsum(stored["lengths"])[:-1]),
        np.split(arrays["values"], len(FLEET.devices)),
        strict=True,
    ):
        np.testing.assert_array_equal(after[: len(before)], before)


@pytest.mark.service
def test_commands_are_read(config):
    commands = CommandTable(config, prepare_all_topics(config))
    with create_consumer(config) as consumer:
        commands.load_records(consumer)
    mute = DeviceCommand(action="mute", pattern="pump-03", time=1799402429635, until=1799406029635)
    assert commands.list_commands(0) == [(0, mute)]


def test_model_file_keeps_its_id_and_backtest_outputs():
    frame = PumpSimulator(3, faults=make_recurring_faults(3, 250), drift_start_step=500)
    settings = {"model": {"compile": False}, "learning": {"enabled": False}}
    result = api.backtest(frame.generate_frame(0, 800), settings, DIRECTORY / "card.safetensors")
    assert result.model.id == MODEL_ID
    sampled_forecasts = result.forecasts.filter(pl.col("origin").rank("dense") % 50 == 0)
    original = pl.read_parquet(DIRECTORY / "backtest-forecasts.parquet")
    assert_frame_equal(
        sampled_forecasts.select(original.columns), original, rel_tol=1e-3, abs_tol=1e-3
    )
    original = pl.read_parquet(DIRECTORY / "backtest-scores.parquet")
    columns = "device", "time", "status"
    assert_frame_equal(result.scores.select(columns), original.select(columns))
