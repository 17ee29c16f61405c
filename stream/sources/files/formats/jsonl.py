"""JSON Lines, or one JSON array of objects."""

import io
import re
from collections.abc import Mapping
from typing import Any

import msgspec
import polars as pl

from stream.config.file import FileConfig
from stream.errors import UserError
from stream.sources.files.formats.base import FileFormat
from stream.sources.files.formats.dataframe import flatten_structs
from stream.sources.files.raw_table import MAX_LINE_BYTES, RawTable, check_table_shape
from stream.sources.messages.validation import MAX_NESTING_DEPTH

#: Maps each field name to its nested fields, which are empty for a leaf.
_FieldTree = dict[str, "_FieldTree"]

_JSON_START = re.compile(rb'\A\s*(?:\[\s*)?\{\s*["}]|^\{".*\}\n\{"', re.MULTILINE)
_CHUNK_BYTES = 2**16
#: Python's `json` writes these values, although JSON does not allow them.
_NONFINITE_VALUE = re.compile(rb'":\s*(?:NaN|-?Infinity|-?1e999)(?=\s*[,}])')


def _read_json_lines(data: bytes, _file_config: FileConfig) -> RawTable:
    data = _NONFINITE_VALUE.sub(b'":null', data)
    if re.match(rb"\s*\[", data):
        data = _convert_array_to_lines(data)
    try:
        frame = pl.read_ndjson(data, schema=_build_string_schema(_collect_fields(data)))
    except pl.exceptions.PolarsError:
        raise UserError(_describe_first_error(data)) from None
    return RawTable(flatten_structs(frame), format_details={"format": "json lines"})


def _convert_array_to_lines(data: bytes) -> bytes:
    try:
        return b"\n".join(msgspec.json.decode(data.replace(b"\n", b" "), type=list[msgspec.Raw]))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"the file is not a valid JSON array of objects ({error}).") from None


def _collect_fields(data: bytes) -> _FieldTree:
    """Return the fields of all lines.

    The scan is chunked, since each line may add keys and polars' time is quadratic in their count.
    """
    fields: _FieldTree = {}
    line_count, field_count, start = min(data.count(b"\n"), data.count(b"{")), 0, 0
    while start < len(data):
        end = data.find(b"\n", start + _CHUNK_BYTES) + 1 or len(data)
        if end - start > _CHUNK_BYTES + MAX_LINE_BYTES:
            raise UserError("a line exceeds the limit of 1 MiB. Write one row per line.")
        if (chunk := data[start:end]).strip():
            field_count += _merge_schema(
                fields, pl.scan_ndjson(chunk, infer_schema_length=None).collect_schema()
            )
            check_table_shape(line_count, field_count, len(data))
        start = end
    return fields


def _merge_schema(fields: _FieldTree, schema: Mapping[str, Any], depth: int = 1) -> int:
    """Add the fields of `schema` to `fields`, and return how many are new."""
    if depth > MAX_NESTING_DEPTH:
        raise UserError(f"objects are nested deeper than the limit of {MAX_NESTING_DEPTH} levels.")
    new_count = len(schema.keys() - fields.keys())
    for name, dtype in schema.items():
        children = fields.setdefault(name, {})
        if dtype == pl.Struct:
            new_count += _merge_schema(children, dtype.to_schema(), depth + 1)
    return new_count


def _build_string_schema(fields: _FieldTree) -> dict[str, Any]:
    """Return a schema with string leaves, as in CSV, since a field may mix 1, true and "n/a"."""
    return {
        name: pl.Struct(_build_string_schema(children)) if children else pl.String
        for name, children in fields.items()
    }


def _describe_first_error(data: bytes) -> str:
    """Return an error message with a line number, which polars' messages lack."""
    for line_number, line in enumerate(io.BytesIO(data), 1):
        try:
            msgspec.json.decode(line.strip() or b"{}", type=dict)
        except (msgspec.DecodeError, RecursionError) as error:
            return f"line {line_number} is not one JSON object ({error}). Fix or remove it."
    return (
        "a field is an object on some lines and a scalar on others, or is nested too deeply. "
        "Use the same structure on all lines."
    )


FORMAT = FileFormat(
    "JSON Lines",
    is_text=True,
    matches_content=lambda data: _JSON_START.search(data[:4096]) is not None,
    read_table=_read_json_lines,
)
