"""Reads the records of a compressed batch as a stream, in bounded memory."""

import gzip
import hashlib
import io
from collections.abc import Iterator
from typing import NamedTuple

import lz4.frame
import zstandard
from kafka import codec, errors

from stream.batches.truncated_value import TruncatedValue

_CHUNK_BYTES = 2**16
_MAX_VARINT_BYTES = 10
#: The codec ids of the record batch format.
_GZIP, _SNAPPY, _LZ4, _ZSTD = 1, 2, 3, 4

type _Stream = io.Reader[bytes]


class StreamedRecord(NamedTuple):
    """A record without its headers. The deltas are relative to the start of the batch."""

    size: int
    timestamp_delta: int
    offset_delta: int
    key: bytes | None
    value: bytes | None


def open_decompressor(codec_id: int, payload: memoryview) -> _Stream:
    """Return the decompressed stream of `payload`. Its reads are short only at the end."""
    if codec_id == _ZSTD:
        return zstandard.ZstdDecompressor().stream_reader(payload, read_across_frames=True)
    if codec_id == _LZ4:
        return lz4.frame.LZ4FrameFile(io.BytesIO(payload))
    if codec_id == _GZIP:
        return gzip.GzipFile(fileobj=io.BytesIO(payload))
    if codec_id == _SNAPPY:
        # A raw Snappy block cannot be streamed, but the format limits its ratio to 22.
        return io.BytesIO(codec.snappy_decode(payload))
    raise errors.UnsupportedCodecError(f"Unknown compression codec {codec_id}")


def read_records(stream: _Stream, record_count: int, max_bytes: int) -> Iterator[StreamedRecord]:
    """Yield the records in `stream`. A key or value of more than `max_bytes` is truncated."""
    for _ in range(record_count):
        size = _read_varint(stream)
        _read_varint(stream)  # The attributes, which are unused.
        timestamp_delta, offset_delta = _read_varint(stream), _read_varint(stream)
        key, value = _read_field(stream, max_bytes), _read_field(stream, max_bytes)
        for _ in range(2 * _read_varint(stream)):
            _read_field(stream, _CHUNK_BYTES)
        # Slicing converts a truncated key to plain bytes.
        yield StreamedRecord(size, timestamp_delta, offset_delta, key and key[:max_bytes], value)


def _read_field(stream: _Stream, max_bytes: int) -> bytes | None:
    size = _read_varint(stream)
    if size <= max_bytes:
        return _read_exactly(stream, size) if size >= 0 else None
    prefix = _read_exactly(stream, _CHUNK_BYTES)
    digest = hashlib.sha256(prefix)
    for position in range(_CHUNK_BYTES, size, _CHUNK_BYTES):
        digest.update(_read_exactly(stream, min(size - position, _CHUNK_BYTES)))
    value = TruncatedValue(prefix)
    value.size, value.sha256 = size, digest.hexdigest()
    return value


def _read_varint(stream: _Stream) -> int:
    """Read a zigzag-encoded variable-length integer."""
    number = 0
    for index in range(_MAX_VARINT_BYTES):
        (byte,) = _read_exactly(stream, 1)
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return (number >> 1) ^ -(number & 1)
    raise errors.CorruptRecordError(f"A varint is longer than {_MAX_VARINT_BYTES} bytes")


def _read_exactly(stream: _Stream, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise errors.CorruptRecordError("A compressed batch ends within a record")
    return data
