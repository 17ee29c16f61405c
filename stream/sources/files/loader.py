"""Loads a file as a `RawTable`. Compression and format are detected from content, not the name."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from stream.config.file import FileConfig
from stream.errors import UserError
from stream.sources.files.formats import FILE_FORMATS
from stream.sources.files.raw_table import RawTable, check_file_size

_DEFAULT_ENCODINGS = ["utf-8", "cp1252"]
_SUPPORTED_FORMATS = ", ".join(file_format.name for file_format in FILE_FORMATS)
_READ_ERRORS = (
    EOFError, OSError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error,
    zstd.ZstdError, UnicodeError, ValueError,
)  # fmt: skip
#: Binary formats are compressed themselves, and the two ratios would multiply.
_MAX_NESTED_COMPRESSION_RATIO = 50


def _open_zip_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
    if "xl/workbook.xml" in names:
        file.seek(0)
        return file
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise UserError(
            f"the file is a document, or a spreadsheet of another type. "
            f"Save it as one of: {_SUPPORTED_FORMATS}."
        )
    if len(names) != 1:
        raise UserError(f"the archive contains {len(names)} files. Extract it and specify one.")
    return archive.open(names[0])


#: By magic number.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"PK\x03\x04": _open_zip_member,
}


def load_raw_table(path: Path, file_config: FileConfig) -> RawTable:
    """Return the cells of the file at `path`, read with the first matching `FileFormat`."""
    try:
        stored_size = path.stat().st_size
        data = _read_decompressed_bytes(path, stored_size)
        for file_format in FILE_FORMATS:
            if not file_format.is_text and file_format.matches_content(data):
                check_file_size(len(data), stored_size, _MAX_NESTED_COMPRESSION_RATIO)
                return file_format.read_table(data, file_config)
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"the file is corrupt or truncated ({error})"
        raise UserError(f"{cause}.") from None
    data, encoding = _convert_to_utf8(data, file_config.encoding)
    file_format = next(item for item in FILE_FORMATS if item.is_text and item.matches_content(data))
    raw_table = file_format.read_table(data, file_config)
    raw_table.format_details["encoding"] = encoding
    if encoding == "cp1252" and not file_config.encoding:
        raw_table.notes.append("Read as Windows-1252. If names look wrong, set file.encoding.")
    return raw_table


def _read_decompressed_bytes(path: Path, stored_size: int) -> bytes:
    check_file_size(stored_size, stored_size)
    with path.open("rb") as file:
        prefix, buffer = file.peek(8), io.BytesIO()
        magic = next(filter(prefix.startswith, _DECOMPRESSORS), None)
        source = _DECOMPRESSORS[magic](file) if magic else file
        while chunk := source.read(2**20):
            buffer.write(chunk)
            # A pipe has no size.
            check_file_size(buffer.tell(), stored_size or buffer.tell())
    if not buffer.tell():
        raise UserError("the file is empty.")
    return buffer.getvalue()


def _convert_to_utf8(data: bytes, encoding: str | None) -> tuple[bytes, str]:
    """Return `data` as UTF-8 with LF line endings, and its original encoding."""
    encodings = [encoding] if encoding else _DEFAULT_ENCODINGS
    decoded = UnicodeDammit(data, user_encodings=encodings)
    actual_encoding = codecs.lookup(decoded.original_encoding or "ascii").name
    # The library's last resort is a statistical guess, which is unreliable on tables of numbers.
    is_guessed = actual_encoding not in encodings and not decoded.detector.sniffed_encoding
    if decoded.unicode_markup is None or decoded.contains_replacement_characters or is_guessed:
        raise UserError(
            f"the file is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            f"Set file.encoding, or save it as one of: {_SUPPORTED_FORMATS}."
        )
    text = decoded.unicode_markup.encode(errors="replace")
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), actual_encoding
