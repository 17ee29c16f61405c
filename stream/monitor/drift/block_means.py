"""Reduces rows to fleet-level block means of the inputs and of the forecast error.

A device's rows are divided into blocks of `BLOCK_ROW_COUNT`. A round averages one block from each
device, and ends when any device completes its second. The means therefore depend only on the order
of rows, not on batch boundaries or device clocks.
"""

from typing import Any, NamedTuple

import numpy as np

from stream.batches.base import BoolArray, FloatArray, IntArray, NameArray
from stream.batches.results import ScoredBatch
from stream.batches.scores import ScoreStatus
from stream.jit import inner_kernel, kernel
from stream.monitor.device_table import grow_array
from stream.monitor.forecast_accuracy import MAX_SUMMAND

BLOCK_ROW_COUNT = 20
#: Indices on the signal axis.
INPUT_SIGNAL, ERROR_SIGNAL = 0, 1
#: Time constant of the estimate of a device's lag-1 error autocorrelation.
_AUTOCORRELATION_MEMORY_ROWS = 1000


class _DeviceBlocks(NamedTuple):
    """State by slot of the state store. A new device is all zeros."""

    row_count: IntArray
    #: The last round, counted from 1, to which the device contributed a block.
    last_round: IntArray
    #: [slot, signal, channel]: sum and number of the values in the current block.
    value_sum: FloatArray
    value_count: FloatArray
    #: [slot, signal, channel]: the fleet mean minus the device's first block mean. It is added to
    #: later block means, so that a new device does not shift the fleet mean.
    offset: FloatArray
    has_offset: BoolArray
    #: [slot, channel]: the last error, and decaying sums of error products at lags 0 and 1.
    last_error: FloatArray
    lag0_moment: FloatArray
    lag1_moment: FloatArray


class _FleetRound(NamedTuple):
    #: One element: the number of the current round, counted from 1.
    number: IntArray
    #: [signal, channel]: sum and number of the block means in the current round.
    block_sum: FloatArray
    block_count: FloatArray
    #: [signal, channel]: the mean of the last round that had one.
    last_mean: FloatArray


@inner_kernel
def _add_whitened_error(blocks: _DeviceBlocks, slot: int, channel: int, error: float) -> None:
    """Add the absolute AR(1) residual: it scales with `error`, but its means vary far less."""
    last_error = blocks.last_error[slot, channel]
    lag0, lag1 = blocks.lag0_moment[slot, channel], blocks.lag1_moment[slot, channel]
    correlation = min(lag1 / lag0, 0.9) if lag1 > 0 else 0.0
    blocks.value_sum[slot, ERROR_SIGNAL, channel] += abs(error - correlation * last_error)
    blocks.value_count[slot, ERROR_SIGNAL, channel] += 1
    blocks.lag0_moment[slot, channel] += error * error - lag0 / _AUTOCORRELATION_MEMORY_ROWS
    blocks.lag1_moment[slot, channel] += error * last_error - lag1 / _AUTOCORRELATION_MEMORY_ROWS
    blocks.last_error[slot, channel] = error


@inner_kernel
def _end_block(blocks: _DeviceBlocks, fleet_round: _FleetRound, slot: int) -> None:
    blocks.last_round[slot] = fleet_round.number[0]
    for signal in (INPUT_SIGNAL, ERROR_SIGNAL):
        for channel in range(fleet_round.last_mean.shape[1]):
            index = slot, signal, channel
            mean = blocks.value_sum[index] / blocks.value_count[index]
            mean = np.log(mean) if signal == ERROR_SIGNAL else mean
            blocks.value_sum[index] = blocks.value_count[index] = 0
            if not np.isfinite(mean):
                continue
            if blocks.has_offset[index]:
                fleet_round.block_sum[signal, channel] += mean + blocks.offset[index]
                fleet_round.block_count[signal, channel] += 1
            else:
                blocks.offset[index] = fleet_round.last_mean[signal, channel] - mean
                blocks.has_offset[index] = True


@inner_kernel
def _end_round(fleet_round: _FleetRound, means: FloatArray) -> None:
    fleet_round.number[0] += 1
    for signal in (INPUT_SIGNAL, ERROR_SIGNAL):
        for channel in range(fleet_round.last_mean.shape[1]):
            index = signal, channel
            means[index] = fleet_round.block_sum[index] / fleet_round.block_count[index]
            if fleet_round.block_count[index]:
                fleet_round.last_mean[index] = means[index]
            fleet_round.block_sum[index] = fleet_round.block_count[index] = 0


@kernel
def _accumulate_rows(
    blocks: _DeviceBlocks, fleet_round: _FleetRound, slots: IntArray, values: FloatArray,
    forecast: FloatArray, is_learnable: BoolArray, is_running: BoolArray, round_means: FloatArray,
    round_end_rows: IntArray,
) -> int:  # fmt: skip
    """Write the means and the last row of each round that ends. Return the number of rounds."""
    round_count = 0
    for row, slot in enumerate(slots):
        if not is_running[row]:
            continue
        for channel in range(values.shape[1]):
            value = values[row, channel]
            if is_learnable[row] and abs(value) < MAX_SUMMAND:
                blocks.value_sum[slot, INPUT_SIGNAL, channel] += value
                blocks.value_count[slot, INPUT_SIGNAL, channel] += 1
            error = value - forecast[row, 0, channel]
            if abs(error) < MAX_SUMMAND:
                _add_whitened_error(blocks, slot, channel, error)
        blocks.row_count[slot] += 1
        if blocks.row_count[slot] % BLOCK_ROW_COUNT == 0:
            if blocks.last_round[slot] == fleet_round.number[0]:
                _end_round(fleet_round, round_means[round_count])
                round_end_rows[round_count] = row
                round_count += 1
            _end_block(blocks, fleet_round, slot)
    return round_count


class BlockMeanAggregator:
    """Computes the fleet-level mean of each signal and channel, once per round."""

    def __init__(self, channel_count: int) -> None:
        #: By slot of the state store: the device that `_blocks` describes.
        self._device_names: NameArray = np.empty(0, object)
        by_signal, by_channel = np.zeros((0, 2, channel_count)), np.zeros((0, channel_count))
        by_slot = np.zeros(0, np.int64)
        # The fields can share these arrays because they are empty; growing replaces each.
        self._blocks = _DeviceBlocks(
            row_count=by_slot, last_round=by_slot, value_sum=by_signal, value_count=by_signal,
            offset=by_signal, has_offset=by_signal.astype(bool), last_error=by_channel,
            lag0_moment=by_channel, lag1_moment=by_channel,
        )  # fmt: skip
        self._round = _FleetRound(np.ones(1, np.int64), *np.zeros((3, 2, channel_count)))

    def observe_batch(self, batch: ScoredBatch) -> tuple[IntArray, FloatArray]:
        """Return the end times of the completed rounds, and their means [round, signal, channel].

        The error signal is a mean of logarithms. A mean is NaN if no device had a value for it.
        """
        rows, status = batch.rows, batch.scores.status
        self._reset_reassigned_slots(rows.slot, rows.device)
        is_running = (status == ScoreStatus.OK) | (status == ScoreStatus.WARMING_UP)
        # A round ends at a device's second block, so all but two use BLOCK_ROW_COUNT of these rows.
        means = np.empty((len(rows) // BLOCK_ROW_COUNT + 2, *self._round.last_mean.shape))
        end_rows = np.empty(len(means), np.int64)
        round_count = _accumulate_rows(
            self._blocks, self._round, rows.slot, rows.values, batch.aligned_forecasts.forecast,
            batch.scores.learnable, is_running, means, end_rows,
        )  # fmt: skip
        return rows.time[end_rows[:round_count]], means[:round_count]

    def export_state(self) -> dict[str, Any]:
        return {
            "devices": self._device_names,
            "blocks": self._blocks._asdict(),
            "round": self._round._asdict(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._device_names = state["devices"]
        self._blocks, self._round = _DeviceBlocks(**state["blocks"]), _FleetRound(**state["round"])

    def _reset_reassigned_slots(self, slots: IntArray, devices: NameArray) -> None:
        """Grow the state to cover `slots`, and zero each slot that now holds another device."""
        if (required_size := int(slots.max(initial=-1)) + 1) > len(self._device_names):
            size = max(required_size, 2 * len(self._device_names))
            self._device_names = grow_array(self._device_names, size)
            self._blocks = _DeviceBlocks(*(grow_array(array, size) for array in self._blocks))
        if (is_new := self._device_names[slots] != devices).any():
            self._device_names[slots[is_new]] = devices[is_new]
            for array in self._blocks:
                array[slots[is_new]] = 0
