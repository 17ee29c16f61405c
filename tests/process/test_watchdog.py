import subprocess
import sys


def test_watchdog_terminates_hanging_process():
    script = (
        "import time; from stream.process.watchdog import Watchdog; Watchdog(0.2); time.sleep(60)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "most recent call first" in result.stderr
