"""The JSON of The Things Stack's application messages, of which uplinks have readings."""

from typing import Any, ClassVar, TypedDict

import msgspec

from stream.sources.messages.formats.base import MessageFormat
from stream.sources.messages.formats.json import parse_json


class _Uplink(TypedDict, total=False):
    f_port: Any
    decoded_payload: Any


class _Message(TypedDict):
    end_device_ids: Any
    received_at: Any
    uplink_message: _Uplink


#: Skips the radio metadata, which is most of an uplink.
_decode_uplink = msgspec.json.Decoder(_Message).decode


class ThingsStackFormat(MessageFormat):
    field_presets: ClassVar = {
        "time": "received_at",
        "device": "end_device_ids.device_id",
        "fields": "uplink_message.decoded_payload",
    }

    def parse_value(self, value: bytes) -> Any:
        """Return an uplink, or None for a join, a downlink event or an uplink of MAC commands."""
        try:
            message: Any = _decode_uplink(value)
        except ValueError, RecursionError:
            message = _unwrap_message(parse_json(value))
            if type(message) is not dict or "end_device_ids" not in message:
                return message
        uplink = message.get("uplink_message")
        has_payload = type(uplink) is dict and (uplink.get("f_port") or "decoded_payload" in uplink)
        return message if has_payload else None

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        return "end_device_ids" in _unwrap_message(record)


def _unwrap_message(document: Any) -> Any:
    """Return the message in a result of the storage integration, or in an event."""
    inner = document.get("result", document.get("data")) if type(document) is dict else None
    return inner if type(inner) is dict and "end_device_ids" in inner else document


FORMAT = ThingsStackFormat
