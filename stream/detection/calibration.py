"""Turns a row's total evidence into a score for which 1 is anomalous on this device.

The threshold is a multiple of the device's typical peak in a block of rows, and never below a
floor that Gaussian noise rarely reaches. No labels are used.
"""

import math

from stream.jit import Float32, Int32, Record, inner_kernel

#: The floor grows with the logarithm of the total weight of all views, plus their mean evidence.
_FLOOR_SLOPE = 1.05
_MEAN_EVIDENCE = 0.0015
_PEAK_FACTOR = 1.0
_BLOCK_ROW_COUNT = 256
_BLOCK_MEMORY = 100.0
#: A peak counts as at most this multiple of the typical one. The limit grows with each block, so
#: that a few spikes in a short history leave the threshold unchanged.
_MAX_PEAK_RATIO = 2.0
_PEAK_RATIO_GROWTH = 0.15
#: The typical peak starts as if this many blocks had had none.
_PRIOR_BLOCK_COUNT = 2.0
#: The score is this power of the evidence over the threshold.
_EXPONENT = 0.5
#: Rates of the two EWMAs of the squared score, and the most that one row counts for in them.
_SLOW_RATE = 0.006
_FAST_RATE = 0.4
_MAX_SQUARE = 4.0
#: The slow EWMA raises the square of an anomalous and of a normal score with these gains. That of
#: a normal score stays below the maximum.
_ANOMALOUS_GAIN = 1.5
_NORMAL_GAIN = 3.0
_MAX_NORMAL_SQUARE = 0.95
#: Up to this slow EWMA, an anomalous score is not raised.
_HEALTHY_SQUARE = 0.1
#: No known score is 0, which users would take for unknown.
_MIN_SCORE = 0.01


class Calibration(Record):
    #: The highest evidence of this block, and the typical one.
    block_peak: Float32
    typical_peak: Float32
    block_count: Float32
    block_row_count: Int32
    floor: Float32
    #: EWMAs of the squared score.
    slow_square: Float32
    fast_square: Float32


@inner_kernel
def compute_score(calibration: Calibration, evidence: float, total_weight: float) -> float:
    """Return the score of `evidence`, which sums views whose weights add up to `total_weight`."""
    calibration.floor = (
        _FLOOR_SLOPE * math.log(max(total_weight / 2, 4.0)) + _MEAN_EVIDENCE * total_weight
    )
    return float(max((evidence / get_threshold(calibration)) ** _EXPONENT, _MIN_SCORE))


@inner_kernel
def get_threshold(calibration: Calibration) -> float:
    """Return the evidence at which the score is 1."""
    return max(calibration.floor, _PEAK_FACTOR * calibration.typical_peak)


@inner_kernel
def get_threshold_ratio(calibration: Calibration) -> float:
    """Return the factor by which the device's typical peaks have lowered its scores."""
    return float((get_threshold(calibration) / calibration.floor) ** _EXPONENT)


@inner_kernel
def add_recent_scores(calibration: Calibration, score: float) -> float:
    """Return `score` raised by the recent scores, on the same side of 1.

    A sustained anomaly then ranks above an isolated one, and a pause in it above a normal row.
    """
    square, slow_square = score * score, calibration.slow_square
    calibration.slow_square += _SLOW_RATE * (min(square, _MAX_SQUARE) - slow_square)
    calibration.fast_square += _FAST_RATE * (min(square, _MAX_SQUARE) - calibration.fast_square)
    if score >= 1:
        return score * math.sqrt(1 + _ANOMALOUS_GAIN * max(slow_square - _HEALTHY_SQUARE, 0.0))
    square = max(square, min(calibration.fast_square, _MAX_NORMAL_SQUARE))
    memory = _MAX_NORMAL_SQUARE * math.tanh(_NORMAL_GAIN * slow_square)
    return math.sqrt(square + memory * (1 - square))


@inner_kernel
def clear_recent_scores(calibration: Calibration) -> None:
    calibration.slow_square = calibration.fast_square = 0


@inner_kernel
def update_typical_peak(calibration: Calibration, evidence: float) -> None:
    calibration.block_peak = max(calibration.block_peak, evidence)
    calibration.block_row_count = (calibration.block_row_count + 1) % _BLOCK_ROW_COUNT
    if calibration.block_row_count:
        return
    block_count = calibration.block_count = min(calibration.block_count + 1, _BLOCK_MEMORY)
    ratio = min(1 + _PEAK_RATIO_GROWTH * block_count, _MAX_PEAK_RATIO)
    peak = min(calibration.block_peak, ratio * max(calibration.typical_peak, calibration.floor))
    calibration.typical_peak += (peak - calibration.typical_peak) / (
        block_count + _PRIOR_BLOCK_COUNT
    )
    calibration.block_peak = 0
