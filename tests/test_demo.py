import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.demo import DEMO_SETTINGS, HISTORY_STEPS, Demo
from stream.monitor import Monitor
from stream.sources.simulator import CHANNELS, FAULT_EFFECTS, PumpSimulator
from testkit.waiting import wait_until
from tests.fixtures.monitoring import fetch_url

COMMAND = [sys.executable, "-m", "stream", "demo"]


@contextmanager
def start_demo(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_demo_serves_card_and_detects_all_faults_and_drift():
    config, lines = Config.from_settings(DEMO_SETTINGS | PumpSimulator().get_settings()), []
    monitor = Monitor(config, get_wall_clock_ms)
    demo = Demo(config, monitor, lines.append)
    demo.process_history()
    for start_step in range(HISTORY_STEPS, HISTORY_STEPS + 600, 12):
        demo.learner_step.result()
        demo.process_steps(start_step, start_step + 12)
    demo.executor.shutdown()
    assert monitor.groups[None].model_summary["network"] == "card"
    alerts = [
        alert
        for device in demo.simulator.devices
        for alert in monitor.groups[None].incidents.get_device_alerts(device)
    ]
    top_channels = {(alert.device, alert.channels[0].channel) for alert in alerts}
    for fault in demo.simulator.faults:
        device = demo.simulator.devices[fault.pump_index]
        assert top_channels & {
            (device, CHANNELS[channel]) for channel in FAULT_EFFECTS[fault.kind]
        }, fault
    assert len({device for device, _ in top_channels}) == len(demo.simulator.faults)
    assert ("input", "temperature") in monitor.groups[None].drift_counts
    assert any("DRIFT" in line for line in lines)


def test_demo_prints_scores_and_forecasts_and_exits_after_seconds():
    with start_demo("--seconds", "1", "--set", "http.port=0") as demo:
        output, errors = demo.communicate()
    assert demo.returncode == 0, errors
    assert re.search(r"highest score +\d.*pump-\d+.*forecast in 4h \d", output)


def test_demo_serves_http_until_sigint():
    with start_demo("--set", "http.port=0") as demo:
        url = next(match[0] for line in demo.stdout if (match := re.search(r"http://\S+", line)))
        wait_until(
            lambda: b'sensorcast_anomaly_score{device="pump-01"' in fetch_url(f"{url}/metrics"),
            ignored_errors=(OSError,),
        )
        assert json.loads(fetch_url(f"{url}/api/device?name=pump-01"))["forecast_times"]
        demo.send_signal(signal.SIGINT)
        _, errors = demo.communicate()
    assert demo.returncode == 0
    assert "Traceback" not in errors


def test_occupied_port_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = subprocess.run(
            [*COMMAND, "--set", f"http.port={port}"], capture_output=True, text=True
        )
    assert process.returncode == 2
    assert f"Port {port} on 127.0.0.1 is already in use" in process.stderr
