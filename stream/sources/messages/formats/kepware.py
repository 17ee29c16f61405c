"""The JSON of Kepware's IoT Gateway: an array of tag values with dotted ids."""

from typing import Any, ClassVar

from stream.sources.messages.field_extraction import to_name
from stream.sources.messages.formats.json import JsonFormat


class KepwareFormat(JsonFormat):
    field_presets: ClassVar = {
        "records": "values",
        "time": "t",
        "channel": "id",
        "value": "v",
        "quality": "q",
        "device_parts": 2,
    }

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        return record.keys() >= {"id", "v", "t"} and "." in to_name(record["id"])


FORMAT = KepwareFormat
