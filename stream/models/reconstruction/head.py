"""A trained reconstruction head: its parameters, and the devices that it was trained on."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stream.batches.base import IntArray
from stream.models.reconstruction.inference import HeadArrays, HeadBuffers

_ARRAY_PREFIX = "reconstruction_head."


def hash_names(names: Iterable[str]) -> IntArray:
    """Return a 63-bit hash of each name. Model files hold these and no names."""
    digests = (
        hashlib.blake2b(name.encode(errors="replace"), digest_size=8).digest() for name in names
    )
    return np.array([int.from_bytes(digest) >> 1 for digest in digests], np.int64)


def _get_shapes(channel_count: int, width: int, device_count: int) -> dict[str, tuple[int, ...]]:
    by_channel, by_device = (channel_count, width), (device_count + 1, channel_count)
    return {
        "value_weights": by_channel,
        "mask_weights": by_channel,
        "device_biases": (device_count + 1, width),
        "hidden_weights": (width, width),
        "hidden_bias": (width,),
        "output_weights": by_channel,
        "output_bias": (channel_count,),
        "spread_weights": by_channel,
        "spread_bias": (channel_count,),
        "centers": by_device,
        "scales": by_device,
    }


def _get_dtype(name: str) -> type[np.floating[Any]]:
    return np.float64 if name in ("centers", "scales") else np.float32


@dataclass(frozen=True, eq=False)
class ReconstructionHead:
    arrays: HeadArrays
    #: Entry `i + 1` of the arrays belongs to the device with hash `device_hashes[i]`.
    device_hashes: IntArray
    #: The number of rows from which its training sample was drawn.
    row_count: int

    @classmethod
    def create_empty(cls) -> Self:
        """Return a head of no channels, which gives kernels the types of a trained one."""
        arrays = {
            name: np.zeros(shape, _get_dtype(name)) for name, shape in _get_shapes(0, 0, 0).items()
        }
        return cls(HeadArrays(**arrays), np.zeros(0, np.int64), 0)

    @cached_property
    def content_hash(self) -> int:
        """A positive number that identifies the parameters, or 0 for an empty head."""
        digest = hashlib.blake2b(b"".join(array.tobytes() for array in self.arrays), digest_size=7)
        return int.from_bytes(digest.digest()) + 1 if self.row_count else 0

    def find_device_indices(self, device_hashes: IntArray) -> IntArray:
        """Return each device's entry in the arrays, which is 0 if it was not trained on."""
        is_match = device_hashes[:, None] == self.device_hashes
        return is_match @ np.arange(1, len(self.device_hashes) + 1)

    def create_buffers(self) -> HeadBuffers:
        channel_count, width = self.arrays.value_weights.shape
        return HeadBuffers(
            *np.zeros((3, channel_count), np.float32), *np.zeros((2, width), np.float32)
        )

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        row_count = np.array([self.row_count], np.int64)
        arrays = self.arrays._asdict() | {
            "device_hashes": self.device_hashes,
            "row_count": row_count,
        }
        return {_ARRAY_PREFIX + name: array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], channel_count: int) -> Self | None:
        """Return the head among `arrays`, if any. Raise `ValueError` or `KeyError` if invalid."""
        arrays = {
            name.removeprefix(_ARRAY_PREFIX): array
            for name, array in arrays.items()
            if name.startswith(_ARRAY_PREFIX)
        }
        if not arrays:
            return None
        device_hashes = arrays["device_hashes"].astype(np.int64).ravel()
        shapes = _get_shapes(channel_count, arrays["hidden_bias"].size, len(device_hashes))
        parameters = {
            name: arrays[name].astype(_get_dtype(name)).reshape(shape)
            for name, shape in shapes.items()
        }
        if not all(np.isfinite(array).all() for array in parameters.values()):
            raise ValueError("The reconstruction head has non-finite parameters.")
        return cls(HeadArrays(**parameters), device_hashes, int(arrays["row_count"].item()))
