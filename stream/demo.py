"""The `demo` command: the pipeline and the learner on simulated pumps, faster than real time."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from stream.batches.results import PipelineResults, ScoredBatch
from stream.batches.training import TrainingRows
from stream.config import Config
from stream.config.base import SECOND, format_duration
from stream.detection.precompilation import precompile_detector
from stream.errors import UserError
from stream.learning.learner import Decision, Learner
from stream.monitor import Monitor
from stream.pipeline import Pipeline
from stream.process.thread_limits import limit_to_one_thread
from stream.sources.simulator import CHANNELS, PumpSimulator, make_recurring_faults
from stream.web.server import run_http_server

HISTORY_STEPS = 720
#: Short training without compilation, so that CARD serves within seconds.
DEMO_SETTINGS = {
    "name": "demo",
    "model": {"compile": False},
    "learning": {"effort": 0.1, "every": 400},
    "grid": {"close_when_complete": True},
}
_PUMP_COUNT = 10
_STEPS_PER_SECOND = 6
#: The steps between printed lines of score and forecast.
_PRINT_INTERVAL_STEPS = 12
_ACTION_MESSAGES = {
    "trained": "CARD is trained and serving",
    "promoted": "a fine-tuned CARD had a lower loss, and is serving",
    "rejected": "a fine-tuned CARD had no lower loss, and was rejected",
    "rolled_back": "the fine-tuned CARD had a higher loss on live data, and was rolled back",
}

_LinePrinter = Callable[[str], None]


def run_demo(
    config: Config, seconds: float | None, stop_event: threading.Event, print_line: _LinePrinter
) -> None:
    """Run the demo and its HTTP server for `seconds` after warm-up, or until `stop_event`."""
    config = config.with_defaults(DEMO_SETTINGS | PumpSimulator().get_settings())
    if config.channel_names != list(CHANNELS):
        raise UserError(f"Invalid `channels`: the demo's are fixed to {', '.join(CHANNELS)}.")
    if config.groups:
        raise UserError("Invalid `groups`: the demo simulates one type of equipment.")
    limit_to_one_thread()
    with run_http_server(config) as server:
        monitor, url, step = server.monitor, server.url, format_duration(config.step_ms)
        print_line(f"{_PUMP_COUNT} simulated pumps with faults and slow drift, read every {step}.")
        print_line(f"Live page: {url}   Metrics: {url}/metrics   Ctrl-C stops.")
        print_line("Reading their history. The first run also compiles the engine.")
        with precompile_detector():
            demo = Demo(config, monitor, print_line)
            demo.process_history()
        end_time = time.monotonic() + (seconds or math.inf)
        for step_index in itertools.count(HISTORY_STEPS):
            next_step_time = time.monotonic() + 1 / _STEPS_PER_SECOND
            demo.process_steps(step_index, step_index + 1)
            if stop_event.wait(next_step_time - time.monotonic()) or time.monotonic() >= end_time:
                break
        incident_count = monitor.groups[None].incidents.opened_counts.total()
        print_line(f"Stopped. Rows: {monitor.row_count:,}. Incidents: {incident_count}.")


class Demo:
    """Feeds simulated readings to a pipeline, a learner and `monitor`, and prints the events."""

    def __init__(self, config: Config, monitor: Monitor, print_line: _LinePrinter) -> None:
        self._config, self._monitor, self._print_line = config, monitor, print_line
        self.simulator = PumpSimulator(
            _PUMP_COUNT,
            seed=config.seed,
            step_ms=config.step_ms,
            faults=make_recurring_faults(_PUMP_COUNT, HISTORY_STEPS),
            drift_start_step=HISTORY_STEPS,
            ambient_temperature_range=4,
        )
        self._pipeline, self._learner = Pipeline(config), Learner(config)
        self._group = monitor.groups[None]
        self._group.get_recent_rows = self._pipeline.get_recent_rows
        # The learner runs on its own thread. Its input is buffered until its next step starts.
        self.executor = ThreadPoolExecutor(1)
        self.learner_step: Future[list[Decision]] | None = None
        self._pending_rows: list[TrainingRows] = []
        self._drift_detected = False

    def process_history(self) -> None:
        """Warm the pipeline on the history, then start training on it."""
        pump_index, times, values = self.simulator.generate_rows(0, HISTORY_STEPS)
        devices = np.array(self.simulator.devices, object)[pump_index]
        self._pending_rows.append(TrainingRows(devices, times, values, np.ones(len(times), bool)))
        readings = self.simulator.generate_readings(0, HISTORY_STEPS)
        results = self._pipeline.process_readings(readings, is_history=True)
        self._report_results(results, HISTORY_STEPS)
        self._poll_learner()

    def process_steps(self, start_step: int, end_step: int) -> None:
        readings = self.simulator.generate_readings(start_step, end_step)
        results = self._pipeline.process_readings(readings)
        self._pending_rows += [batch.to_training_rows() for batch in results.scored_batches]
        self._poll_learner()
        self._report_results(results, end_step)

    def _report_results(self, results: PipelineResults, end_step: int) -> None:
        for drift in self._group.observe_results(results):
            self._drift_detected = True
            self._print_event(drift.time, f"DRIFT     the fleet's {drift.channel} ({drift.signal})")
        self._monitor.record_heartbeat(is_ready=True)
        for alert in results.alerts:
            if alert.event == "opened":
                self._print_event(alert.time, f"INCIDENT  {alert.device}: {alert.summary}")
            elif alert.event == "resolved":
                self._print_event(alert.time, f"resolved  {alert.device}")
        if results.scored_batches and (end_step - HISTORY_STEPS) % _PRINT_INTERVAL_STEPS == 0:
            self._print_highest_score(results.scored_batches[-1])

    def _poll_learner(self) -> None:
        """If the learner's step has finished, apply its decisions and start the next one."""
        if self.learner_step and not self.learner_step.done():
            return
        for event, version in self.learner_step.result() if self.learner_step else []:
            self._group.record_learning_event(event)
            if version:
                self._pipeline.activate_version(version)
                self._group.record_model_version(version.describe())
            if event.action in _ACTION_MESSAGES:
                now = self._group.get_latest_row_time(default=self.simulator.start_time)
                self._print_event(now, f"MODEL     {_ACTION_MESSAGES[event.action]}")
        self._learner.add_examples(self._pending_rows, drift_detected=self._drift_detected)
        self._pending_rows, self._drift_detected = [], False
        self._group.warm_up_progress = self._learner.progress
        self.learner_step = self.executor.submit(self._learner.step)

    def _print_event(self, time_ms: int, text: str) -> None:
        local_time = datetime.fromtimestamp(time_ms / SECOND, ZoneInfo(self._config.timezone))
        self._print_line(f"{local_time:%a %H:%M}  {text}")

    def _print_highest_score(self, batch: ScoredBatch) -> None:
        """Print the pump with the highest score at the latest step, and its top channel."""
        rows, scores, forecasts = batch.rows, batch.scores, batch.forecasts
        row = int(np.where(rows.time == rows.time.max(), np.nan_to_num(scores.score), -1).argmax())
        device, channel = rows.device[row], max(scores.channel[row, 0], 0)
        text = f"highest score {scores.score[row]:5.2f}  {device}  {CHANNELS[channel]} "
        text += f"{rows.values[row, channel]:.4g}"
        for index in np.flatnonzero(forecasts.device == device)[-1:]:
            horizon = format_duration(self._config.forecast.horizon * self._config.step_ms)
            value, lower, upper = (
                column[index, channel, -1]
                for column in (forecasts.value, forecasts.lower, forecasts.upper)
            )
            text += f", forecast in {horizon} {value:.4g} ({lower:.4g} to {upper:.4g})"
        self._print_event(rows.time[row], text)
