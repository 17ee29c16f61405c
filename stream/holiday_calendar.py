"""Which local days are holidays, for the detector's and the forecaster's seasonal templates."""

from datetime import date
from functools import lru_cache
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from stream.config.base import DAY
from stream.config.calendar import CalendarConfig, Weekday, load_public_holidays

_EPOCH_YEAR, _EPOCH_WEEKDAY = 1970, 3


@lru_cache(maxsize=1024)
def _list_public_holidays(region: str, year: int) -> NDArray[np.int64]:
    dates = load_public_holidays(region, year) if date.min.year < year < date.max.year else ()
    return np.array(list(dates), "datetime64[D]").astype(np.int64)


def get_weekdays(days: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the weekday of each of `days`, from 0 for Monday."""
    return (days + _EPOCH_WEEKDAY) % 7


class HolidayCalendar:
    """A day is a local time divided by `DAY`: the number of days since 1970-01-01."""

    def __init__(self, config: CalendarConfig) -> None:
        self._region = config.holidays
        self._own_days = np.array(config.dates, "datetime64[D]").astype(np.int64)
        self.rest_weekday = get_args(Weekday).index(config.rest_day)

    def find_holidays(self, days: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return whether each of `days` is a holiday. The weekly day of rest never is."""
        holidays = [self._own_days]
        if self._region:
            years = np.unique(days).astype("datetime64[D]").astype("datetime64[Y]").astype(np.int64)
            holidays += [
                _list_public_holidays(self._region, _EPOCH_YEAR + year)
                for year in set(years.tolist())
            ]
        return np.isin(days, np.concatenate(holidays)) & (get_weekdays(days) != self.rest_weekday)

    def shift_holidays(self, local_time: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `local_time`, with each time on a holiday moved to the previous day of rest."""
        days = local_time // DAY
        days_since_rest = (get_weekdays(days) - self.rest_weekday) % 7
        return local_time - DAY * days_since_rest * self.find_holidays(days)
