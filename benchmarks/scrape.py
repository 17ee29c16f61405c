"""The cost of monitoring 100,000 devices of 7 channels: observing, scraping and the live API.

The results are synthetic. Every incident kind exceeds its series limit, a scrape's worst case.
"""

import time
from statistics import median
from urllib.request import urlopen

import numpy as np

from stream.backtest.html_report import HtmlReport
from stream.batches.results import PipelineResults
from stream.monitor.incident_tracker import ALERT_KINDS
from stream.web.server import run_http_server
from testkit.batches import make_alert, make_config, make_scored_batch

DEVICE_COUNT, CHANNEL_COUNT, BATCH_SIZE = 100_000, 7, 2000


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def observe_step(observer, rng, step):
    """Pass one row of every device to `observer`. Return the microseconds per row."""
    total_seconds = 0
    for first_slot in range(0, DEVICE_COUNT, BATCH_SIZE):
        values, score = rng.normal(size=(1, BATCH_SIZE, CHANNEL_COUNT)), rng.random(BATCH_SIZE)
        batch = make_scored_batch(values, score=score, first_step=step, first_slot=first_slot)
        total_seconds += measure_seconds(observer.observe_results, PipelineResults([batch]))
    return 1e6 * total_seconds / DEVICE_COUNT


def fetch_url(url):
    with urlopen(url) as response:
        return response.read()


def main():
    rng = np.random.default_rng(0)
    config = make_config([f"c{index}" for index in range(CHANNEL_COUNT)], http={"port": 0})
    with run_http_server(config) as server:
        for observer in (server.monitor.groups[None], HtmlReport(config)):
            _, *costs = [observe_step(observer, rng, step) for step in range(6)]
            name = f"{type(observer).__name__}.observe_results"
            print(f"{name}, batches of {BATCH_SIZE} devices: {np.mean(costs):.2f} µs per row")
        alerts = [
            make_alert(f"d{index}", kind=ALERT_KINDS[index % len(ALERT_KINDS)], channel="c0")
            for index in range(50_000)
        ]
        server.monitor.groups[None].observe_results(PipelineResults(alerts=alerts))
        observe_step(server.monitor.groups[None], rng, 6)
        lines = fetch_url(server.url + "/metrics").splitlines()
        print(f"{sum(not line.startswith(b'#') for line in lines)} series")
        for path in ("/metrics", "/api/fleet", "/api/fleet?search=d9", "/api/device?name=d0"):
            times_ms = [1000 * measure_seconds(fetch_url, server.url + path) for _ in range(20)]
            print(f"GET {path}: median {median(times_ms):.0f} ms, max {max(times_ms):.0f} ms")
    print("Target: a scrape under 100 ms")


if __name__ == "__main__":
    main()
