"""Reads and writes the bytes of model files, for one version or for several groups."""

import json
from pathlib import Path
from typing import Any

from stream.errors import UserError

_MAX_FILE_BYTES = 2**30


def read_model_file(path: str | Path) -> bytes:
    try:
        if Path(path).stat().st_size > _MAX_FILE_BYTES:
            raise UserError(f"Invalid model in {path}: the file exceeds the limit of 1 GiB.")
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the model file {path}: {error.strerror}.") from None


def write_model_file(path: str | Path, data: bytes) -> None:
    """Replace the file atomically, so that a crash leaves either the old model or the new."""
    temporary_path = Path(f"{path}.partial")
    try:
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write the model file {path}: {error.strerror}.") from None


def read_safetensors_metadata(data: bytes) -> dict[str, Any]:
    """Return the metadata of safetensors `data`, or nothing if its header is invalid."""
    try:
        return dict(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"])
    except KeyError, TypeError, ValueError, RecursionError:
        return {}
