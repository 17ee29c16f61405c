"""The `forecast` section: the horizon and the ensemble."""

from typing import Literal, get_args

from pydantic import Field

from stream.config.base import ConfigSection

MemberName = Literal["network", "linear", "seasonal"]
DEFAULT_MEMBERS: tuple[MemberName, ...] = get_args(MemberName)


class ForecastConfig(ConfigSection):
    horizon: int = Field(24, ge=1, le=10_080)
    """The number of rows to forecast."""
    every: int = Field(1, ge=1)
    """The interval between published forecasts, in rows."""
    members: tuple[MemberName, ...] = Field(DEFAULT_MEMBERS, min_length=1)
    """The members of the ensemble. `[network]` is CARD or Informer alone."""
    lookback: int = Field(512, ge=4, le=2048)
    """The linear member's input length, in rows. The seasonal member uses this or
    `model.context`, whichever is longer."""
