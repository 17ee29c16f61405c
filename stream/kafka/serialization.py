"""MessagePack encoding of column batches, for the routed and rows topics."""

from typing import Any

import msgspec
import numpy as np

from stream.batches.base import ColumnBatch
from stream.errors import UserError
from stream.migrations.base import StoredFormat


class _VersionHeader(msgspec.Struct):
    format: int = 1


class PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    #: A list for an object array of strings.
    data: bytes | list[str]


def pack_columns(batch: ColumnBatch) -> dict[str, PackedArray]:
    return {
        name: PackedArray(
            array.dtype.str,
            array.shape,
            array.tolist() if array.dtype == object else array.tobytes(),
        )
        for name, array in batch.get_columns().items()
    }


def unpack_columns(columns: dict[str, PackedArray]) -> dict[str, Any]:
    return {
        name: np.array(array.data, object)
        if isinstance(array.data, list)
        else np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
        for name, array in columns.items()
    }


def decode_message[Payload](
    data: bytes | None, payload_type: type[Payload], stored_format: StoredFormat[Any], topic: str
) -> Payload:
    """Return `data` as a `payload_type`, migrated to the current version of `stored_format`.

    Raises `UserError`, naming `topic`, if `data` is malformed or has an unsupported version.
    """
    data = data or b""
    try:
        version = msgspec.msgpack.decode(data, type=_VersionHeader).format
        if version == stored_format.version:
            return msgspec.msgpack.decode(data, type=payload_type)
        document = stored_format.migrate_document(
            msgspec.msgpack.decode(data), version, f"topic {topic}"
        )
        return msgspec.convert(document, payload_type)
    except msgspec.DecodeError:
        raise UserError(
            f"Topic {topic} contains messages that sensorcast did not write. Choose another `name`."
        ) from None
