"""A simulated plant with two groups, in one deployment on a real broker."""

import json

import polars as pl
import pytest

from stream import api
from stream.errors import UserError
from stream.models.group_models import collect_models, load_models
from stream.topics.cli_session import load_model_registry
from stream.topics.pipeline_identity import claim_pipeline
from stream.trainer.inline_trainer import InlineTrainer
from testkit.plant import (
    PLANT_SETTINGS,
    PLANT_START_MS,
    add_fault,
    encode_plant_messages,
    make_plant_frame,
)
from testkit.waiting import wait_until
from testkit.workers import (
    SMALL_SETTINGS,
    ForkedCliProcess,
    assert_outputs_equal,
    create_worker,
    invoke_cli,
    prepare_all_topics,
    read_outputs,
    run_worker_in_thread,
    run_worker_to_end,
    write_config_file,
)

MINUTES = 60
FRAME = add_fault(make_plant_frame(MINUTES), "south/pump-1", "rpm", PLANT_START_MS + 3_300_000, 400)
OVEN_SETTINGS = {"forecast": {"horizon": 4}, "detection": {"sensitivity": 2}}


def make_config(broker, group=None):
    """Return the plant's config or, for `group`, that of a deployment of its own."""
    config = broker.make_config(**SMALL_SETTINGS).with_overrides(PLANT_SETTINGS)
    config = config.with_overrides(
        {"groups": {"oven": OVEN_SETTINGS}, "detection": {"silence": "1h"}}
    )
    broker.create_topic(config.input.topics[0], 3)
    if group:
        return config.from_settings(config.resolve_groups()[group].get_explicit_settings())
    return config


def send_minutes(broker, config, start, end, group=None):
    minute = (pl.col("time") - PLANT_START_MS) // 60_000
    frame = FRAME.filter(
        minute.is_between(start, end, "left"),
        pl.col("type").is_in([group] if group else ["pump", "oven"]),
    )
    values, keys, _ = encode_plant_messages(frame)
    broker.send_messages(config.input.topics[0], zip(keys, values, strict=True))


@pytest.fixture(scope="module")
def versions(broker):
    history, configs = make_plant_frame(200, seed=1), make_config(broker).resolve_groups()
    return {
        name: api.fit(
            history.filter(type=name)
            .head(400)
            .select("time", "site", "unit", "type", "line", *config.channels),
            config.from_settings(config.get_explicit_settings()),
        )
        for name, config in configs.items()
    }


@pytest.fixture(scope="module")
def expected_outputs(broker, versions):
    """The outputs of one deployment for each group."""
    outputs = {}
    for group, version in versions.items():
        config = make_config(broker, group)
        send_minutes(broker, config, 0, MINUTES, group)
        run_worker_to_end(config, version)
        for key, messages in read_outputs(broker, config).items():
            outputs[key] = [message | {"group": group} for message in messages]
    return outputs


def test_outputs_equal_those_of_separate_deployments_through_a_rebalance_and_a_kill(
    broker, versions, expected_outputs, tmp_path
):
    config, model_file = make_config(broker), tmp_path / "plant.safetensors"
    collect_models(config, versions).save(model_file)
    arguments = "run", write_config_file(config, tmp_path), "--model", model_file
    broker.send_messages(
        config.input.topics[0],
        [(b"f", b'{"time":1e12,"site":"a","unit":"f","type":"fan","rpm":1}')] * 2,
    )
    send_minutes(broker, config, 0, 15)
    with ForkedCliProcess(tmp_path / "worker.log", *arguments) as process:
        wait_until(lambda: process.find_log_entries("Assigned shards"))
        wait_until(lambda: broker.read_json(f"{config.name}.scores"))
        with run_worker_in_thread(config) as worker:
            wait_until(lambda: worker._shard_manager.loaded_shards and worker._consumer)
            send_minutes(broker, config, 15, 30)
            wait_until(lambda: any(group.monitor.row_count for group in worker.groups.values()))
            send_minutes(broker, config, 30, 57)
            process.kill()
            wait_until(lambda: len(worker._shard_manager.loaded_shards) == 3)
        assert len(process.find_log_entries("match no group")) == 1
    send_minutes(broker, config, 57, MINUTES)
    run_worker_to_end(config)
    outputs = read_outputs(broker, config)
    assert_outputs_equal(outputs, expected_outputs)
    labels = {"site": "south", "type": "pump", "line": "2"}
    for kind in ("scores", "forecasts", "alerts"):
        assert all(message["labels"] == labels for message in outputs[kind, "south/pump-1"])
    assert outputs["scores", "north/oven-1"][-1]["model"] == versions["oven"].id
    assert not broker.read_json(f"{config.name}.dead-letter")


def test_adding_groups_keeps_devices_warm_and_commands_select_a_group(
    broker, versions, expected_outputs, tmp_path
):
    old_config = make_config(broker, "pump")
    config = make_config(broker).with_overrides(
        {"name": old_config.name, "input": {"topics": old_config.input.topics}}
    )
    claim_pipeline(old_config, topics := prepare_all_topics(old_config))
    send_minutes(broker, config, 0, 40, "pump")
    run_worker_to_end(old_config, versions["pump"])
    claim_pipeline(config, topics)
    send_minutes(broker, config, 40, MINUTES, "pump")
    send_minutes(broker, config, 0, MINUTES, "oven")
    config_file, model_file = write_config_file(config, tmp_path), tmp_path / "oven.safetensors"
    versions["oven"].save(model_file)
    with pytest.raises(UserError, match="Select its group with --group"):
        invoke_cli("models", "publish", config_file, model_file)
    invoke_cli("models", "publish", config_file, model_file, "--group", "oven")
    run_worker_to_end(config)
    assert_outputs_equal(
        read_outputs(broker, config, ["scores"]),
        {
            key: [
                message | {"group": None}
                if "pump" in key[1] and message["time"] < PLANT_START_MS + 2_400_000
                else message
                for message in messages
            ]
            for key, messages in expected_outputs.items()
            if key[0] == "scores"
        },
    )

    assert "pump: Pinned" in invoke_cli("models", "pin", config_file, versions["pump"].id)
    pump_line, oven_line = invoke_cli("models", "list", config_file).splitlines()[-2:]
    assert ("pinned" in pump_line, "pinned" in oven_line, oven_line.split()[-1]) == (
        True,
        False,
        "oven",
    )
    assert "matched 2 devices" in invoke_cli("device", "reset", config_file, "*", "--group", "oven")
    run_worker_to_end(config)
    lines = invoke_cli("device", "list", config_file, "--json").splitlines()
    assert [
        (each["group"], each["device"], each["labels"]["site"]) for each in map(json.loads, lines)
    ] == [
        ("pump", "north/pump-1", "north"),
        ("pump", "south/pump-1", "south"),
    ]


def test_incidents_resolve_once_if_their_group_or_channel_is_removed(broker, tmp_path):
    config = make_config(broker).with_overrides({"channels": {"temp": {"range": [0, 900]}}})
    frame = make_plant_frame(10)
    for device in ("north/pump-1", "north/oven-1"):
        frame = add_fault(frame, device, "temp", PLANT_START_MS + 300_000, 1000)
    values, keys, _ = encode_plant_messages(frame)
    broker.send_messages(config.input.topics[0], zip(keys, values, strict=True))
    run_worker_to_end(config)
    opened = broker.read_json(f"{config.name}.alerts")
    assert sorted(alert["group"] for alert in opened) == ["oven", "pump"]

    def run_with_pumps(channels):
        """The pumps move to a group with a new name."""
        groups = {"pumps": PLANT_SETTINGS["groups"]["pump"] | {"channels": channels}}
        changed_config = config.from_settings(config.get_explicit_settings() | {"groups": groups})
        send_minutes(broker, config, 10, 11, "pump")
        run_worker_to_end(changed_config)
        return [each for each in broker.read_json(f"{config.name}.alerts") if each not in opened]

    for _ in range(2):
        (resolved,) = run_with_pumps(["temp", "rpm", "vibration"])
        (expected,) = (alert for alert in opened if alert["group"] == "oven")
        changes = {key: resolved[key] for key in ("time", "summary")}
        assert resolved == expected | changes | {"event": "resolved"}
    assert len(run_with_pumps(["rpm", "vibration"])) == 2
    lines = invoke_cli("incidents", "list", write_config_file(config, tmp_path), "--json")
    assert [json.loads(line)["state"] for line in lines.splitlines()] == ["resolved"] * 2


def test_history_and_export_cover_every_group(broker, tmp_path):
    config, history_file = make_config(broker), tmp_path / "history.csv"
    history = make_plant_frame(300, start_ms=PLANT_START_MS - 300 * 60_000)
    history.group_by("site", "unit", maintain_order=True).tail(300).write_csv(history_file)
    send_minutes(broker, config, 0, 3)
    config_file, model_file = write_config_file(config, tmp_path), tmp_path / "oven.model"
    arguments = "run", config_file, "--history", history_file, "--stop-at-end"
    with ForkedCliProcess(tmp_path / "worker.log", *arguments) as process:
        process.wait()
        assert process.poll() == 0, process.log_file.read_text()
    scores = broker.read_json(f"{config.name}.scores")
    assert {score["status"] for score in scores} == {"ok"}
    version_ids = {score["group"]: score["model"] for score in scores}
    assert len(set(version_ids.values()) - {None}) == 2
    invoke_cli("models", "export", config_file, version_ids["oven"], "--out", model_file)
    assert {name: each.id for name, each in load_models(model_file).items()} == {
        "oven": version_ids["oven"]
    }
    settings = config.get_explicit_settings()
    settings["groups"]["kiln"] = settings["groups"].pop("oven")
    arguments = "models", "publish", write_config_file(config.from_settings(settings), tmp_path)
    with pytest.raises(UserError, match="Select its group with --group"):
        invoke_cli(*arguments, model_file)
    output = invoke_cli(*arguments, model_file, "--group", "kiln")
    assert output == f"kiln: Published {version_ids['oven']}.\n"


def test_one_trainer_publishes_a_version_for_each_group(broker):
    config = make_config(broker).with_overrides({"model": {"context": 16}})
    frame = make_plant_frame(300).group_by("site", "unit", maintain_order=True).head(300)
    values, keys, _ = encode_plant_messages(frame)
    broker.send_messages(config.input.topics[0], zip(keys, values, strict=True))
    worker = create_worker(config)
    trainer = InlineTrainer(config, worker.stop_event)
    try:
        worker.run(stop_at_end=True, inline_trainer=trainer)
    finally:
        trainer.close()
    registry = load_model_registry(config, prepare_all_topics(config))
    for group in config.resolve_groups().values():
        descriptions = registry.select_group(group).get_descriptions().values()
        assert {(tuple(each["channels"]), each["step"]) for each in descriptions} == {
            (tuple(group.channels), group.step)
        }
