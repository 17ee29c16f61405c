"""The registry of non-neural ensemble members."""

from stream.config import Config
from stream.models.forecasters.last_value import LastValueForecaster
from stream.models.forecasters.linear import LinearForecaster
from stream.models.forecasters.seasonal import SeasonalForecaster
from stream.models.member import MemberForecaster

#: By name, in the order of fitting and of the member axis of the ensemble's stored state. A member
#: that users can select is also a value of the `forecast.members` setting.
MEMBERS: dict[str, type[MemberForecaster]] = {
    member.name: member for member in (LinearForecaster, SeasonalForecaster, LastValueForecaster)
}
#: Forecasts when no enabled member can, so it must work without a model version.
FALLBACK_MEMBER = SeasonalForecaster.name


def create_members(config: Config) -> dict[str, MemberForecaster]:
    """Return an instance of every registered member, enabled or not, by name."""
    return {name: member_class(config) for name, member_class in MEMBERS.items()}
