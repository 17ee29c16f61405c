"""Keeps a sample of normal rows, and retrains the reconstruction head as the sample grows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.batches.channel_schema import ChannelSchema
from stream.batches.training import TrainingRows
from stream.config import Config
from stream.models.reconstruction.head import ReconstructionHead, hash_names
from stream.models.reconstruction.training import train_head

#: The sample holds at most this many rows and values, of the devices with the lowest name hashes.
_MAX_ROW_COUNT, _MAX_VALUE_COUNT, _MAX_DEVICE_COUNT = 8192, 2**20, 32
#: A row's chance to stay in the sample falls by a factor of e over this many later rows.
_MEMORY_ROW_COUNT = 100_000
#: The first head needs this many rows, and a device needs this many to have units of its own.
_MIN_ROW_COUNT, _MIN_DEVICE_ROW_COUNT = 200, 50
#: The head is retrained after as many new rows as it was trained on, within these limits.
_MIN_RETRAIN_ROW_COUNT, _MAX_RETRAIN_ROW_COUNT = 1000, 50_000
_ARRAY_PREFIX = "head_sample."


class HeadLearner:
    """Call `add_rows` with new rows, and `train_if_due` to update `head`."""

    def __init__(self, config: Config, head: ReconstructionHead | None) -> None:
        self.head, self._config = head, config
        #: A circular channel has no mean and scale, so the head treats it as absent.
        self._is_circular = ChannelSchema.from_config(config).is_circular
        self._channel_hashes = hash_names(config.channel_names)
        self._capacity = min(_MAX_ROW_COUNT, _MAX_VALUE_COUNT // len(self._is_circular))
        #: By row. The rows with the highest priorities stay.
        self._sample: dict[str, NDArray[Any]] = {
            "values": np.empty((0, len(self._is_circular))),
            "device_hashes": np.empty(0, np.int64),
            "priorities": np.empty(0),
        }
        self._pending: list[dict[str, NDArray[Any]]] = []
        self._followed_hashes = np.empty(0, np.int64)
        #: The rows ever offered to the sample, and their number at the last training.
        self._row_count = self._trained_row_count = self._pending_row_count = 0

    def add_rows(self, rows: TrainingRows) -> None:
        """Offer the learnable rows that have at least two values to the sample."""
        values = np.where(self._is_circular, np.nan, rows.values)
        is_usable = rows.learnable & (np.isfinite(values).sum(axis=1) >= 2)
        if not is_usable.any():
            return
        indices: dict[str, int] = {}
        devices = [
            indices.setdefault(name, len(indices)) for name in rows.device[is_usable].tolist()
        ]
        hashes = hash_names(indices)
        device_limit = min(_MAX_DEVICE_COUNT, self._capacity // (4 * _MIN_DEVICE_ROW_COUNT))
        self._followed_hashes = np.union1d(self._followed_hashes, hashes)[:device_limit]
        is_followed = hashes[devices] <= self._followed_hashes[-1]
        count = int(is_followed.sum())
        rng = np.random.default_rng([self._config.seed, self._row_count])
        ages = (self._row_count + np.arange(count)) / _MEMORY_ROW_COUNT
        self._pending.append(
            {
                "values": values[is_usable][is_followed],
                "device_hashes": hashes[devices][is_followed],
                "priorities": ages + rng.gumbel(size=count),
            }
        )
        self._row_count += count
        self._pending_row_count += count + 1
        if self._pending_row_count > self._capacity:
            self._merge_pending_rows()

    def _merge_pending_rows(self) -> None:
        parts, self._pending, self._pending_row_count = [self._sample, *self._pending], [], 0
        sample = {name: np.concatenate([part[name] for part in parts]) for name in self._sample}
        followed = np.flatnonzero(np.isin(sample["device_hashes"], self._followed_hashes))
        kept = followed[np.argsort(sample["priorities"][followed])[-self._capacity :]]
        self._sample = {name: column[np.sort(kept)] for name, column in sample.items()}

    def train_if_due(self) -> bool:
        """Train `head` if there are enough new rows. Return whether it changed."""
        required_count = _MIN_ROW_COUNT
        if self.head:
            required_count = min(
                max(self.head.row_count, _MIN_RETRAIN_ROW_COUNT), _MAX_RETRAIN_ROW_COUNT
            )
        if self._row_count - self._trained_row_count < required_count:
            return False
        self._merge_pending_rows()
        hashes = self._sample["device_hashes"]
        _, devices, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        has_units = counts[devices] >= _MIN_DEVICE_ROW_COUNT
        if has_units.sum() < _MIN_ROW_COUNT:
            return False
        self._trained_row_count = self._row_count
        self.head = train_head(
            self._sample["values"][has_units], hashes[has_units], self._row_count,
            self._config.seed, self._config.learning.effort,
        )  # fmt: skip
        return True

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        self._merge_pending_rows()
        counts = np.array([self._row_count, self._trained_row_count])
        arrays = self._sample | {"counts": counts, "channel_hashes": self._channel_hashes}
        return {_ARRAY_PREFIX + name: array for name, array in arrays.items()}

    def restore_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Restore the result of `export_arrays`, unless it is absent or has other channels."""
        if np.array_equal(arrays.get(f"{_ARRAY_PREFIX}channel_hashes", ()), self._channel_hashes):
            self._sample = {name: arrays[_ARRAY_PREFIX + name] for name in self._sample}
            self._row_count, self._trained_row_count = arrays[f"{_ARRAY_PREFIX}counts"].tolist()
            self._followed_hashes = np.unique(self._sample["device_hashes"])
