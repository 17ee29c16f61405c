from datetime import UTC, datetime

import pytest

from stream import api
from stream.errors import UserError
from testkit.waiting import wait_until
from testkit.workers import (
    FAULT_STEPS,
    invoke_cli,
    prepare_config,
    read_outputs,
    run_worker_in_thread,
    run_worker_to_end,
    send_fleet_rows,
    write_config_file,
)

pytestmark = pytest.mark.service


def read_last_statuses(broker, config):
    outputs = read_outputs(broker, config, ["scores"])
    return {device: scores[-1]["status"] for (_, device), scores in outputs.items()}


def test_mute_applies_to_new_devices_and_survives_restarts(broker, fleet, tmp_path):
    config = prepare_config(broker, fleet)
    config_file = write_config_file(config, tmp_path)
    assert "ends at" in invoke_cli("device", "mute", config_file, "pump-0[12]", "--for", "2h")
    for start_step, end_step in ((0, 300), (300, FAULT_STEPS.stop)):
        send_fleet_rows(broker, config, fleet, start_step, end_step)
        run_worker_to_end(config)
        assert sorted(read_last_statuses(broker, config).values()) == ["muted"] * 2 + ["ok"] * 4
    assert not read_outputs(broker, config, ["alerts"]).get(("alerts", "pump-02"))
    invoke_cli("device", "unmute", config_file, "pump-01")
    send_fleet_rows(broker, config, fleet, FAULT_STEPS.stop, FAULT_STEPS.stop + 1)
    run_worker_to_end(config)
    statuses = read_last_statuses(broker, config)
    assert (statuses["pump-01"], statuses["pump-02"]) == ("warming_up", "muted")


def test_channel_mutes_do_not_replace_each_other(broker, fleet, tmp_path):
    config = prepare_config(broker, fleet)
    config_file = write_config_file(config, tmp_path)
    for channel in config.channel_names:
        invoke_cli("device", "mute", config_file, "pump-0[12]", "--channel", channel)
    send_fleet_rows(broker, config, fleet, 0, 2)
    run_worker_to_end(config)
    assert list(read_last_statuses(broker, config).values()).count("no_data") == 2
    invoke_cli("device", "unmute", config_file, "pump-01", "--channel", config.channel_names[0])
    send_fleet_rows(broker, config, fleet, 2, 4)
    run_worker_to_end(config)
    statuses = read_last_statuses(broker, config)
    assert (statuses["pump-01"], statuses["pump-02"]) == ("warming_up", "no_data")


def test_reset_is_applied_once(broker, fleet, tmp_path):
    config = prepare_config(broker, fleet)
    send_fleet_rows(broker, config, fleet, 0, 300)
    run_worker_to_end(config)
    invoke_cli("device", "reset", write_config_file(config, tmp_path), "pump-03")
    for start_step, end_step, expected_status in (
        (300, 302, "warming_up"),
        (302, 600, "ok"),
        (600, 601, "ok"),
    ):
        send_fleet_rows(broker, config, fleet, start_step, end_step)
        run_worker_to_end(config)
        assert read_last_statuses(broker, config)["pump-03"] == expected_status


def test_accept_resolves_incident_on_running_worker(broker, fleet, tmp_path):
    config = prepare_config(broker, fleet)
    send_fleet_rows(broker, config, fleet, 0, FAULT_STEPS.stop - 5)
    with run_worker_in_thread(config) as worker:
        wait_until(lambda: worker.monitor.row_count == 6 * (FAULT_STEPS.stop - 5))
        invoke_cli("device", "accept", write_config_file(config, tmp_path), "pump-*")
        wait_until(lambda: not worker.monitor.groups[None].incidents.open_by_device)
    alerts = read_outputs(broker, config, ["alerts"])["alerts", "pump-02"]
    assert (alerts[0]["event"], alerts[-1]["event"]) == ("opened", "resolved")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--for", "soon"], "Invalid --for value"),
        (["--until", "tomorrow"], "Invalid --until value"),
        (["--until", datetime(2001, 1, 1, tzinfo=UTC).isoformat()], "Invalid mute end time"),
        (["--for", "1h", "--until", "2100-01-01"], "not both"),
        (["--channel", "oil"], "Invalid --channel 'oil'"),
    ],
)
def test_invalid_mute_option_is_rejected(broker, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        invoke_cli(
            "device", "mute", write_config_file(broker.make_config(), tmp_path), "pump", *options
        )


def test_versions_are_published_pinned_and_unpinned(broker, fleet, version, tmp_path):
    config = prepare_config(broker, fleet)
    config_file, newer_version = (
        write_config_file(config, tmp_path),
        api.fit(fleet.generate_frame(-500, 0), config),
    )
    newer_version.save(tmp_path / "newer.model")
    broker.create_topic(f"{config.name}.models", max_message_bytes=2**15, cleanup_policy="compact")
    assert len(newer_version.to_bytes()) > 2**15
    assert "No version yet" in invoke_cli("models", "list", config_file)

    def get_scoring_version_id(step, worker, expected):
        wait_until(lambda: worker.pipeline.version_id == expected.id)
        send_fleet_rows(broker, config, fleet, step, step + 2)
        wait_until(lambda: worker.monitor.row_count >= 12)
        worker.monitor.groups[None].row_count = 0
        return read_outputs(broker, config, ["scores"])["scores", "pump-01"][-1]["model"]

    with run_worker_in_thread(config, version) as worker:
        assert get_scoring_version_id(0, worker, version) == version.id
        invoke_cli("models", "publish", config_file, tmp_path / "newer.model")
        assert get_scoring_version_id(2, worker, newer_version) == newer_version.id
        invoke_cli("models", "pin", config_file, version.id)
        assert get_scoring_version_id(4, worker, version) == version.id
        wait_until(lambda: worker.monitor.groups[None].steps_since_decision == 0)
    _, first_line, second_line = invoke_cli("models", "list", config_file).splitlines()
    assert version.id in first_line and "pinned" in first_line and "serving" not in second_line
    assert run_worker_to_end(config).pipeline.version_id == version.id
    invoke_cli("models", "unpin", config_file)
    assert run_worker_to_end(config).pipeline.version_id == newer_version.id

    with pytest.raises(UserError, match="version 'nonesuch' does not exist"):
        invoke_cli("models", "pin", config_file, "nonesuch")
    with pytest.raises(UserError, match="horizon is 8 in the model and 9 in the config"):
        invoke_cli(
            "models",
            "publish",
            config_file,
            tmp_path / "newer.model",
            "--set",
            "forecast.horizon=9",
        )
    assert (
        run_worker_to_end(config.with_overrides({"forecast": {"horizon": 9}})).pipeline.version_id
        is None
    )
