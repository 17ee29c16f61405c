"""Influx line protocol, with one record for each line of a message."""

import re
from typing import Any, ClassVar

from line_protocol_parser import LineFormatError, parse_line

from stream.sources.messages.formats.base import MessageFormat
from stream.sources.messages.validation import InvalidMessageError

#: A quoted value may contain line breaks.
_LINE = re.compile(rb'(?:="(?:[^\\"]|\\.)*+"|[^\n])++', re.DOTALL)
#: The protocol does not allow these values, but producers write them.
_NONFINITE_VALUE = re.compile(
    rb"=([-+]?(?:nan|inf|infinity|[0-9.]++e\+?[3-9][0-9]{2}))(?=[ ,]|\Z)", re.IGNORECASE
)


class InfluxFormat(MessageFormat):
    field_presets: ClassVar = {
        "time": "time",
        "measurement": "measurement",
        "tags": "tags",
        "fields": "fields",
    }
    encoding = "influx"
    has_reversed_fields = True

    def parse_value(self, value: bytes) -> list[Any]:
        """Return a record for each point, and an `InvalidMessageError` for each invalid line."""
        records = []
        for line in _LINE.findall(value) if b'"' in value else value.split(b"\n"):
            try:
                record = parse_line(line)
            except LineFormatError, ValueError:
                record = _parse_with_nonfinite_values(line)
            if record:
                records.append(record)
        return records


def _parse_with_nonfinite_values(line: bytes) -> dict[str, Any] | InvalidMessageError | None:
    """Parse `line` with non-finite values quoted, so that only those fields are masked."""
    try:
        return parse_line(_NONFINITE_VALUE.sub(rb'="\1"', line)) if line.strip() else None
    except LineFormatError as error:
        return InvalidMessageError("malformed", f"invalid line protocol: {error}")
    except ValueError:
        return InvalidMessageError("malformed", "invalid line protocol: the line is not UTF-8")


FORMAT = InfluxFormat
