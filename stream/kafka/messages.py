"""The message that a transaction writes, and the functions that size messages."""

from collections.abc import Callable
from typing import Any, NamedTuple

#: Reserved in each message for its key and its header.
_RESERVED_BYTES = 2048


class Message(NamedTuple):
    """A record to produce. A `value` of None is a tombstone."""

    topic: str
    partition: int
    key: bytes | None
    value: bytes | None


def split_chunks(data: bytes, max_bytes: int) -> list[bytes]:
    """Return `data` as one or more chunks, each of which fits a message of `max_bytes`."""
    chunk_size = max_bytes - _RESERVED_BYTES
    return [data[start : start + chunk_size] for start in range(0, len(data) or 1, chunk_size)]


def encode_in_parts(batch: Any, encode: Callable[[Any], bytes], max_bytes: int) -> list[bytes]:
    """Return encoded slices of `batch`, halving it until each is at most `max_bytes` long."""
    data = encode(batch)
    if len(data) <= max_bytes:
        return [data]
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [part for half in halves for part in encode_in_parts(half, encode, max_bytes)]
