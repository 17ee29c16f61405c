"""Excel workbooks. A sheet is converted to delimited text, so the rules for CSV apply to it."""

import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from stream.config.file import FileConfig
from stream.errors import UserError
from stream.sources.files.formats.base import FileFormat
from stream.sources.files.formats.csv import read_csv
from stream.sources.files.header_detection import decode_sample, has_dated_lines
from stream.sources.files.raw_table import RawTable, check_file_size, find_matching_name
from stream.sources.text_formatting import format_names, quote_value

_CONVERTER_PATH = Path(__file__).with_name("xlsx_converter.py")
#: The converter's memory limit is the sum of a constant and a multiple of the workbook's XML.
_BASE_MEMORY_BYTES, _MEMORY_PER_XML_BYTE = 2**28, 12


def is_workbook(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04") and b"xl/workbook.xml" in data


def _read_xlsx(data: bytes, file_config: FileConfig) -> RawTable:
    sheets = _convert_sheets(data, file_config.decimal or ".")
    name = _select_sheet(sheets, file_config.sheet)
    raw_table = read_csv(sheets[name], file_config.model_copy(update={"separator": "\t"}))
    raw_table.format_details = {"format": "xlsx", "sheet": name}
    if others := [other for other in sheets if other != name]:
        raw_table.notes.append(f"Read sheet {quote_value(name)}, not {format_names(others)}.")
    return raw_table


def _convert_sheets(data: bytes, decimal_mark: str) -> dict[str, bytes]:
    """Return each non-empty sheet as tab-separated text.

    calamine allocates a sheet's whole bounding box and copies each shared string, so a small file
    can exhaust memory, which aborts the process. It therefore runs in a child with a memory limit.
    """
    xml_size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    check_file_size(xml_size, len(data))
    memory_limit = _BASE_MEMORY_BYTES + _MEMORY_PER_XML_BYTE * xml_size
    command = [sys.executable, "-P", str(_CONVERTER_PATH), str(memory_limit), decimal_mark]
    result = subprocess.run(command, input=data, capture_output=True, check=False)
    if result.returncode < 0 or re.search(b"MemoryError|Cell limit", result.stderr):
        raise UserError(
            f"the workbook exceeds the memory limit for its size, {memory_limit >> 20:,} MiB. "
            "Delete any cells far outside the table, or save the sheet as CSV."
        )
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"the workbook is corrupt or truncated ({cause[:200]}).")
    index, _, content = result.stdout.partition(b"\n")
    stream = io.BytesIO(content)
    return {name: stream.read(size) for name, size in json.loads(index).items()}


def _select_sheet(sheets: dict[str, bytes], configured_name: str | None) -> str:
    """Return the configured sheet, or else the only one with readings."""
    if not sheets:
        raise UserError("the workbook is empty.")
    if configured_name:
        names = list(filter(None, [find_matching_name(configured_name, list(sheets))]))
    else:
        names = [
            name for name, text in sheets.items() if has_dated_lines(decode_sample(text), "\t")
        ] or list(sheets)
    if len(names) != 1:
        raise UserError(
            f"the workbook has the sheets {format_names(names or sheets)}. "
            "Set file.sheet to the one to read."
        )
    return names[0]


FORMAT = FileFormat("xlsx", is_text=False, matches_content=is_workbook, read_table=_read_xlsx)
