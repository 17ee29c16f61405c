"""The `input` section: the input topics and the layout of their messages."""

from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator

from stream.config.base import ConfigSection

TimeUnit = Literal["s", "ms", "us", "ns"]
#: The registry of message formats. Each name is a module of `stream.sources.messages.formats`.
#: `init` tries them in this order, so a dialect precedes the format that it specializes.
MessageFormatName = Literal[
    "debezium", "avro", "protobuf", "json_schema", "senml", "opcua", "things_stack", "telegraf",
    "kepware", "prometheus", "json", "influx",
]  # fmt: skip
#: In `input.device`, the Kafka record's key.
KEY_FIELD = "@key"
#: The keys of a `match` that are not labels.
BUILTIN_MATCH_KEYS = ("device", "topic")
#: The number of labels, the length of a value as UTF-8, and the changes of one device's values.
MAX_LABELS, MAX_LABEL_BYTES, MAX_LABEL_CHANGES_PER_DAY = 8, 128, 10
_REGISTRY_FORMATS = ("avro", "protobuf", "json_schema")


class SchemaRegistryConfig(ConfigSection):
    url: str | None = None
    """The URL of the schema registry, such as `https://registry:8081`."""
    username: str | None = None
    """The user or API key, for basic authentication."""
    password: SecretStr | None = None
    """The user's password. Prefer `SENSORCAST_INPUT__REGISTRY__PASSWORD` to the config file."""
    password_file: Path | None = None
    """A file that contains the password."""
    ca_file: Path | None = None
    """The CA certificates to trust. If absent, the system's."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None and "@" in url:
            raise ValueError("must contain no credentials; set `username` and `password` instead")
        if url is not None and not (
            url.startswith(("http://", "https://")) and urlsplit(url).netloc
        ):
            raise ValueError("must start with http:// or https:// and name a host")
        return url


class InputConfig(ConfigSection):
    topics: tuple[str, ...] = ()
    """The topics to consume."""
    format: MessageFormatName = "json"
    """The message format. A format with a fixed layout has presets for the settings
    below. Those name fields by their path, as in `tags.host`."""
    time: str | None = None
    """The field or column with the time. If absent, the record's timestamp."""
    time_unit: TimeUnit | None = None
    """The unit of numeric times. If absent, it is inferred from their magnitude, which is correct
    for any time after March 1973."""
    time_format: str | None = None
    """The format of message times that are neither numbers nor ISO 8601, as in `%d.%m.%Y %H:%M`."""
    device: str | tuple[str, ...] | None = None
    """The field or column with the device, or several whose values are joined by `/`. `@key` is
    the record's key. If absent, the record's key; a file is one device."""
    default_device: str | None = Field(None, min_length=1, max_length=256)
    """The device of messages that name none, for a topic with one device and no keys."""
    labels: tuple[str, ...] = Field((), max_length=MAX_LABELS)
    """Up to 8 fields or columns with text that describes a device, such as its site. They are
    copied to the outputs, and are never channels."""
    ignore: tuple[str, ...] = ()
    """Fields that are not channels."""
    records: str | None = None
    """The field with an array of records, if a message has several."""
    fields: str | None = None
    """The object whose fields are the channels. If absent, the record itself."""
    channel: str | None = None
    """With one reading per record, the field with the channel name."""
    value: str | None = None
    """With one reading per record, the field with the value."""
    quality: str | None = None
    """The field with a record's quality code. Readings of bad quality are masked."""
    device_parts: int | None = Field(None, gt=0)
    """How many leading parts of a channel's dotted name are the device: 2 for `Line1.P1.Temp`."""
    measurement: str | None = None
    """The field whose value prefixes the names of the record's fields, as in `mem.used`."""
    main_measurement: str | None = None
    """The measurement whose fields get no prefix."""
    tags: str | None = None
    """The object with a record's tags or labels."""
    telling_tags: dict[str, tuple[str, ...]] | None = None
    """By measurement or metric, the tags that distinguish its channels: `{disk: [path]}` gives
    `disk.used[path:/var]`. If absent, every tag except the device's."""
    max_bytes: ByteSize = Field("1MiB", gt=0)  # type: ignore[assignment]
    """Larger messages are rejected without being parsed."""
    registry: SchemaRegistryConfig = SchemaRegistryConfig()

    @property
    def device_fields(self) -> tuple[str, ...]:
        """The fields or columns whose values, joined by `/`, are the device id."""
        return (self.device,) if isinstance(self.device, str) else self.device or ()

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        for name in labels:
            if name in BUILTIN_MATCH_KEYS or not 0 < len(name) <= MAX_LABEL_BYTES:
                raise ValueError(
                    f"invalid label {name!r:.200}: expected 1 to {MAX_LABEL_BYTES} characters, "
                    "other than `device` and `topic`"
                )
        return tuple(dict.fromkeys(labels))

    @model_validator(mode="after")
    def _check_dependent_settings(self) -> Self:
        if self.format in ("json", "debezium", *_REGISTRY_FORMATS):
            if (self.channel is None) != (self.value is None):
                raise ValueError("`channel` and `value` must both be set, or neither")
            if self.device_parts and not self.channel:
                raise ValueError("`device_parts` requires `channel`, the field that it splits")
        if self.format in _REGISTRY_FORMATS and not self.registry.url:
            raise ValueError(f"format: {self.format} requires the registry's URL in `registry.url`")
        return self
