"""The `overrides` section: alerting settings for the devices that match a condition."""

from collections.abc import Collection, Sequence
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from stream.config.base import ConfigSection
from stream.config.channels import ChannelConfig
from stream.config.detection import DetectionConfig
from stream.config.groups import Match

MAX_OVERRIDES = 1000
#: The channel settings on which no row value, model version or stored state depends.
_CHANNEL_KEYS = ("sensitivity", "min_deviation", "direction", "limits")


class OverrideConfig(ConfigSection):
    """One entry of `overrides`."""

    match: Match
    """Maps `device` or a label to a shell-style pattern or a list of them. All entries must
    match."""
    detection: DetectionConfig = DetectionConfig()
    """Replaces those keys of `detection` that it sets."""
    channels: dict[str, ChannelConfig] = Field(default_factory=dict)
    """Replaces the `sensitivity`, `min_deviation`, `direction` or `limits` of channels, by name."""

    @model_validator(mode="before")
    @classmethod
    def _check_sections(cls, settings: Any) -> Any:
        for key, value in settings.items() if isinstance(settings, dict) else ():
            # A key without a value may contain a secret, and is reported without its name.
            if key not in cls.model_fields and value is not None:
                raise ValueError(
                    f"`{key}` cannot be overridden: an entry takes `match`, `detection` and "
                    "`channels`. Use `groups` for other settings"
                )
        return settings

    @field_validator("match")
    @classmethod
    def _check_match(cls, match: Match) -> Match:
        if "topic" in match:
            raise ValueError(
                "an override matches `device` or a label; only a group matches `topic`"
            )
        return match

    @model_validator(mode="after")
    def _check_channel_keys(self) -> Self:
        for name, channel in self.channels.items():
            if keys := sorted(channel.model_fields_set.difference(_CHANNEL_KEYS)):
                raise ValueError(
                    f"channels.{name}.{keys[0]} cannot be overridden (valid keys: "
                    f"{', '.join(_CHANNEL_KEYS)}). Use `groups` for other settings"
                )
        return self


def check_override_channels(
    overrides: Sequence[OverrideConfig], channel_names: Collection[str]
) -> None:
    """Raise `ValueError` if an entry of `overrides` names a channel outside `channel_names`."""
    for index, override in enumerate(overrides):
        for name in override.channels:
            if name not in channel_names:
                raise ValueError(f"overrides.{index}.channels: {name!r} is not one of `channels`")
