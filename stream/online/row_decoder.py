"""Converts dicts and data frames to readings, through the decoder of Kafka messages."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from stream.batches.group_channels import GroupChannels
from stream.batches.readings import Readings
from stream.config import Config
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.files.formats.dataframe import convert_to_polars
from stream.sources.messages import MessageDecoder
from stream.sources.text_formatting import format_names

_DEFAULT_DEVICE = "device"


def _encode_scalar(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[ms]"))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise UserError(f"Invalid reading: cannot read a value of type {type(value).__name__}.")


class RowDecoder:
    """A row has a time, a device unless there is only one, and a value for any of the channels."""

    def __init__(self, config: Config) -> None:
        self._config, self._encoder = config, msgspec.json.Encoder(enc_hook=_encode_scalar)
        self._channels = GroupChannels(config)
        self._has_device_field = False
        self._get_decoder = lru_cache(maxsize=64)(self._create_decoder)

    def decode_rows(self, data: Any) -> tuple[dict[str | None, Readings], dict[str, int]]:
        """Return the readings by group, without missing values, and counts of unmatched ones.

        `data` is a dict, a list of dicts or a frame.
        Raises `UserError` if a row has no valid time or device, or none of the channels.
        """
        rows = [data] if isinstance(data, Mapping) else data
        if not isinstance(rows, Sequence) or isinstance(rows, str):
            rows = convert_to_polars(rows).to_dicts()
        if not all(isinstance(row, Mapping) for row in rows):
            raise UserError("Invalid readings: expected a dict, a list of dicts or a data frame.")
        if not rows:
            return {}, {}
        decoder = self._get_decoder(tuple(dict.fromkeys(str(key) for row in rows for key in row)))
        messages: list[bytes | None] = [self._encoder.encode(row) for row in rows]
        default_topic = self._config.input.topics[0] if len(self._config.input.topics) == 1 else ""
        topics = [str(row.get("topic", default_topic)) for row in rows]
        readings, statistics = decoder.decode(
            messages, [None] * len(rows), [-1] * len(rows), topics
        )
        if statistics.rejections:
            index, reason, detail, _ = min(statistics.rejections)
            raise UserError(f"Invalid row {index} ({reason}): {detail}. No row was processed.")
        unmatched_counts = {"no_group": statistics.reading_counts["no_group"]}
        return self._channels.split_readings(readings[~np.isnan(readings.value)]), unmatched_counts

    def _create_decoder(self, keys: tuple[str, ...]) -> MessageDecoder:
        """Use the configured time and device fields if a row has them, else conventional ones."""
        settings, channels = self._config.input, {name for _, name in self._channels.keys}
        names = [name for name in keys if name not in channels]
        time = (
            settings.time
            if settings.time in names
            else field_names.find_path(names, field_names.TIME)
        )
        if not time:
            raise UserError(f"No time among the fields {format_names(names)}. Set input.time.")
        device: Any = settings.device
        if not device or not set(settings.device_fields).issubset(names):
            device = field_names.find_path(names, field_names.LIKELY_DEVICE)
        if not device and self._has_device_field:
            raise UserError(f"No device among the fields {format_names(names)}, unlike before.")
        self._has_device_field = bool(device)
        layout = {"time": time, "device": device}
        if not device:
            layout["default_device"] = settings.default_device or _DEFAULT_DEVICE
        kept_keys = {"time_unit", "time_format", "ignore", "quality", "labels"}
        if settings.channel in names:
            kept_keys |= {"channel", "value", "device_parts"}
        input_config = type(settings)(**settings.model_dump(include=kept_keys), **layout)
        return MessageDecoder(self._config.model_copy(update={"input": input_config}))
