"""The JSON of prometheus-kafka-adapter: one sample per message."""

from typing import Any, ClassVar

from stream.sources.messages.formats.json import JsonFormat


class PrometheusFormat(JsonFormat):
    field_presets: ClassVar = {
        "time": "timestamp",
        "device": "labels.instance",
        "channel": "name",
        "value": "value",
        "tags": "labels",
    }

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        return record.keys() >= {"name", "value", "labels"}


FORMAT = PrometheusFormat
