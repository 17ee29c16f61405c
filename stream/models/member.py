"""The interface of a non-neural ensemble member."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from stream.batches.base import Float32Array, IntArray
from stream.config import Config
from stream.models.dataset import WindowDataset

if TYPE_CHECKING:
    from stream.models.version import ModelMetadata, ModelVersion


class MemberForecaster(ABC):
    """A forecaster that the ensemble blends with the network.

    Only `name` and `predict` are required. A member that learns also overrides
    `get_parameter_shape` and `fit`, and keeps its array in `ModelVersion.member_parameters[name]`.
    """

    name: ClassVar[str]
    #: The member's relative weight when all members have equal errors.
    prior_weight: ClassVar[float] = 1.0

    def __init__(self, config: Config) -> None:
        self._config = config
        self._version: ModelVersion | None = None

    @property
    def is_enabled(self) -> bool:
        return self.name in self._config.forecast.members

    @staticmethod
    def get_parameter_shape(metadata: ModelMetadata) -> tuple[int, ...] | None:
        """Return the shape of the member's array in a model file, or None if it has none."""
        return None

    def activate_version(self, version: ModelVersion) -> None:
        """Use the parameters of `version` in later calls to `predict`."""
        self._version = version

    @abstractmethod
    def predict(self, windows: Float32Array, first_observed: IntArray) -> Float32Array | None:
        """Return forecasts [window, channel, lead], or None if the member is not fitted yet.

        `windows` [window, channel, row] have passed through `fill_gaps`, which also returns
        `first_observed`. Windows and forecasts are relative to each channel's newest value.
        """

    def fit(self, dataset: WindowDataset, version: ModelVersion) -> ModelVersion:
        """Return `version` with the member's parameters fitted from scratch on `dataset`."""
        return version

    def fit_incrementally(
        self, dataset: WindowDataset, new_row_counts: IntArray, version: ModelVersion
    ) -> ModelVersion:
        """Learn from the newest `new_row_counts` rows of each segment.

        Return `version` itself unless other parameters should replace its own.
        """
        return version

    def export_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the state of `fit_incrementally`, which the trainer keeps across restarts."""
        return {}

    def restore_arrays(self, arrays: dict[str, NDArray[Any]]) -> None:  # noqa: B027
        """Restore the result of `export_arrays`. `arrays` also holds other components' entries."""
