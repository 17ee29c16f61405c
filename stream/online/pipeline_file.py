"""The file of `OnlinePipeline.save`: a checksum and MessagePack. Nothing in it is executed."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream.errors import UserError
from stream.migrations.online_state import ONLINE_STATE

_ARRAY_CODE, _CHECKSUM_BYTES = 1, 32


def _encode_array(array: Any) -> Any:
    data = array.tolist() if array.dtype == object else array.tobytes()
    return msgspec.msgpack.Ext(
        _ARRAY_CODE, msgspec.msgpack.encode([array.dtype.str, array.shape, data])
    )


def _decode_array(_code: int, payload: memoryview) -> Any:
    dtype, shape, data = msgspec.msgpack.decode(payload)
    if isinstance(data, list):
        return np.array(data, object)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def write_pipeline_file(path: Path, document: dict[str, Any]) -> None:
    """Replace `path` atomically with `document`, which may contain arrays."""
    data = msgspec.msgpack.encode(
        document | {"format": ONLINE_STATE.version}, enc_hook=_encode_array
    )
    temporary_path = Path(f"{path}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(hashlib.sha256(data).digest() + data)
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write the pipeline file {path}: {error.strerror}.") from None


def read_pipeline_file(path: Path) -> dict[str, Any]:
    """Return the document in `path`, migrated to the current format."""
    try:
        content = memoryview(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the pipeline file {path}: {error.strerror}.") from None
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != hashlib.sha256(data).digest():
        raise UserError(f"{path} is corrupt, or was not written by OnlinePipeline.save.")
    document = msgspec.msgpack.decode(data, ext_hook=_decode_array)
    return ONLINE_STATE.migrate_document(document, document["format"], str(path))
