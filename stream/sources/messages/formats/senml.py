"""SenML packs in JSON (RFC 8428)."""

import re
from functools import lru_cache
from typing import Any, ClassVar

from stream.sources.messages.formats.base import TIME_OFFSET_FIELD, MessageFormat
from stream.sources.messages.formats.json import parse_json
from stream.sources.messages.validation import MAX_NAME_LENGTH, InvalidMessageError

#: Smaller times are relative to the time at which the pack was sent.
_MIN_ABSOLUTE_TIME = 2**28
#: Version 10, alone or with the secondary units feature of RFC 9100, and the earlier drafts.
_SUPPORTED_VERSIONS = (*range(11), 26)
_RECORD_LABELS = frozenset(("n", "u", "v", "vs", "vb", "vd", "s", "t", "ut"))
_BASE_LABELS = frozenset(("bn", "bt", "bu", "bv", "bs", "bver"))
_SEPARATORS = ":/._-"
#: A hardware address (RFC 9039), which names a device but no channel.
_DEVICE_URN = re.compile(r"urn:dev:(?:mac|ow):[0-9a-f]+", re.IGNORECASE)
#: An LwM2M resource, which names a channel but no device.
_RESOURCE_PATH = re.compile(r"/\d+(?:/\d+)+|\d+/\d+/\d+")
_QUALIFIED_NAME = re.compile(r"(urn:dev:(?:mac|ow):[0-9a-f]+|.+(?=[:/]))[:/._-](.+)", re.IGNORECASE)


class SenmlFormat(MessageFormat):
    field_presets: ClassVar = {"time": "time", "device": "device", "fields": "values"}
    has_partial_records = True

    def parse_value(self, value: bytes) -> Any:
        """Return a record for each run of the pack's values with one device and time."""
        pack = parse_json(value)
        if type(pack) is not list:
            pack = [pack]
        try:
            return _resolve_pack(pack) or None
        except TypeError, AttributeError, OverflowError:
            raise InvalidMessageError(
                "malformed", "invalid SenML: a record is not an object, or a field has a wrong type"
            ) from None

    @staticmethod
    def matches_record(record: dict[str, Any]) -> bool:
        has_name, has_value = record.keys() & {"n", "bn"}, record.keys() & {"v", "vb", "s"}
        is_senml = "bn" in record or record.keys() <= _RECORD_LABELS | _BASE_LABELS
        # The generic JSON format reads records whose times are strings.
        return bool(has_name and has_value and is_senml) and type(record.get("t")) is not str


def _resolve_pack(pack: list[Any]) -> list[dict[str, Any]]:
    """Apply each base field to its record and the following ones, and group the values."""
    records: list[dict[str, Any]] = []
    base_name, base_unit, base_time, base_value, base_sum = "", "", 0, 0, 0
    values: dict[str, Any] = {}
    last_device = last_time = None
    for item in pack:
        get = item.get
        if not _RECORD_LABELS.issuperset(item):
            _check_extensions(item)
            base_name, base_unit = get("bn", base_name), get("bu", base_unit)
            base_time, base_value = get("bt", base_time), get("bv", base_value)
            base_sum = get("bs", base_sum)
        if "v" in item:
            value = item["v"]
            if base_value and value is not None:
                value += base_value
        elif "s" in item:
            value = item["s"] + base_sum
        elif (value := get("vb", get("vs"))) is None:
            continue
        name, time = get("n", ""), base_time + get("t", 0)
        if len(base_name) + len(name) > 2 * MAX_NAME_LENGTH:
            raise InvalidMessageError("bad_device", "a SenML name exceeds the maximum length")
        device, channel = _split_name(base_name, name)
        channel = channel or str(get("u", base_unit))[:MAX_NAME_LENGTH] or "value"
        if device != last_device or time != last_time or channel in values:
            last_device, last_time, values = device, time, {}
            time_field = "time" if time >= _MIN_ABSOLUTE_TIME else TIME_OFFSET_FIELD
            records.append({"device": device or None, time_field: time, "values": values})
        values[channel] = value
    return records


def _check_extensions(item: dict[str, Any]) -> None:
    """Reject a pack that requires a version or a field that is not implemented."""
    if item.get("bver", 10) not in _SUPPORTED_VERSIONS:
        raise InvalidMessageError("malformed", "the SenML version in `bver` is not supported")
    for label in item.keys() - _RECORD_LABELS - _BASE_LABELS:
        if label.endswith("_"):
            detail = f"the mandatory SenML field {label[:40]!r} is not supported"
            raise InvalidMessageError("malformed", detail)


@lru_cache(2**15)
def _split_name(base_name: str, name: str) -> tuple[str, str]:
    """Return the device and the channel. Either is empty if the names do not contain it."""
    full_name = base_name + name
    if _RESOURCE_PATH.fullmatch(full_name):
        return "", full_name
    if base_name and (name or base_name[-1] in _SEPARATORS):
        return base_name.rstrip(_SEPARATORS), name.lstrip(_SEPARATORS)
    if _DEVICE_URN.fullmatch(full_name):
        return full_name, ""
    if match := _QUALIFIED_NAME.fullmatch(full_name):
        return match[1], match[2]
    return base_name, name


FORMAT = SenmlFormat
