"""A simulated fleet of any size on a real broker, whose devices are warm from the first row."""

import time
from pathlib import Path

import numpy as np
import polars as pl

from stream import api
from stream.clock import get_wall_clock_ms
from stream.kafka.clients import create_producer
from stream.models.version import ModelVersion
from stream.monitor import Monitor
from stream.pipeline import Pipeline
from stream.sources.files.reader import read_table
from stream.warm_start import build_warm_pipeline
from stream.worker.loop import Worker
from testkit.workers import prepare_all_topics

_START_TIME_MS, _STEP_MS, PERIOD_STEPS = 1_767_225_600_000, 60_000, 48


class BenchmarkFleet:
    """Devices are noisy copies of a few prototypes, so only the prototypes need a history."""

    def __init__(
        self, broker, device_count=1000, channel_count=7, context=96, horizon=96, **settings
    ):
        self.device_count, self._rng = device_count, np.random.default_rng(0)
        self.config = broker.make_config(
            step="1m",
            channels=[f"channel{index}" for index in range(channel_count)],
            input={"time": "time", "device": "device"},
            grid={"close_when_complete": True},
            model={"context": context},
            forecast={"horizon": horizon},
            learning={"enabled": False, "effort": 0.01},
            http={"port": 0},
        ).with_overrides(settings)
        self.topic = self.config.input.topics[0]
        self._device_names = pl.Series([f"device-{index:06}" for index in range(device_count)])
        self._history_steps = max(context, self.config.forecast.lookback) + 3 * horizon + 64
        self.prototype_count = min(
            device_count, max(2**17 // (self._history_steps * channel_count), 1)
        )
        self._phases = self._rng.uniform(0, 2 * np.pi, (self.prototype_count, channel_count))
        self.next_step = 0
        broker.create_topic(self.topic, 6)
        history = self.generate_frame(-self._history_steps, 0, self.prototype_count)
        self.version = api.fit(history, self.config.with_overrides({"model": {"compile": False}}))

    def generate_frame(self, start_step, end_step, device_count):
        step, device = np.divmod(
            np.arange(start_step * device_count, end_step * device_count), device_count
        )
        phases = self._phases[device % self.prototype_count]
        waves = np.sin(2 * np.pi * step[:, None] / PERIOD_STEPS + phases)
        values = (50 + 10 * waves + self._rng.normal(size=waves.shape)).round(3)
        columns = dict(zip(self.config.channels, values.T, strict=True))
        times = _START_TIME_MS + _STEP_MS * step
        return pl.DataFrame({"device": self._device_names.gather(device), "time": times, **columns})

    def generate_messages(self, step_count):
        """Return the keys and values of the next `step_count` steps of every device."""
        frame = self.generate_frame(self.next_step, self.next_step + step_count, self.device_count)
        self.next_step += step_count
        return frame["device"].cast(pl.Binary).to_list(), frame.write_ndjson().encode().splitlines()

    def send_steps(self, step_count):
        """Send the next `step_count` steps, and return the number of rows sent."""
        steps_per_flush = max(20_000 // self.device_count, 1)
        with create_producer(self.config) as producer:
            for start in range(0, step_count, steps_per_flush):
                keys, values = self.generate_messages(min(steps_per_flush, step_count - start))
                for key, value in zip(keys, values, strict=True):
                    producer.send(self.topic, value, key)
                producer.flush()
        return step_count * self.device_count

    def create_warm_worker(self):
        """Return a worker that has compiled its network and scored a row of every device."""
        groups = self.config.resolve_groups()
        versions = {name: ModelVersion.from_bytes(self.version.to_bytes()) for name in groups}
        histories = dict.fromkeys(groups, self._build_history_store(next(iter(groups.values()))))
        monitor = Monitor(self.config, get_wall_clock_ms)
        worker = Worker(self.config, prepare_all_topics(self.config), monitor, versions, histories)
        for name, group in worker.groups.items():
            group.pipeline.prepare_for_rows(versions[name], 10**12)
        process_rows(worker, self.send_steps(max(64 // self.device_count, 1)))
        # Every device has been admitted, so the history only occupies memory.
        for group in worker.groups.values():
            group.initializer._history = None
        return worker

    def _build_history_store(self, config):
        """Return a store in which every device has the state of its prototype."""
        frame = self.generate_frame(-self._history_steps, 0, self.prototype_count)
        prototypes = build_warm_pipeline(read_table(frame, config), self.version).store
        prototype_names = self._device_names[: self.prototype_count].to_list()
        records = prototypes.export_records(prototypes.find_slots(prototype_names))
        store = Pipeline(config).store
        for start in range(0, self.device_count, 500):
            names = self._device_names[start : start + 500].to_list()
            store.restore_records(names, records[(start + np.arange(len(names))) % len(records)])
        return store


def process_rows(worker, row_count):
    """Run `worker` until it has committed `row_count` more rows. Return the CPU seconds used."""
    target_count, start_time = worker.monitor.row_count + row_count, time.process_time()
    while worker.monitor.row_count < target_count:
        worker.run_iteration()
    return time.process_time() - start_time


def get_resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
