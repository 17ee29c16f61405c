"""The `calendar` section: the dates on which a plant does not follow its weekly schedule."""

from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PlainSerializer, field_validator

from stream.config.base import ConfigSection

if TYPE_CHECKING:
    from holidays import HolidayBase

Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]


class CalendarConfig(ConfigSection):
    """Holidays are expected to resemble the weekly day of rest. See [tuning](tuning.md)."""

    holidays: str | None = None
    """The region whose public holidays apply: an ISO 3166 country code, optionally with a
    subdivision, such as `IT` or `DE-BY`."""
    dates: tuple[Annotated[date, PlainSerializer(date.isoformat)], ...] = Field(
        (), max_length=10_000
    )
    """The plant's own holidays, such as `2027-12-24`, in `timezone`."""
    rest_day: Weekday = "sunday"
    """The day of the week that a holiday is expected to resemble."""

    @property
    def has_holidays(self) -> bool:
        return self.holidays is not None or bool(self.dates)

    @field_validator("holidays", mode="before")
    @classmethod
    def _reject_boolean(cls, region: object) -> object:
        if isinstance(region, bool):
            raise ValueError("expected a region such as DE-BY; quote Norway's code, as in 'NO'")
        return region

    @field_validator("holidays")
    @classmethod
    def _check_region(cls, region: str | None) -> str | None:
        if region is not None:
            load_public_holidays(region)
        return region


def load_public_holidays(region: str, year: int | None = None) -> HolidayBase:
    """Return the holidays of `region` in `year`. Raise `ValueError` if the region is unknown."""
    import holidays

    country, _, subdivision = region.partition("-")
    try:
        subdivisions = holidays.country_holidays(country.upper()).subdivisions
    except NotImplementedError, AttributeError, TypeError:
        raise ValueError(
            f"unknown country {country!r}: expected an ISO 3166 code, as in IT or DE-BY"
        ) from None
    codes = {code.upper(): code for code in subdivisions}
    if subdivision and subdivision.upper() not in codes:
        raise ValueError(
            f"unknown subdivision {subdivision!r} of {country} "
            f"(valid codes: {', '.join(subdivisions) or 'none'})"
        )
    return holidays.country_holidays(country.upper(), codes.get(subdivision.upper()), years=year)
