"""Telegraf's JSON output: one metric, or a batch of them."""

from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from stream.sources.messages.formats.json import JsonFormat

#: The years 2015 and 2100. They are less than a factor of ten apart, so only one unit fits.
_MIN_SECONDS, _MAX_SECONDS = 1_420_070_400, 4_102_444_800


class TelegrafFormat(JsonFormat):
    field_presets: ClassVar = {
        "records": "metrics",
        "time": "timestamp",
        "measurement": "name",
        "tags": "tags",
        "fields": "fields",
    }

    @staticmethod
    def normalize_times(raw_times: list[Any]) -> list[Any]:
        """Convert from any `json_timestamp_units`, which is a power of ten such as `10ms`."""
        with suppress(OverflowError), np.errstate(all="ignore"):
            counts = np.array([raw if type(raw) is int else 0 for raw in raw_times], np.float64)
            exponents = np.floor(np.log10(counts / _MIN_SECONDS))
            seconds = counts / 10**exponents
            needs_scaling = (exponents >= -1) & (exponents % 3 != 0) & (seconds < _MAX_SECONDS)
            if needs_scaling.any():
                return np.where(needs_scaling, seconds, np.fromiter(raw_times, object)).tolist()
        return raw_times

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        return record.keys() >= {"name", "fields", "tags"}


FORMAT = TelegrafFormat
