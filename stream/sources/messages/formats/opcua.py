"""OPC UA PubSub's JSON mapping (OPC 10000-14, 7.2.5), in the encodings of 1.04 and 1.05."""

from typing import Any, ClassVar

from stream.sources.messages.field_extraction import to_name
from stream.sources.messages.formats.base import MessageFormat
from stream.sources.messages.formats.json import parse_json
from stream.sources.messages.validation import InvalidMessageError

#: The top two bits of a StatusCode.
_GOOD, _UNCERTAIN, _BAD = 0, 1, 2
_STATUS_CODE_TYPE = 19
_NULL_TIME = "0001-01-01T00:00:00Z"
_DATA_VALUE_FIELDS = frozenset(
    ("Value", "UaType", "Status", "StatusCode", "SourceTimestamp", "ServerTimestamp")
)
_DATA_SET_FIELDS = frozenset(("Payload", "DataSetWriterId", "DataSetWriterName", "MessageType"))
_ID_FIELDS = ("PublisherId", "WriterGroupName", "DataSetWriterId", "DataSetWriterName")
_DATA_TYPES = ("ua-data", "ua-keyframe", "ua-deltaframe", "ua-event")


class OpcUaFormat(MessageFormat):
    field_presets: ClassVar = {"time": "time", "device": "device", "fields": "values"}
    has_partial_records = True

    def parse_value(self, value: bytes) -> Any:
        """Return a record for each data set and source time, or None for a control message."""
        document, records = parse_json(value), list[Any]()
        for network_message in document if type(document) is list else (document,):
            is_object = type(network_message) is dict
            data_sets = network_message.get("Messages", network_message) if is_object else None
            for data_set in data_sets if type(data_sets) is list else (data_sets,):
                if type(data_set) is not dict:
                    detail = "an OPC UA DataSetMessage must be an object"
                    records.append(InvalidMessageError("malformed", detail))
                elif data_set.get("MessageType", "ua-data") in _DATA_TYPES:
                    records += _convert_data_set(data_set, network_message)
        return records or None

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        return (
            to_name(record.get("MessageType")).startswith("ua-")
            or ("Payload" in record and not record.keys().isdisjoint(_ID_FIELDS))
            or (bool(record) and all(map(_is_timestamped_value, record.values())))
        )


def _is_timestamped_value(field: Any) -> bool:
    return type(field) is dict and ("SourceTimestamp" in field or "ServerTimestamp" in field)


def _convert_data_set(data_set: dict[str, Any], header: dict[str, Any]) -> list[dict[str, Any]]:
    # The DataSetMessage header is optional.
    if _DATA_SET_FIELDS.isdisjoint(data_set):
        data_set = {"Payload": data_set}
    if type(payload := data_set.get("Payload")) is not dict:
        return []
    severity = _get_severity(data_set.get("Status"))
    values_by_time: dict[str | None, dict[str, Any]] = {}
    for name, value in payload.items():
        time, is_good = None, severity == _GOOD
        if type(value) is dict:
            if not _DATA_VALUE_FIELDS.isdisjoint(value):
                time = value.get("SourceTimestamp")
                if time is None or time == _NULL_TIME:
                    time = value.get("ServerTimestamp")
                status = value.get("Status") or value.get("StatusCode")
                # A data set is uncertain if any value is bad, and each DataValue says which.
                is_good = severity < _BAD and (not status or _get_severity(status) == _GOOD)
                is_good = is_good and value.get("UaType") != _STATUS_CODE_TYPE
                value = value.get("Value")
            if type(value) is dict:
                value = _unwrap_variant(value)
        if type(time) is not str or time == _NULL_TIME:
            time = None
        if (values := values_by_time.get(time)) is None:
            values = values_by_time[time] = {}
        values[name] = value if is_good else None
    if len(values_by_time) > 1 and data_set.get("MessageType") == "ua-keyframe":
        # A key frame repeats unchanged values with their old times, at which they would be late.
        merged = {name: v for values in values_by_time.values() for name, v in values.items()}
        values_by_time = {max(filter(None, values_by_time)): merged}
    ids = {name: data_set.get(name, header.get(name)) for name in _ID_FIELDS}
    ids["device"] = _get_device(ids)
    return [
        {**ids, "time": time or data_set.get("Timestamp"), "values": values}
        for time, values in values_by_time.items()
    ]


def _get_device(ids: dict[str, Any]) -> str | None:
    """Return the writer's name. A writer's number is unique only within its publisher."""
    writer = to_name(ids["DataSetWriterName"] or ids["DataSetWriterId"])
    if writer and not writer.isdigit():
        return writer
    return "/".join(filter(None, (to_name(ids["PublisherId"]), writer))) or None


def _unwrap_variant(variant: dict[str, Any]) -> Any:
    """Return the value of a Variant, None for a StatusCode in its place, or a structure."""
    if variant.get("Type") == _STATUS_CODE_TYPE or variant.keys() <= {"Code", "Symbol"}:
        return None
    return variant.get("Body", variant)


def _get_severity(status: Any) -> int:
    """Return the severity of a StatusCode: a number, a symbol, or an object with either."""
    if type(status) is dict:
        status = status.get("Code", status.get("Symbol"))
    if not status:
        return _GOOD
    if type(status) is int:
        return status >> 30 & 3
    symbol = to_name(status)
    return _GOOD if symbol.startswith("Good") else _UNCERTAIN if symbol.startswith("Unc") else _BAD


FORMAT = OpcUaFormat
