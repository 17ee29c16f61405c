"""The base class of the config's sections, and the duration type."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema

#: In milliseconds.
SECOND, MINUTE, HOUR, DAY, WEEK = 1_000, 60_000, 3_600_000, 86_400_000, 604_800_000
DURATION_UNITS = {"w": WEEK, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}


class ConfigSection(BaseModel):
    """The docstrings of a subclass and of its fields are rendered into the config reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        validate_default=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
    )


class Milliseconds(int):
    """A parsed duration. Unlike a plain int, which has no unit, it passes validation again."""


def parse_duration(text: object) -> Milliseconds:
    """Return the milliseconds of `text`, such as `500ms`, `1.5s`, `1h30m` or `7d`."""
    if isinstance(text, Milliseconds):
        return text
    term_pattern = r"(\d+(?:\.\d+)?) *(ms|min|[wdhms]) *"
    if isinstance(text, list | dict):
        raise ValueError("invalid duration: expected one value, such as 10s")
    if not re.fullmatch(f"(?:{term_pattern})+|0", str(text)):
        raise ValueError(
            f"invalid duration {text!r}: "
            "expected a number with a unit, such as 500ms, 10s, 1m or 7d"
        )
    terms = re.findall(term_pattern, str(text))
    return Milliseconds(
        round(sum(float(count) * DURATION_UNITS[unit.removesuffix("in")] for count, unit in terms))
    )


def format_duration(milliseconds: int) -> str:
    """Return `milliseconds` in the largest unit that divides it, as `parse_duration` reads it."""
    if milliseconds == 0:
        return "0s"
    unit = next(unit for unit, unit_ms in DURATION_UNITS.items() if milliseconds % unit_ms == 0)
    return f"{milliseconds // DURATION_UNITS[unit]}{unit}"


#: Text with a unit in a config, and an int of milliseconds in the program.
Duration = Annotated[
    int,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "format": "duration"}),
]
