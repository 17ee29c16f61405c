"""Widens the normal range at the times of day at which a channel has jumped on several days."""

from typing import Annotated

import numpy as np

from stream.batches.base import Float32Array
from stream.detection.context import RowContext
from stream.jit import Float32, Record, inner_kernel

_BIN_COUNT = 48
#: The range is widened this many bins before and after a recurring jump.
_TOLERANCE_BIN_COUNT = 2
#: Daily decay of a jump that was seen once, and of one that has recurred.
_CANDIDATE_DECAY = 0.7
_RECURRING_DECAY = 0.9
#: Jumps within this many standard deviations of the noise widen nothing.
_NOISE_SIGMAS = 4.0
#: The rest of a recurring jump counts as this many standard deviations.
_PEAK_SIGMAS = 2.0
#: Later rows of a fault are no routine.
_MAX_FAULT_ROW_COUNT = 30


class RecurringPeaks(Record):
    #: The largest jump of this visit to the bin.
    peak: Float32
    #: The largest recurring jump of the bins within the tolerance, as of bin `nearby_bin` - 1.
    nearby_peak: Float32
    nearby_bin: Float32
    candidates: Annotated[Float32Array, (np.float32, _BIN_COUNT)]
    recurring: Annotated[Float32Array, (np.float32, _BIN_COUNT)]


@inner_kernel
def get_routine_variance(peaks: RecurringPeaks, row: RowContext, noise_scale: float) -> float:
    day_bin = row.half_hour
    if peaks.nearby_bin != day_bin.index + 1:
        peaks.nearby_bin, peaks.nearby_peak, peaks.peak = day_bin.index + 1, 0, 0
        tolerance = _TOLERANCE_BIN_COUNT * day_bin.count // _BIN_COUNT
        for index in range(day_bin.index - tolerance, day_bin.index + tolerance + 1):
            peaks.nearby_peak = max(peaks.nearby_peak, peaks.recurring[index % day_bin.count])
    return (max(peaks.nearby_peak - _NOISE_SIGMAS * noise_scale, 0.0) / _PEAK_SIGMAS) ** 2


@inner_kernel
def update_peaks(peaks: RecurringPeaks, row: RowContext, jump: float) -> None:
    if row.fault_row_count <= _MAX_FAULT_ROW_COUNT:
        peaks.peak = max(peaks.peak, abs(jump))
    if row.half_hour.is_last_row and row.half_hour.count > 1:
        index = row.half_hour.index
        repeated_peak = min(peaks.peak, peaks.candidates[index] / _CANDIDATE_DECAY)
        peaks.recurring[index] = max(_RECURRING_DECAY * peaks.recurring[index], repeated_peak)
        peaks.candidates[index] = _CANDIDATE_DECAY * max(peaks.candidates[index], peaks.peak)
