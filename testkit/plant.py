"""A simulated plant: pumps at 10 s and ovens at 60 s, at two sites that share device names."""

import json
from itertools import product

import numpy as np
import polars as pl

#: 2026-01-05 00:00 UTC, a Monday.
PLANT_START_MS = 1_767_571_200_000
SITES = ("north", "south")
#: By type: the step in seconds, and each channel's mean and standard deviation.
_EQUIPMENT = {
    "pump": (10, {"temp": (60, 0.5), "rpm": (1480, 5), "vibration": (2, 0.05)}),
    "oven": (60, {"temp": (220, 2), "gas": (12, 0.2)}),
}
#: The `input` and `groups` settings that describe the plant.
PLANT_SETTINGS = {
    "input": {"time": "time", "device": ["site", "unit"], "labels": ["site", "type", "line"]},
    "groups": {
        kind: {"match": {"type": kind}, "step": f"{step_seconds}s", "channels": list(channels)}
        for kind, (step_seconds, channels) in _EQUIPMENT.items()
    },
}


def make_plant_frame(
    minutes: int, units_per_type: int = 1, start_ms: int = PLANT_START_MS, seed: int = 0
) -> pl.DataFrame:
    """Return one line per device and time, sorted by time, with null for other types' channels.

    The other columns are `time` (epoch milliseconds), `site`, `type`, `unit` (such as `pump-1`)
    and `line`, a number that is constant for each device.
    """
    random, frames = np.random.default_rng(seed), []
    for kind, site, number in product(_EQUIPMENT, SITES, range(1, units_per_type + 1)):
        step_seconds, channels = _EQUIPMENT[kind]
        row = np.arange(minutes * 60 // step_seconds)
        cycle = np.sin(2 * np.pi * (row / 30 + random.random()))
        columns = {
            "time": start_ms + 1000 * step_seconds * row,
            "site": site,
            "type": kind,
            "unit": f"{kind}-{number}",
            "line": 1 + number % 2,
        }
        values = {
            name: (mean + deviation * (2 * cycle + random.normal(size=len(row)))).round(3)
            for name, (mean, deviation) in channels.items()
        }
        frames.append(pl.DataFrame(columns | values))
    return pl.concat(frames, how="diagonal").sort("time", maintain_order=True)


def add_fault(
    frame: pl.DataFrame, device: str, channel: str, start_ms: int, offset: float
) -> pl.DataFrame:
    """Return `frame` with `offset` added to `channel` of `device` (`site/unit`) from `start_ms`."""
    is_device = pl.concat_str("site", "unit", separator="/") == device
    return frame.with_columns(pl.col(channel) + offset * (is_device & (pl.col("time") >= start_ms)))


def encode_plant_messages(frame: pl.DataFrame) -> tuple[list[bytes], list[bytes], list[int]]:
    """Return the JSON values, keys and timestamps of the lines. A key is the unit, without site."""
    values = [
        json.dumps({name: value for name, value in line.items() if value is not None}).encode()
        for line in frame.iter_rows(named=True)
    ]
    return values, [unit.encode() for unit in frame["unit"]], frame["time"].to_list()
