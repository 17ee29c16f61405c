"""The top level of the config, and the merging and validation of settings."""

import re
import zoneinfo
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import Field, PrivateAttr, ValidationError, field_validator, model_validator

from stream.config.base import ConfigSection, Duration
from stream.config.calendar import CalendarConfig
from stream.config.channels import ChannelConfig
from stream.config.detection import DetectionConfig
from stream.config.devices import DevicesConfig
from stream.config.file import FileConfig
from stream.config.forecast import ForecastConfig
from stream.config.grid import GridConfig
from stream.config.groups import (
    MAX_GROUPS,
    GroupConfig,
    GroupName,
    check_match_keys,
    matches_device,
)
from stream.config.http import HttpConfig
from stream.config.input import InputConfig
from stream.config.kafka import KafkaConfig
from stream.config.learning import LearningConfig
from stream.config.metrics import MetricsConfig
from stream.config.model import ModelConfig
from stream.config.overrides import MAX_OVERRIDES, OverrideConfig, check_override_channels
from stream.errors import UserError

MAX_CHANNELS = 1000


class Config(ConfigSection):
    name: str = "sensorcast"
    """The consumer group, and the prefix of the output topics."""
    step: Duration | None = None
    """The interval between rows. For a file, it is inferred from the data if absent."""
    timezone: str = "UTC"
    """The time zone of daily and weekly cycles, and of times without a UTC offset."""
    channels: dict[str, ChannelConfig] = Field(default_factory=dict, max_length=MAX_CHANNELS)
    """A list of names, or a mapping from name to settings. For a file, all numeric columns if
    absent."""
    seed: int = Field(0, ge=0)
    """The random seed of training, which makes a backtest reproducible."""
    groups: dict[GroupName, GroupConfig] = Field(default_factory=dict, max_length=MAX_GROUPS)
    """Equipment types by name, each with its own channels, step, settings and model versions. A
    reading belongs to the first group that matches it. If absent, the config is one group."""
    overrides: tuple[OverrideConfig, ...] = Field((), max_length=MAX_OVERRIDES)
    """Alerting settings for the devices that match a condition. Later entries win."""
    kafka: KafkaConfig = KafkaConfig()
    input: InputConfig = InputConfig()
    file: FileConfig = FileConfig()
    grid: GridConfig = GridConfig()
    devices: DevicesConfig = DevicesConfig()
    model: ModelConfig = ModelConfig()
    forecast: ForecastConfig = ForecastConfig()
    detection: DetectionConfig = DetectionConfig()
    calendar: CalendarConfig = CalendarConfig()
    learning: LearningConfig = LearningConfig()
    http: HttpConfig = HttpConfig()
    metrics: MetricsConfig = MetricsConfig()

    _group_name: str | None = PrivateAttr(None)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}", name):
            raise ValueError(
                "expected 1 to 200 ASCII letters, digits, '.', '_' or '-', "
                "starting with a letter or digit"
            )
        return name

    @field_validator("channels", mode="before")
    @classmethod
    def _normalize_channels(cls, channels: Any) -> Any:
        if isinstance(channels, list | tuple):
            if not all(isinstance(name, str | int | float) for name in channels):
                raise ValueError("each name must be text; quote a name such as null")
            counts = Counter(map(str, channels))
            if duplicates := [name for name in counts if counts[name] > 1]:
                raise ValueError(f"duplicate names: {', '.join(sorted(duplicates))}")
            return {name: {} for name in counts}
        if isinstance(channels, dict):
            return {name: settings or {} for name, settings in channels.items()}
        return channels

    @field_validator("step")
    @classmethod
    def _check_step(cls, step: int | None) -> int | None:
        if step == 0:
            raise ValueError("must be at least 1ms")
        return step

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, timezone: str) -> str:
        try:
            zoneinfo.ZoneInfo(timezone)
        except KeyError, OSError, ValueError:
            raise ValueError(
                f"unknown time zone {timezone!r}: expected an IANA name such as Europe/Berlin"
            ) from None
        return timezone

    @model_validator(mode="after")
    def _check_labels_and_groups(self) -> Self:
        if names := [name for name in self.input.labels if name in self.channels]:
            raise ValueError(f"{names[0]!r} is in both input.labels and channels")
        for name, group in self.groups.items():
            check_match_keys(group.match, self.input.labels, f"groups.{name}.match")
            try:
                self._resolve_group(name)
            except ValidationError as error:
                descriptions = "; ".join(map(_describe_error, error.errors()))
                raise ValueError(f"in groups.{name}, {descriptions}") from None
        return self

    @model_validator(mode="after")
    def _check_overrides(self) -> Self:
        """Without `groups`, channels may be inferred later, so the pipeline checks their names."""
        for index, override in enumerate(self.overrides):
            check_match_keys(override.match, self.input.labels, f"overrides.{index}.match")
        group_configs = list(self.resolve_groups().values()) if self.groups else []
        if group_configs and all(config.channels for config in group_configs):
            all_names = {name for config in group_configs for name in config.channels}
            check_override_channels(self.overrides, all_names)
            for config in group_configs:
                if config.overrides != self.overrides:
                    check_override_channels(config.overrides, config.channels)
        return self

    @property
    def group_name(self) -> str | None:
        """The name of the group, in a config from `resolve_groups`. Otherwise None."""
        return self._group_name

    def resolve_groups(self) -> dict[str | None, Config]:
        """Return each group's complete config, which has no `groups`, by `group_name`."""
        return {name: self._resolve_group(name) for name in self.groups} or {self.group_name: self}

    def find_group(self, device: str, topic: str | None, labels: Mapping[str, str]) -> str | None:
        """Return the name of the first of `groups` that matches, or None."""
        for name, group in self.groups.items():
            if matches_device(group.match, device, topic, labels):
                return name
        return None

    def _resolve_group(self, name: str) -> Config:
        """A group's `channels` replace the top-level ones, and inherit their settings by name."""
        settings = self.model_dump(exclude_unset=True, exclude={"groups"})
        overrides = dict(self.groups[name].model_extra or {})
        if "channels" in overrides:
            own = Config.model_validate({"channels": overrides["channels"]}).channels
            inherited = settings.get("channels", {})
            settings["channels"] = {channel: inherited.get(channel, {}) for channel in own}
            overrides["channels"] = {
                channel: config.model_dump(exclude_unset=True) for channel, config in own.items()
            }
        config = Config.model_validate(merge_settings(settings, overrides))
        config._group_name = name
        return config

    @property
    def step_ms(self) -> int:
        """`step`, for code that requires it. Raises `UserError` if it is not set."""
        if self.step is None:
            raise UserError(f"{self._subject} has no `step`. Set it, or run `sensorcast init`.")
        return self.step

    @property
    def channel_names(self) -> list[str]:
        """The keys of `channels`. Raises `UserError` if there are none."""
        if not self.channels:
            raise UserError(
                f"{self._subject} has no `channels`. List them, or run `sensorcast init`."
            )
        return list(self.channels)

    @property
    def _subject(self) -> str:
        return f"Group {self.group_name}" if self.group_name else "The config"

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Return the config of nested `settings`, or raise one `UserError` for all its errors."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            descriptions = "; ".join(map(_describe_error, error.errors()))
            raise UserError(f"Invalid config: {descriptions}") from None

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the nested settings that were set explicitly, without the defaults."""
        return self.model_dump(exclude_unset=True)

    def with_overrides(self, settings: dict[str, Any]) -> Self:
        """Return a copy in which nested `settings` replace the current ones."""
        return self._replace_settings(merge_settings(self.get_explicit_settings(), settings))

    def with_defaults(self, settings: dict[str, Any]) -> Self:
        """Return a copy with nested `settings` wherever this config has no explicit setting."""
        return self._replace_settings(merge_settings(settings, self.get_explicit_settings()))

    def _replace_settings(self, settings: dict[str, Any]) -> Self:
        config = self.from_settings(settings)
        config._group_name = self._group_name
        return config


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides` merged in recursively. A channel list merges as a mapping."""
    result = dict(base)
    for key, value in overrides.items():
        base_value: Any = result.get(key)
        if key == "channels" and isinstance(base_value, list) and isinstance(value, dict):
            base_value = {str(name): {} for name in base_value}
        are_mappings = isinstance(value, dict) and isinstance(base_value, dict)
        result[key] = merge_settings(base_value, value) if are_mappings else value
    return result


def _describe_error(error: Any) -> str:
    """Return one of pydantic's errors as `dotted.key: problem`."""
    dotted_key = ".".join(str(key) for key in error["loc"])
    if error["type"] != "extra_forbidden":
        return f"{dotted_key or 'config'}: {error['msg'].removeprefix('Value error, ')}"
    section: Any = Config
    for key in error["loc"][:-1]:
        if field := getattr(section, "model_fields", {}).get(key):
            section = field.annotation
        elif item_types := [item for item in get_args(section) if hasattr(item, "model_fields")]:
            section = item_types[0]
    valid_keys = ", ".join(getattr(section, "model_fields", {}))
    problem = f"{dotted_key}: unknown key"
    if error["input"] is None:
        # YAML reads `{password:secret}` as one key without a value, so the key is not quoted.
        parent_key = ".".join(map(str, error["loc"][:-1])) or "config"
        problem = f"{parent_key}: unknown key without a value; a colon must be followed by a space"
    return problem + (f" (valid keys: {valid_keys})" if valid_keys else "")
