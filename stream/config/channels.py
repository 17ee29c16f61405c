"""The settings of one channel."""

from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from stream.config.base import ConfigSection

_BOOLEAN = TypeAdapter(bool)


class ChannelConfig(ConfigSection):
    kind: Literal["gauge", "counter", "circular"] = "gauge"
    """A counter is modelled as its rate per second. A circular channel wraps at `period`."""
    period: float = Field(360, gt=0)
    """The value at which a circular channel wraps to 0."""
    aggregate: Literal["mean", "min", "max", "sum", "last"] = "mean"
    """How the readings of one step are aggregated. Counters and held channels take the last."""
    hold: bool = False
    """The value is sent only when it changes, and is forward-filled until the next one."""
    range: tuple[float | None, float | None] = (None, None)
    """The minimum and maximum valid reading. A reading outside the range is a sensor fault."""
    sentinels: tuple[float, ...] = ()
    """Values that the sensor sends when it has no reading. They are sensor faults."""
    direction: Literal["both", "up", "down"] = "both"
    """The direction in which a deviation is anomalous."""
    min_deviation: float = Field(0, ge=0)
    """The minimum deviation that can be anomalous, in the channel's units."""
    sensitivity: float = Field(1, gt=0, le=1e6)
    """The multiplier of this channel's part of the score, on top of `detection.sensitivity`."""
    input_only: bool = False
    """The channel is a covariate: it informs the other channels' expected values, and never
    alerts."""
    known_future: bool = False
    """The channel's values arrive ahead of time, as a schedule or a weather forecast does, and
    inform the other channels' forecasts. It implies `input_only`."""
    limits: tuple[float | None, float | None] = (None, None)
    """The lower and upper limit. A forecast that crosses one raises an alert."""

    @property
    def aggregation(self) -> str:
        """The method that aggregates a step's readings, given `aggregate`, `kind` and `hold`."""
        if self.hold or self.kind == "counter" or self.aggregate == "last":
            return "last"
        return "circular_mean" if self.kind == "circular" else self.aggregate

    @property
    def compatibility_key(self) -> tuple[str, ...]:
        """The settings that define the channel's row values. Its state resets if they change."""
        return (
            self.kind,
            self.aggregation,
            str(float(self.period)) if self.kind == "circular" else "",
        )

    @model_validator(mode="before")
    @classmethod
    def _imply_input_only(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and _BOOLEAN.validate_python(
            settings.get("known_future", False)
        ):
            return settings | {"input_only": True}
        return settings

    @model_validator(mode="after")
    def _check_known_future(self) -> Self:
        if self.known_future and (self.kind == "counter" or self.aggregate not in ("mean", "last")):
            raise ValueError(
                "known_future keeps the last value of each step, so it excludes kind: counter and "
                "aggregate: min, max or sum"
            )
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        for key, (lower, upper) in (("range", self.range), ("limits", self.limits)):
            if lower is not None and upper is not None and lower >= upper:
                raise ValueError(
                    f"{key} must be [lower, upper] with lower < upper, not [{lower}, {upper}]"
                )
        return self

    @model_validator(mode="after")
    def _check_aggregate(self) -> Self:
        if (self.kind != "gauge" or self.hold) and self.aggregate not in ("mean", "last"):
            raise ValueError(f"aggregate: {self.aggregate} requires kind: gauge and hold: false")
        return self
