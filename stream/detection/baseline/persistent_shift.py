"""A fault that lasts becomes the baseline, and is remembered until it ends or is accepted."""

import math

from stream.detection import standardization
from stream.detection.baseline import level
from stream.detection.channel import Channel
from stream.detection.context import Cell, RowContext
from stream.detection.standardization import SLOW_MEAN
from stream.detection.terms import drift, jump, registry
from stream.detection.terms.registry import JUMP, LEVEL, REPORT_ROW_COUNTS
from stream.jit import RecordArray, inner_kernel

#: A fault is lasting after this share of the device's rows, within these limits.
_LASTING_SHARE = 0.05
_MIN_LASTING_ROW_COUNT = 600
_MAX_LASTING_ROW_COUNT = 2000
#: Rows between further adoptions of a fault that is still anomalous.
READOPTION_ROW_COUNT = 100
#: A shift is adopted from this many standard deviations of the smoothed deviation.
_SHIFT_SIGMAS = 3.0


@inner_kernel
def get_lasting_row_count(row_count: int) -> float:
    """Return the number of anomalous rows after which a fault becomes the baseline."""
    return min(max(_LASTING_SHARE * row_count, _MIN_LASTING_ROW_COUNT), _MAX_LASTING_ROW_COUNT)


@inner_kernel
def track_fault(channel: Channel, cell: Cell, fault_row_count: int) -> None:
    rate = max(1 / fault_row_count, 2 / READOPTION_ROW_COUNT)
    channel.level.fault_deviation += rate * (cell.deviation - channel.level.fault_deviation)


@inner_kernel
def _get_min_shift(signals: RecordArray, cell: Cell) -> float:
    variance_share = min(max(signals[LEVEL].view_variances[SLOW_MEAN], 0.1), 1.0)
    return _SHIFT_SIGMAS * math.sqrt(variance_share * signals[LEVEL].variance + cell.variance_floor)


@inner_kernel
def adopt_fault(channel: Channel, signals: RecordArray, cell: Cell, is_repeat: bool) -> None:
    """Adopt the level and the noise. If the fault outlasts that, adopt every term's variance."""
    change = level.adopt_shift(channel.level, _get_min_shift(signals, cell))
    for term, signal in enumerate(signals):
        if term == JUMP or (is_repeat and not change):
            standardization.adopt_variance(signal)
    if change:
        _restart_terms(channel, signals, cell.deviation - change)


@inner_kernel
def _restart_terms(channel: Channel, signals: RecordArray, deviation: float) -> None:
    jump.restart_prediction(channel.terms.jump, deviation)
    drift.shift_slow_mean(channel.terms.drift)
    for term, signal in enumerate(signals):
        if term != JUMP:
            signal.recent_variance = 1 + signal.widening


@inner_kernel
def revert_shift(channel: Channel, signals: RecordArray, cell: Cell, period: float) -> bool:
    """End the channel's lasting shift if it has returned. Return whether it did."""
    change = level.revert_shift(
        channel.level, cell.deviation, _get_min_shift(signals, cell), period
    )
    if change:
        _restart_terms(channel, signals, cell.deviation - change)
    return change != 0


@inner_kernel
def has_lasting_change(channel: Channel, signals: RecordArray) -> bool:
    """End widenings that no longer apply. Return whether any lasting change remains."""
    is_lasting = channel.level.shift != 0
    for index, row_count in enumerate(channel.overrun_row_counts):
        is_lasting |= row_count > REPORT_ROW_COUNTS[index]
    for signal in signals:
        is_lasting |= standardization.update_widening(signal)
    return is_lasting


@inner_kernel
def accept_channel(
    channel: Channel, signals: RecordArray, cell: Cell, row: RowContext, measurements: RecordArray
) -> None:
    """Make the channel's current state its normal one, with nothing to return to."""
    registry.accept_terms(channel.terms, cell, row, measurements)
    if row.is_fault:
        change = level.adopt_shift(channel.level, _get_min_shift(signals, cell))
        jump.restart_prediction(channel.terms.jump, channel.terms.jump.ewma - change)
        for term, signal in enumerate(signals):
            if term == JUMP or (term == LEVEL and not change):
                standardization.adopt_variance(signal)
            elif term != LEVEL:
                standardization.reset_signal(signal)
    level.accept_shift(channel.level)
    channel.error_variance *= 1 + signals[LEVEL].widening
    for signal in signals:
        standardization.accept_widening(signal)
    for index in range(len(channel.overrun_row_counts)):
        channel.overrun_row_counts[index] = 0
