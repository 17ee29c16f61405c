"""The channels that an operator has muted on single devices."""

from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, IntArray
from stream.batches.input_faults import FaultCause, InputFaults
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

_NO_TIME = -(2**62)


class _MuteState(NamedTuple):
    #: [slot, channel]: rows before this event time are muted.
    end_time: IntArray


class ChannelMutes:
    def __init__(self, store: StateStore) -> None:
        self._group = store.declare_group(
            "channel_mutes", _MuteState, end_time=StateField((CHANNEL_AXIS,), np.int64, _NO_TIME)
        )

    def mute_channel(self, slots: IntArray, channel: int, end_time: int | None) -> None:
        """Mute `channel` of `slots` before `end_time`, or indefinitely if it is None."""
        self._group.arrays.end_time[slots, channel] = end_time or -_NO_TIME

    def unmute_channels(self, slots: IntArray, channel: int | None) -> None:
        """End the mute of `channel`, or of all channels if it is None."""
        self._group.arrays.end_time[slots, slice(None) if channel is None else channel] = _NO_TIME

    def find_muted_cells(self, slots: IntArray, times: IntArray) -> BoolArray:
        """Return [row, channel]: whether the channel is muted at the row's time."""
        return times[:, None] < self._group.arrays.end_time[slots]

    def drop_muted_faults(self, faults: InputFaults) -> InputFaults:
        """Return `faults` without the unusable values of muted channels."""
        if not len(faults):
            return faults
        is_muted = faults.time < self._group.arrays.end_time[faults.slot, faults.channel]
        return faults[~is_muted | (faults.cause != FaultCause.NOT_A_NUMBER)]
