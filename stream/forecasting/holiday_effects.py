"""Removes holidays from the windows that forecasters read, and adds them to their forecasts.

A holiday's effect at a time of day is the window's mean on days of rest and earlier holidays, less
its mean on the days that the holiday replaces. Every forecaster thus sees ordinary weeks.
"""

from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, Float32Array, IntArray
from stream.config import Config
from stream.config.base import DAY
from stream.holiday_calendar import HolidayCalendar, get_weekdays
from stream.jit import inner_kernel, kernel
from stream.localtime import to_local_time

#: The weight of another working day, relative to one with the holiday's weekday.
_OTHER_WEEKDAY_WEIGHT = 0.25


class HolidayEffects(NamedTuple):
    #: [forecast, channel]: the effect on the newest row.
    at_origin: Float32Array
    #: [forecast, channel, lead]: the effect on each lead, less `at_origin`.
    by_lead: Float32Array


class _Days(NamedTuple):
    """The days that each window and its horizon cover."""

    rows_per_day: int
    #: [forecast]: the rows of the first day that precede the window.
    row_offset: IntArray
    #: [forecast, day]. `weekday` counts from the day of rest, so 6 is the day before it.
    weekday: IntArray
    is_holiday: BoolArray


@inner_kernel
def _estimate_effect(series: Float32Array, days: _Days, index: int, day: int, row: int) -> float:
    """Return the effect on `row` of `series`, which lies on holiday `day`, or 0 if unknown."""
    weekdays, is_holiday = days.weekday[index], days.is_holiday[index]
    rest_sum = rest_weight = usual_sum = usual_weight = 0.0
    for other in range(len(weekdays)):
        other_row = row + (other - day) * days.rows_per_day
        if not 0 <= other_row < len(series) or np.isnan(series[other_row]):
            continue
        if weekdays[other] == 0 or (is_holiday[other] and other < day):
            rest_sum, rest_weight = rest_sum + series[other_row], rest_weight + 1
        elif not is_holiday[other]:
            are_working_days = weekdays[other] != 6 and weekdays[day] != 6
            weight = (
                1.0
                if weekdays[other] == weekdays[day]
                else _OTHER_WEEKDAY_WEIGHT * are_working_days
            )
            usual_sum, usual_weight = usual_sum + weight * series[other_row], usual_weight + weight
    if not (rest_weight and usual_weight):
        return 0.0
    return rest_sum / rest_weight - usual_sum / usual_weight


@kernel
def _remove_effects(
    windows: Float32Array, days: _Days, channels: IntArray, work: Float32Array,
    effects: HolidayEffects,
) -> None:  # fmt: skip
    length = windows.shape[2]
    for index in range(len(windows)):
        for channel in channels:
            series = windows[index, channel]
            work[:] = 0
            for day, is_holiday in enumerate(days.is_holiday[index]):
                start = day * days.rows_per_day - days.row_offset[index]
                end = min(start + days.rows_per_day, len(work)) if is_holiday else 0
                for row in range(max(start, 0), end):
                    work[row] = _estimate_effect(series, days, index, day, row)
            at_origin = effects.at_origin[index, channel] = work[length - 1]
            for row in range(length):
                series[row] += at_origin - work[row]
            for lead in range(len(work) - length):
                effects.by_lead[index, channel, lead] = work[length + lead] - at_origin


class HolidayAdjuster:
    def __init__(self, config: Config) -> None:
        self._config, self._calendar = config, HolidayCalendar(config.calendar)
        self._is_enabled = config.calendar.has_holidays and DAY % config.step_ms == 0
        self._channels = np.flatnonzero(
            [each.kind != "circular" and not each.known_future for each in config.channels.values()]
        )

    def remove_effects(
        self, windows: Float32Array, origin_times: IntArray
    ) -> HolidayEffects | None:
        """Adjust `windows` in place, relative to their newest row. Return None without holidays."""
        if not self._is_enabled:
            return None
        step_ms, horizon = int(self._config.step_ms), self._config.forecast.horizon
        rows_per_day, (count, channel_count, length) = DAY // step_ms, windows.shape
        first_rows = to_local_time(origin_times, self._config.timezone) // step_ms - (length - 1)
        first_days, row_offsets = np.divmod(first_rows, rows_per_day)
        day_numbers = first_days[:, None] + np.arange((length + horizon) // rows_per_day + 2)
        is_holiday = self._calendar.find_holidays(day_numbers)
        if not is_holiday.any():
            return None
        weekdays = (get_weekdays(day_numbers) - self._calendar.rest_weekday) % 7
        effects = HolidayEffects(
            np.zeros((count, channel_count), np.float32),
            np.zeros((count, channel_count, horizon), np.float32),
        )
        days = _Days(rows_per_day, row_offsets, weekdays, is_holiday)
        _remove_effects(
            windows, days, self._channels, np.empty(length + horizon, np.float32), effects
        )
        return effects
