import json

import pytest

from stream.errors import UserError
from testkit.workers import invoke_cli, read_outputs

pytestmark = pytest.mark.service


def test_list_shows_the_latest_score_of_each_device(broker, config, config_file):
    expected = [
        {key: scores[-1][key] for key in ("device", "status", "score", "time")}
        for _, scores in sorted(read_outputs(broker, config, ["scores"]).items())
    ]
    lines = invoke_cli("device", "list", config_file, "--json").splitlines()
    assert [{key: each[key] for key in expected[0]} for each in map(json.loads, lines)] == expected
    _, line = invoke_cli("device", "list", config_file, "--device", "*3").splitlines()
    assert line.split()[:2] == ["pump-03", "ok"]


def test_command_reports_the_number_of_matches(config_file):
    assert "matched 2 devices" in invoke_cli("device", "unmute", config_file, "pump-0[12]", "*1")
    assert "matched 0 devices" in invoke_cli("device", "mute", config_file, "oven-*")


@pytest.mark.parametrize("action", ["mute", "accept", "reset"])
def test_command_without_a_match_sends_nothing(broker, config, config_file, action):
    record_count = len(broker.read_records(f"{config.name}.commands"))
    with pytest.raises(UserError, match=r"matches 'pump-1'\. Nothing was sent"):
        invoke_cli("device", action, config_file, "pump-01", "pump-1")
    assert len(broker.read_records(f"{config.name}.commands")) == record_count
