"""Array type aliases, and the base class of every batch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
NameArray = NDArray[np.object_]


@dataclass(frozen=True)
class ColumnBatch:
    """Array fields are columns that share their first axis. Other fields are batch metadata."""

    def get_columns(self) -> dict[str, NDArray[Any]]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def __len__(self) -> int:
        return len(next(iter(self.get_columns().values())))

    def __getitem__(self, selection: Any) -> Self:
        """Return the entries selected by a slice, a mask or an index array."""
        columns = self.get_columns()
        return replace(self, **{name: column[selection] for name, column in columns.items()})

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return one or more `batches` as one, with the metadata of the first."""
        parts = [batch.get_columns() for batch in batches]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return replace(batches[0], **columns)
