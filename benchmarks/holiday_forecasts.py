"""The forecast error on Italian holidays in district water demand, with and without `calendar`.

python -m benchmarks.holiday_forecasts --data DIR
"""

import numpy as np
import polars as pl
from python_calamine import CalamineWorkbook

from benchmarks.protocols import create_argument_parser
from stream import api
from stream.config.base import DAY
from stream.config.calendar import CalendarConfig
from stream.holiday_calendar import HolidayCalendar

#: Coprime with 24, so that the origins cover every time of day.
FORECAST_INTERVAL = 5
TRAIN_ROWS = 1400
CALENDAR = {"holidays": "IT"}


def read_inflow(path):
    """Return the districts' hourly inflow, with local wall-clock times as if they were UTC."""
    workbook = CalamineWorkbook.from_path(path)
    header, *lines = workbook.get_sheet_by_index(0, load_merged_cells=False).to_python()
    frame = pl.DataFrame([list(map(str, line)) for line in lines], header, orient="row")
    time = pl.nth(0).str.to_datetime("%d/%m/%Y %H:%M").dt.epoch("ms").alias("time")
    districts = [
        pl.nth(index).cast(pl.Float64, strict=False).fill_nan(None).alias(f"district{index}")
        for index in range(1, frame.width)
    ]
    return frame.select(time, *districts).unique("time").sort("time")


def compute_errors(frame, calendar):
    """Return the absolute error of each forecast value, in its district's standard deviations."""
    config = {
        "step": "1h",
        "calendar": calendar,
        "forecast": {"every": FORECAST_INTERVAL},
        "learning": {"enabled": False},
    }
    forecasts = api.backtest(frame, config, train_rows=TRAIN_ROWS).forecasts
    actual = frame.unpivot(index="time", variable_name="channel", value_name="actual")
    actual = actual.with_columns(scale=pl.col("actual").std().over("channel"))
    return (
        forecasts.with_columns(pl.col("time").dt.epoch("ms"), pl.col("channel").cast(str))
        .join(actual, ["time", "channel"])
        .select(
            "time", "channel", error=(pl.col("value") - pl.col("actual")).abs() / pl.col("scale")
        )
        .drop_nulls()
        .drop_nans()
    )


def print_errors(name, errors):
    calendar, days = HolidayCalendar(CalendarConfig(**CALENDAR)), errors["time"].to_numpy() // DAY
    is_holiday = calendar.find_holidays(days)
    follows_holiday = calendar.find_holidays(days[:, None] - np.arange(1, 8)).any(axis=1)
    selections = {
        f"{len(set(days[is_holiday]))} holidays": is_holiday,
        "the week after": follows_holiday & ~is_holiday,
        "other days": ~follows_holiday & ~is_holiday,
    }
    means = (f"{key} {errors['error'].filter(mask).mean():.4f}" for key, mask in selections.items())
    print(f"{name}: MAE on {', '.join(means)}", flush=True)
    by_district = errors.filter(is_holiday).group_by("channel").mean().sort("channel")
    print("  on holidays, by district:", *by_district["error"].round(3), flush=True)


if __name__ == "__main__":
    inflow = read_inflow(create_argument_parser(__doc__).parse_args().data / "water/inflow.xlsx")
    print_errors("without calendar", compute_errors(inflow, {}))
    print_errors("with calendar", compute_errors(inflow, CALENDAR))
