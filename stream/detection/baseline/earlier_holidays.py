"""A channel's range in each hour of the previous holiday, which may differ from a day of rest."""

from typing import Annotated

import numpy as np

from stream.batches.base import BoolArray, Float32Array
from stream.config.base import HOUR
from stream.detection.context import Cell, RowContext
from stream.jit import Float32, Int32, Record, inner_kernel

#: The range applies only to a value that is this many standard deviations from the baseline.
_MIN_DEVIATION_SIGMAS = 3.0
#: The range is widened by this many standard deviations.
_MARGIN_SIGMAS = 4.0


class HolidayRanges(Record):
    """Values are relative to the channel's origin."""

    #: The visit to one hour of a holiday: its latest row's time (or 0), its hour and its range.
    visit_time: int
    visit_hour: Int32
    visit_low: Float32
    visit_high: Float32
    is_known: Annotated[BoolArray, (np.uint8, 24)]
    lows: Annotated[Float32Array, (np.float32, 24)]
    highs: Annotated[Float32Array, (np.float32, 24)]


@inner_kernel
def match_range(ranges: HolidayRanges, cell: Cell, row: RowContext) -> None:
    """Exclude a present cell that resembles the previous holiday rather than a day of rest."""
    hour = ranges.visit_hour
    if ranges.visit_time and (hour != row.hour or row.time - ranges.visit_time > 2 * HOUR):
        # An hour is stored once it has ended, so a row is never compared with its own holiday.
        ranges.lows[hour], ranges.highs[hour] = ranges.visit_low, ranges.visit_high
        ranges.is_known[hour], ranges.visit_time = True, 0
    value, margin = cell.reading - cell.origin, _MARGIN_SIGMAS * cell.deviation_scale
    if (
        ranges.is_known[row.hour]
        and abs(cell.deviation) > _MIN_DEVIATION_SIGMAS * cell.deviation_scale
        and ranges.lows[row.hour] - margin <= value <= ranges.highs[row.hour] + margin
    ):
        cell.is_present = cell.is_informative = False
        cell.is_like_holiday = True


@inner_kernel
def update_range(ranges: HolidayRanges, cell: Cell, row: RowContext) -> None:
    if cell.is_confirmed or not (cell.is_present or cell.is_like_holiday):
        return
    value = cell.reading - cell.origin
    ranges.visit_low = min(ranges.visit_low, value) if ranges.visit_time else value
    ranges.visit_high = max(ranges.visit_high, value) if ranges.visit_time else value
    ranges.visit_time, ranges.visit_hour = row.time, row.hour
