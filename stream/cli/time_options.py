"""Parses the options that name a point in time."""

from datetime import datetime
from zoneinfo import ZoneInfo

from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.config.base import parse_duration
from stream.errors import UserError


def parse_iso_time(text: str, option: str, config: Config) -> int:
    """Return the epoch milliseconds of ISO 8601 `text`, which is local time if it has no offset."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"Invalid {option} value {text!r}: expected ISO 8601, as in 2030-01-31T18:00."
        ) from None
    return round(time.replace(tzinfo=time.tzinfo or ZoneInfo(config.timezone)).timestamp() * 1000)


def parse_past_time(text: str, option: str, config: Config) -> int:
    """Return the epoch milliseconds of a duration before now, such as `3d`, or of an ISO time."""
    try:
        return get_wall_clock_ms() - parse_duration(text)
    except ValueError:
        pass
    try:
        return parse_iso_time(text, option, config)
    except UserError:
        raise UserError(
            f"Invalid {option} value {text!r}: expected a duration before now, as in 3d, or "
            "ISO 8601, as in 2030-01-31T18:00."
        ) from None
