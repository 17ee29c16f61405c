"""The `groups` section, and the `match` conditions that select devices."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from stream.config.base import ConfigSection
from stream.config.input import BUILTIN_MATCH_KEYS
from stream.config.patterns import matches_pattern

MAX_GROUPS = 100
#: The top-level settings that cannot differ by group.
SHARED_SETTINGS = ("name", "kafka", "input", "file", "http", "metrics", "groups")


def _normalize_patterns(value: Any) -> list[str]:
    patterns = value if isinstance(value, list | tuple) else [value]
    if not patterns or not all(isinstance(pattern, str | int | float) for pattern in patterns):
        raise ValueError("expected a pattern such as 'pump-*', or a list of patterns")
    return list(map(str, patterns))


def _check_group_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ValueError("expected a group name of 1 to 64 letters, digits, '.', '_' or '-'")
    return name


#: Maps `device`, `topic` or a label name to shell-style patterns, of which one must match.
Match = dict[str, Annotated[tuple[str, ...], BeforeValidator(_normalize_patterns)]]
GroupName = Annotated[str, AfterValidator(_check_group_name)]


def matches_device(match: Match, device: str, topic: str | None, labels: Mapping[str, str]) -> bool:
    """Return whether all entries of `match` hold. An absent label or topic matches no pattern."""
    values = {**labels, "device": device, "topic": topic}
    return all(
        (value := values.get(key)) is not None
        and any(matches_pattern(value, pattern) for pattern in patterns)
        for key, patterns in match.items()
    )


def check_match_keys(match: Match, label_names: tuple[str, ...], dotted_key: str) -> None:
    """Raise `ValueError` if `match`, the setting at `dotted_key`, names an undeclared label."""
    for key in match:
        if key not in (*BUILTIN_MATCH_KEYS, *label_names):
            raise ValueError(
                f"{dotted_key}: {key!r} is neither `device`, `topic` nor one of input.labels"
            )


class GroupConfig(ConfigSection):
    """Besides `match`, a group takes any top-level setting except `name`, `kafka`, `input`, `file`,
    `http` and `metrics`. It inherits those that it does not set."""

    model_config = ConfigDict(extra="allow")

    match: Match = Field(default_factory=dict)
    """Maps `device`, `topic` or a label to a shell-style pattern or a list of them. All entries
    must match. If absent, the group takes every reading that no earlier group matches."""

    @model_validator(mode="before")
    @classmethod
    def _replace_null(cls, settings: Any) -> Any:
        return {} if settings is None else settings

    @model_validator(mode="after")
    def _check_shared_settings(self) -> Self:
        if keys := [key for key in SHARED_SETTINGS if key in (self.model_extra or {})]:
            raise ValueError(f"`{keys[0]}` cannot differ by group; set it at the top level")
        return self
