"""A simulated fleet of pumps, for the demo, the Compose feed, tests and benchmarks.

Each value is a pure function of the seed, the pump and the step, so any range of steps can be
generated independently.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.readings import Readings
from stream.config.base import MINUTE, Milliseconds

CHANNELS = ("speed", "flow", "pressure", "current", "temperature", "vibration")
SPEED, FLOW, PRESSURE, CURRENT, TEMPERATURE, VIBRATION = range(len(CHANNELS))
#: Standard deviations of the sensor noise, in rpm, m³/h, bar, A, °C and mm/s.
_NOISE_STD = np.array([4, 0.9, 0.03, 0.25, 0.25, 0.06])
#: 2026-01-05, a Monday.
DEFAULT_START_TIME = 1_767_571_200_000

FaultKind = Literal["bearing", "blockage", "leak", "overheating"]
#: By channel, the offset of each fault at full severity, in standard deviations of the noise.
FAULT_EFFECTS: dict[FaultKind, dict[int, float]] = {
    "bearing": {VIBRATION: 30, TEMPERATURE: 8},
    "blockage": {FLOW: -28, PRESSURE: 14},
    "leak": {PRESSURE: -26, FLOW: 6},
    "overheating": {TEMPERATURE: 36},
}
#: Steps from the start of a fault to its full severity.
_FAULT_RAMP_STEPS = 3
#: Drift raises the temperature of every pump.
_DRIFT_DEGREES_PER_DAY, _MAX_DRIFT_DEGREES = 2.5, 8


@dataclass(frozen=True)
class SimulatedFault:
    """A fault of one pump, which recurs every `repeat_steps` steps if that is set."""

    kind: FaultKind
    pump_index: int
    start_step: int
    duration_steps: int
    repeat_steps: int | None = None

    def compute_severity(self, steps: IntArray) -> FloatArray:
        """Return the severity, from 0 to 1, at each of `steps`."""
        age = steps - self.start_step
        age = np.where(age < 0, -1, age % self.repeat_steps if self.repeat_steps else age)
        return np.where(age < self.duration_steps, np.minimum((age + 1) / _FAULT_RAMP_STEPS, 1), 0)


def make_recurring_faults(pump_count: int, start_step: int) -> list[SimulatedFault]:
    """Return a recurring fault of each kind after `start_step`, spread evenly over the pumps."""
    return [
        SimulatedFault(
            kind,
            pump_index=(2 + index * pump_count // 4) % pump_count,
            start_step=start_step + 20 + 70 * index,
            duration_steps=60,
            repeat_steps=400,
        )
        for index, kind in enumerate(FAULT_EFFECTS)
    ]


def _sample_uniform(*keys: Any) -> FloatArray:
    """Return a number in (0, 1) for each combination of the broadcast `keys`, using SplitMix64."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return ((state >> np.uint64(11)) + 0.5) / 2**53


def _sample_normal(*keys: Any) -> FloatArray:
    radius = np.sqrt(-2 * np.log(_sample_uniform(0, *keys)))
    return radius * np.cos(2 * np.pi * _sample_uniform(1, *keys))


def _sample_smooth_noise(steps: IntArray, knot_spacing: int, *keys: Any) -> FloatArray:
    """Return the linear interpolation between random knots in (-0.5, 0.5)."""
    knot, offset = np.divmod(steps, knot_spacing)
    before, after = _sample_uniform(*keys, knot), _sample_uniform(*keys, knot + 1)
    return before + (after - before) * offset / knot_spacing - 0.5


class PumpSimulator:
    """Variable-speed pumps driven by a daily demand cycle, with optional faults and drift.

    The `generate_` methods return one row for each pump and each step in [start_step, end_step),
    sorted by time. Step 0 is at `start_time`. A shared ambient temperature varies within a range
    of `ambient_temperature_range` degrees.
    """

    def __init__(
        self,
        pump_count: int = 12,
        *,
        seed: int = 0,
        start_time: int = DEFAULT_START_TIME,
        step_ms: int = 10 * MINUTE,
        steps_per_day: int = 144,
        faults: Sequence[SimulatedFault] = (),
        drift_start_step: int | None = None,
        ambient_temperature_range: float = 0,
    ) -> None:
        self.start_time, self.step_ms, self.steps_per_day = start_time, step_ms, steps_per_day
        self.seed, self.faults, self._drift_start_step = seed, faults, drift_start_step
        self._ambient_range, self._pump_indices = ambient_temperature_range, np.arange(pump_count)
        digit_count = max(len(str(pump_count)), 2)
        self.devices = [f"pump-{number:0{digit_count}}" for number in range(1, pump_count + 1)]

    def get_settings(self) -> dict[str, Any]:
        """Return the config settings that describe this fleet."""
        return {
            "step": Milliseconds(self.step_ms),
            "channels": list(CHANNELS),
            "input": {"time": "time", "device": "device"},
        }

    def generate_rows(
        self, start_step: int, end_step: int
    ) -> tuple[IntArray, IntArray, FloatArray]:
        """Return each row's index into `devices`, its time, and the values as [row, channel]."""
        steps = np.arange(start_step, end_step)
        values = self._compute_healthy_values(steps[:, None])
        for fault in self.faults:
            for channel, effect in FAULT_EFFECTS[fault.kind].items():
                values[:, fault.pump_index, channel] += (
                    effect * _NOISE_STD[channel] * fault.compute_severity(steps)
                )
        if self._drift_start_step is not None:
            drift = _DRIFT_DEGREES_PER_DAY * (steps - self._drift_start_step) / self.steps_per_day
            values[..., TEMPERATURE] += np.clip(drift, 0, _MAX_DRIFT_DEGREES)[:, None]
        return (
            np.tile(self._pump_indices, len(steps)),
            np.repeat(self.start_time + steps * self.step_ms, len(self.devices)),
            values.reshape(-1, len(CHANNELS)).round(3),
        )

    def _compute_healthy_values(self, steps: IntArray) -> FloatArray:
        """Return [step, pump, channel]. By the affinity laws, flow ∝ speed and head ∝ speed²."""
        capacity = 0.8 + 0.4 * _sample_uniform(self.seed, 2, self._pump_indices)
        load = self._compute_load(steps)
        # The housing temperature lags the load by an hour.
        temperature = 44 + 16 * self._compute_load(steps - self.steps_per_day // 24) ** 2
        temperature += self._ambient_range * _sample_smooth_noise(
            steps, self.steps_per_day // 2, self.seed, 9
        )
        values = [
            1480 * load,
            120 * capacity * load,
            1 + 4.2 * capacity * load**2,
            9 + 26 * capacity * load**3,
            temperature + 6 * capacity,
            1.1 + 1.2 * capacity * load,
        ]
        noise = _sample_normal(
            self.seed, 3, self._pump_indices[:, None], np.arange(len(CHANNELS)), steps[..., None]
        )
        return np.stack(values, axis=-1) + _NOISE_STD * noise

    def _compute_load(self, steps: IntArray) -> FloatArray:
        """Return the fraction of full speed: a morning peak, an evening peak and smooth noise."""
        phase = 0.1 * _sample_uniform(self.seed, 4, self._pump_indices)
        angle = 2 * np.pi * (steps / self.steps_per_day + phase)
        demand = 0.8 - 0.09 * np.cos(angle) - 0.05 * np.cos(2 * angle - 1)
        return demand + 0.025 * _sample_smooth_noise(steps, 12, self.seed, 5, self._pump_indices)

    def generate_labels(self, start_step: int, end_step: int) -> BoolArray:
        """Return whether each row is part of a fault. Drift is not a fault."""
        labels = np.zeros((end_step - start_step, len(self.devices)), bool)
        for fault in self.faults:
            labels[:, fault.pump_index] |= (
                fault.compute_severity(np.arange(start_step, end_step)) > 0
            )
        return labels.ravel()

    def generate_readings(self, start_step: int, end_step: int) -> Readings:
        return Readings.from_table(self.devices, *self.generate_rows(start_step, end_step))

    def generate_frame(self, start_step: int, end_step: int) -> pl.DataFrame:
        """Return the columns `device`, `time` in epoch milliseconds, and the channels."""
        pump_index, time, values = self.generate_rows(start_step, end_step)
        return pl.DataFrame(
            {
                "device": pl.Series(self.devices).gather(pump_index),
                "time": time,
                **dict(zip(CHANNELS, values.T, strict=True)),
            }
        )

    def generate_messages(self, start_step: int, end_step: int) -> tuple[list[bytes], list[bytes]]:
        """Return Kafka keys and values: device names and flat JSON objects."""
        frame = self.generate_frame(start_step, end_step)
        return frame["device"].cast(pl.Binary).to_list(), frame.write_ndjson().encode().splitlines()
