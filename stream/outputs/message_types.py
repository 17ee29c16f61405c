"""The types of the output messages, from which `make generate` writes the JSON Schemas."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stream.batches.alerts import Alert, Cause
from stream.batches.scores import ScoreStatus

SCHEMA_DIRECTORY = Path(__file__).parent / "schemas"
#: By status code.
SCORE_STATUS_NAMES = [ScoreStatus(code).name.lower() for code in range(len(ScoreStatus))]

_EpochMilliseconds = Annotated[int, Meta(description="Epoch milliseconds.")]
_ModelId = Annotated[str | None, Meta(description="Model version; null before the first.")]
_Group = Annotated[str | None, Meta(description="Null if the config has no `groups`.")]
_Labels = Annotated[dict[str, str], Meta(description="The device's values of `input.labels`.")]
_PositiveInt = Annotated[int, Meta(ge=1)]


class Score(Struct, gc=False):
    """One gridded row of one device. A score of 1 or more is anomalous; null is unknown."""

    device: str
    time: _EpochMilliseconds
    score: float | None
    anomalous: bool
    status: Annotated[str, Meta(extra_json_schema={"enum": SCORE_STATUS_NAMES})]
    model: _ModelId
    reconstruction: Annotated[
        float | None, Meta(description="The score's CARD reconstruction term.")
    ]
    progress: Annotated[float, Meta(ge=0, le=1, description="Warm-up progress.")]
    history: Annotated[int, Meta(description="Rows used to calibrate the threshold.")]
    channels: Annotated[
        list[Cause],
        Meta(description="The top channels, in descending order of share."),
    ]
    group: _Group = None
    labels: _Labels = msgspec.field(default_factory=dict)


class Band(Struct):
    """One channel's forecast and 90% band, by lead."""

    value: list[float | None]
    lower: list[float | None]
    upper: list[float | None]


class Forecast(Struct, gc=False):
    """Entry i of each list is for the time origin + (first_lead + i) * step."""

    device: str
    origin: Annotated[int, Meta(description="Time of the last input row, in epoch milliseconds.")]
    step: Annotated[int, Meta(ge=1, description="Milliseconds between leads.")]
    model: _ModelId
    network: Literal["card", "informer"] | None
    part: _PositiveInt
    parts: Annotated[int, Meta(ge=1, description="Number of messages of this forecast.")]
    first_lead: _PositiveInt
    channels: dict[str, Band]
    group: _Group = None
    labels: _Labels = msgspec.field(default_factory=dict)


class DeadLetter(Struct, kw_only=True):
    """Rejected input. Its position and bytes are null if it arrived in an earlier batch."""

    reason: str
    detail: str
    device: str | None
    topic: str | None
    partition: int | None
    offset: int | None
    timestamp: _EpochMilliseconds | None
    text: Annotated[str | None, Meta(description="A prefix of the value, as text.")]
    size: Annotated[int | None, Meta(description="Size of the original value in bytes.")]
    sha256: Annotated[str | None, Meta(description="Hash of the original value.")]
    cut: Annotated[bool, Meta(description="True if the key or the value is truncated.")]
    key: bytes | None
    value: bytes | None


MESSAGE_TYPES = {"scores": Score, "forecasts": Forecast, "alerts": Alert, "dead-letter": DeadLetter}


def build_json_schema(topic: str) -> bytes:
    """Return the formatted JSON Schema of `topic`, a key of `MESSAGE_TYPES`."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema |= msgspec.json.schema(MESSAGE_TYPES[topic])
    return msgspec.json.format(msgspec.json.encode(schema)) + b"\n"
