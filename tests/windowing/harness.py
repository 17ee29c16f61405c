"""Drives a decoder and a grid as the pipeline does, and collects their output."""

import json

import numpy as np

from stream.batches.readings import Readings, Rows
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.sources.messages import MessageDecoder
from stream.state.store import StateStore
from stream.windowing.grid import EventTimeGrid

START_MS = 1_767_225_600_000


def to_epoch_ms(seconds):
    """Return the time `seconds` after `START_MS`."""
    return START_MS + round(seconds * 1000)


def make_message(seconds, device="a", **values):
    return json.dumps({"device": device, "time": to_epoch_ms(seconds), **values}).encode()


def make_config(**settings):
    defaults = {"step": "10s", "channels": ["x"], "input": {"time": "time", "device": "device"}}
    return Config.from_settings(defaults).with_overrides(settings)


def decode_messages(config, values, keys=None, timestamps=None):
    keys, timestamps = keys or [None] * len(values), timestamps or [START_MS] * len(values)
    return MessageDecoder(config).decode(values, keys, timestamps)


def list_readings(config, readings):
    """Return (device, time, channel, value) for each reading."""
    devices = [readings.device_names[index] for index in readings.device_index]
    channels = [config.channel_names[index] for index in readings.channel]
    return list(
        zip(devices, readings.time.tolist(), channels, readings.value.tolist(), strict=True)
    )


def list_rejections(statistics):
    """Return (source index, reason) for each rejection."""
    return [(rejection.source_index, rejection.reason) for rejection in statistics.rejections]


class GridHarness:
    """Times are seconds after `START_MS`. Methods that drive the grid return `self`."""

    def __init__(self, config=None, **settings):
        self.config = config or make_config(**settings)
        self.store = StateStore(self.config)
        self.grid = EventTimeGrid(self.config, self.store)
        self.results, self.closed_rows = PipelineResults(), []
        self.input_statistics = self.results.input_statistics

    def add_readings(self, readings):
        self.closed_rows.append(self.grid.add_readings(readings, self.results))
        return self

    def send_messages(self, values, keys=None, timestamps=None):
        readings, statistics = decode_messages(self.config, values, keys, timestamps)
        self.input_statistics.reading_counts.update(statistics.reading_counts)
        self.input_statistics.rejections += statistics.rejections
        return self.add_readings(readings)

    def send_values(self, seconds, values=None, device="a", channel=0):
        """Send one reading for each of `seconds`. `values` defaults to 0, 1, 2 and so on."""
        count = len(seconds)
        return self.add_readings(
            Readings(
                device_index=np.zeros(count, int),
                time=np.array([to_epoch_ms(second) for second in seconds]),
                channel=np.full(count, channel),
                value=np.array(range(count) if values is None else values, float),
                source_index=np.arange(count),
                device_names=[device],
            )
        )

    def advance_clock(self, *seconds):
        for now in map(to_epoch_ms, seconds):
            slots = self.store.get_occupied_slots()
            self.closed_rows.append(self.grid.close_idle_rows(now, slots, self.results))
        return self

    def flush_rows(self):
        self.closed_rows.append(self.grid.flush_rows(self.results))
        return self

    def restart_from_records(self):
        slots = self.store.get_occupied_slots()
        devices, records = self.store.list_devices(), self.store.export_records(slots)
        self.store = StateStore(self.config)
        self.grid = EventTimeGrid(self.config, self.store)
        self.store.restore_records(devices, records)
        return self

    def get_rows(self, device="a"):
        rows = Rows.concatenate(self.closed_rows)
        return rows[rows.device == device]

    def get_row_seconds(self, device="a"):
        return ((self.get_rows(device).time - START_MS) / 1000).tolist()

    def get_channel_values(self, channel=0, device="a"):
        """Return the rounded values, with None for a masked one."""
        values = self.get_rows(device).values[:, channel].round(9).tolist()
        return [None if np.isnan(value) else value for value in values]
