"""Chooses the precision of a value and its band, from the width of the band.

Rounding is monotonic, and never leaves the span of the unrounded numbers. A value therefore stays
inside its band, and both stay inside any range to which they were clamped.
"""

import math

import numpy as np

from stream.batches.base import FloatArray
from stream.jit import Record, RecordArray, inner_kernel, kernel

#: The value, lower and upper arrays, of equal shape.
type BandArrays = tuple[FloatArray, FloatArray, FloatArray]

#: The narrowest band of a series spans at least this many units of the last digit.
_MIN_UNITS_PER_BAND = 200
MAX_DECIMAL_PLACES = 18
#: Below this, a count of units and its quotient by `Precision.scale` convert without loss.
_MAX_UNITS = 1e15
_SCALES = np.array([float(10**exponent) for exponent in range(MAX_DECIMAL_PLACES + 2)])


class Precision(Record):
    """How one series is rounded."""

    #: At least 1, or 0 if the series is not rounded.
    decimal_places: int
    #: 10 to the power of `decimal_places`.
    scale: float
    #: The limits of a rounded number, in units of the last digit.
    min_units: float
    max_units: float


@inner_kernel
def round_to_units(number: float, precision: Precision) -> float:
    """Return finite `number` as a whole count of units of the last digit."""
    units: float = np.rint(number * precision.scale)
    return min(max(units, precision.min_units), precision.max_units)


@inner_kernel
def _count_exact_places(number: float, decimal_places: int) -> int:
    """Return the fewest places from `decimal_places` on that keep `number`, or too many if none."""
    while decimal_places <= MAX_DECIMAL_PLACES and not math.isnan(number):
        if np.rint(number * _SCALES[decimal_places]) / _SCALES[decimal_places] == number:
            break
        decimal_places += 1
    return decimal_places


@inner_kernel
def _extend_span(minimum: float, maximum: float, low: float, high: float) -> tuple[float, float]:
    """Return `minimum` lowered to `low`, and `maximum` raised to `high`. NaN is ignored."""
    return low if low < minimum else minimum, high if high > maximum else maximum


@kernel
def _choose_precisions(
    value: FloatArray, lower: FloatArray, upper: FloatArray, precisions: RecordArray
) -> None:
    """Set a zeroed `Precision` for each series of the arrays [series, lead]."""
    for series in range(len(value)):
        min_width, minimum, maximum, places = math.inf, math.inf, -math.inf, 1
        for lead in range(value.shape[1]):
            middle, low, high = value[series, lead], lower[series, lead], upper[series, lead]
            if low < high:
                min_width = min(min_width, high - low)
            else:
                for number in (middle, low, high):
                    places = _count_exact_places(number, places)
                    minimum, maximum = _extend_span(minimum, maximum, number, number)
            minimum, maximum = _extend_span(minimum, maximum, low, high)
            minimum, maximum = _extend_span(minimum, maximum, middle, middle)
        while places <= MAX_DECIMAL_PLACES and min_width * _SCALES[places] < _MIN_UNITS_PER_BAND:
            places += 1
        scale, precision = _SCALES[places], precisions[series]
        if places <= MAX_DECIMAL_PLACES and max(-minimum, maximum) * scale < _MAX_UNITS:
            min_units, max_units = np.rint(minimum * scale), np.rint(maximum * scale)
            precision.decimal_places, precision.scale = places, scale
            precision.min_units = min_units + (min_units / scale < minimum)
            precision.max_units = max_units - (max_units / scale > maximum)


def choose_precisions(arrays: BandArrays) -> RecordArray:
    """Return a `Precision` [...] for each series of `arrays` [..., lead].

    The numbers at a lead whose band has no positive width keep their exact values.
    """
    *shape, lead_count = arrays[0].shape
    precisions = np.zeros(shape, Precision.dtype)
    value, lower, upper = (
        np.ascontiguousarray(array, np.float64).reshape(-1, lead_count) for array in arrays
    )
    _choose_precisions(value, lower, upper, precisions.reshape(-1))
    return precisions


@kernel
def _round_numbers(numbers: FloatArray, precisions: RecordArray) -> None:
    """Round `numbers` [array, series] in place."""
    for array in numbers:
        for series, precision in enumerate(precisions):
            if precision.decimal_places and not math.isnan(array[series]):
                # Adding 0 turns a negative zero into a positive one.
                array[series] = round_to_units(array[series], precision) / precision.scale + 0.0


def round_normal_ranges(actual: FloatArray, arrays: BandArrays) -> FloatArray:
    """Return the expected, lower and upper `arrays` of the readings `actual` as [3, reading].

    All three stay unrounded where rounding would move a bound onto or across the reading.
    """
    exact = np.array(arrays, np.float64)
    rounded, (expected, lower, upper) = exact.copy(), exact[..., None]
    _round_numbers(rounded, choose_precisions((expected, lower, upper)))
    is_crossed = ((rounded < actual) != (exact < actual)) | ((rounded > actual) != (exact > actual))
    return np.where(is_crossed[1:].any(axis=0), exact, rounded)
