"""A model version: everything that is learned from the fleet, and its file format."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from stream.batches.base import Float32Array
from stream.config import Config
from stream.config.base import format_duration
from stream.errors import UserError
from stream.migrations.model_file import MODEL_FILE, ModelDocument
from stream.models.architecture import get_default_network_context
from stream.models.base import Architecture
from stream.models.compiler.functional import (
    get_calendar_offsets,
    get_weight_shapes,
    unflatten_weights,
)
from stream.models.forecasters.members import MEMBERS
from stream.models.forecasters.networks import DEFAULT_NETWORK, LONG_CONTEXT_NETWORK
from stream.models.model_file import read_model_file, read_safetensors_metadata, write_model_file
from stream.models.reconstruction.head import ReconstructionHead

#: The channel settings that determine how readings become row values.
_STORED_CHANNEL_KEYS = {"kind", "period", "aggregate", "hold", "range", "sentinels"}
_CHECKSUM_ARRAY = "checksum"


def _compute_checksum(metadata_text: str, arrays: dict[str, NDArray[Any]]) -> NDArray[np.uint8]:
    """Return the SHA-256 of the metadata, then of each array's name and bytes in order of name."""
    digest = hashlib.sha256(metadata_text.encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


class ModelMetadata(BaseModel):
    """The fields of a model version other than its arrays."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = MODEL_FILE.version
    channels: tuple[str, ...]
    #: By channel, the non-default settings that determine how readings become row values.
    channel_settings: dict[str, dict[str, Any]] = {}
    #: In milliseconds.
    step: int
    timezone: str
    context: int
    horizon: int
    lookback: int
    #: Event time of the newest training row.
    time: int
    #: The id of the version that this one replaced.
    parent: str | None = None
    #: The row count of the networks' last training from scratch.
    rows: int = 0
    #: The forecasting network's loss on held-out rows.
    validation_loss: float | None = None
    #: Each channel's period in rows, or 0.
    periods: tuple[int, ...] = ()
    #: By network kind.
    architectures: dict[str, Architecture] = {}

    @classmethod
    def from_config(cls, config: Config, time: int) -> Self:
        """Return the metadata of a version that is not fitted yet."""
        settings = {
            name: channel.model_dump(
                mode="json", include=_STORED_CHANNEL_KEYS, exclude_defaults=True
            )
            for name, channel in config.channels.items()
        }
        return cls(
            channels=tuple(config.channels),
            channel_settings={name: values for name, values in settings.items() if values},
            step=config.step_ms,
            timezone=config.timezone,
            context=config.model.context,
            horizon=config.forecast.horizon,
            lookback=config.forecast.lookback,
            time=time,
        )


@dataclass(frozen=True)
class ModelVersion:
    """An immutable set of fitted forecasters."""

    metadata: ModelMetadata
    #: Each channel's standard deviation: the unit of losses.
    scale: Float32Array
    #: By the name of a `MemberForecaster`.
    member_parameters: dict[str, Float32Array] = field(default_factory=dict)
    #: By network kind: a flat vector, as `flatten_weights` returns it.
    weights: dict[str, Float32Array] = field(default_factory=dict)
    #: What the detector reconstructs channels with. It is independent of the forecasters.
    reconstruction_head: ReconstructionHead | None = None
    #: The bytes that the version was read from, so that a file in an older format keeps its id.
    #: A modified copy does not inherit them.
    _source_bytes: bytes | None = field(default=None, init=False, repr=False)

    @cached_property
    def id(self) -> str:
        """A hash of `to_bytes()`."""
        return hashlib.sha256(self.to_bytes()).hexdigest()[:12]

    @property
    def network(self) -> str | None:
        """The kind of the network that forecasts for a device whose window is full."""
        return min(self.weights, key=lambda kind: kind == DEFAULT_NETWORK, default=None)

    @property
    def default_architecture(self) -> Architecture | None:
        return self.metadata.architectures.get(DEFAULT_NETWORK)

    def with_metadata(self, **changes: Any) -> Self:
        return replace(self, metadata=self.metadata.model_copy(update=changes))

    def with_member_parameters(self, name: str, parameters: Float32Array) -> Self:
        return replace(self, member_parameters=self.member_parameters | {name: parameters})

    def with_network(
        self, architecture: Architecture, weights: Float32Array, **changes: Any
    ) -> Self:
        """Return a copy with this network added or replaced, and with `changes` to the metadata."""
        architectures = self.metadata.architectures | {architecture.kind: architecture}
        version = replace(self, weights=self.weights | {architecture.kind: weights})
        return version.with_metadata(architectures=architectures, **changes)

    def describe(self) -> dict[str, Any]:
        """Return the description that summary.json, the registry and the monitor publish."""
        fields = self.metadata.model_dump(
            mode="json", exclude={"format", "architectures", "channel_settings", "lookback"}
        )
        periods = sorted(set(self.metadata.periods) - {0})
        return {"id": self.id, "network": self.network, **fields, "periods": periods}

    def complete_config(self, config: Config) -> Config:
        """Return `config` with the model's values for unset keys, checked by `check_config`."""
        metadata, scoring, kind = self.metadata, self.default_architecture, self.network
        if scoring and kind == DEFAULT_NETWORK and scoring.pretrained:
            kind = None
        elif scoring and kind == DEFAULT_NETWORK and scoring.context != metadata.context:
            # The long-context network has not been trained yet.
            kind = LONG_CONTEXT_NETWORK
        channels = {name: metadata.channel_settings.get(name, {}) for name in metadata.channels}
        completed = config.with_defaults(
            {
                "channels": {} if config.channels else channels,
                "step": format_duration(metadata.step),
                "timezone": metadata.timezone,
                "model": {"context": metadata.context, "kind": kind or "auto"},
                "forecast": {"horizon": metadata.horizon, "lookback": metadata.lookback},
            }
        )
        self.check_config(completed)
        return completed

    def check_config(self, config: Config) -> None:
        """Raise `UserError`, listing the differences, if the model cannot serve under `config`."""
        metadata, scoring = self.metadata, self.default_architecture
        pairs: dict[str, tuple[Any, Any]] = {
            "channels": (list(metadata.channels), config.channel_names),
            "step": (format_duration(metadata.step), format_duration(config.step_ms)),
            "model.context": (metadata.context, config.model.context),
            "forecast.horizon": (metadata.horizon, config.forecast.horizon),
            "forecast.lookback": (metadata.lookback, config.forecast.lookback),
        }
        for name in set(metadata.channels) & set(config.channels):
            kind = metadata.channel_settings.get(name, {}).get("kind", "gauge")
            pairs[f"channels.{name}.kind"] = (kind, config.channels[name].kind)
        if scoring and not scoring.pretrained and metadata.context == config.model.context:
            pairs["CARD's context (model.kind)"] = (
                scoring.context,
                get_default_network_context(config),
            )
        if metadata.timezone != config.timezone and any(
            map(get_calendar_offsets, metadata.architectures.values())
        ):
            pairs["timezone"] = (metadata.timezone, config.timezone)
        differences = [
            f"{key} is {model_value} in the model and {config_value} in the config"
            for key, (model_value, config_value) in pairs.items()
            if model_value != config_value
        ]
        if differences:
            raise UserError(
                f"Model {self.id} is incompatible with the config: {'; '.join(differences)}. "
                "Change the config, or fit a model for it."
            )

    def to_bytes(self) -> bytes:
        """Return the version as safetensors: named arrays, a checksum, and the metadata as JSON."""
        if self._source_bytes:
            return self._source_bytes
        arrays: dict[str, NDArray[Any]] = {"scale": self.scale, **self.member_parameters}
        for kind, weights in self.weights.items():
            tensors = unflatten_weights(self.metadata.architectures[kind], torch.tensor(weights))
            arrays |= {f"{kind}.{name}": tensor.numpy() for name, tensor in tensors.items()}
        if self.reconstruction_head:
            arrays |= self.reconstruction_head.to_arrays()
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        text = self.metadata.model_dump_json()
        arrays[_CHECKSUM_ARRAY] = _compute_checksum(text, arrays)
        return safetensors.numpy.save(arrays, {"sensorcast": text})

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "the given data") -> Self:
        """Decode a version in any released format, or raise a `UserError` that names `source`."""
        try:
            arrays = safetensors.numpy.load(data)
            text = read_safetensors_metadata(data)["sensorcast"]
            fields = json.loads(text)
            MODEL_FILE.check_version(fields["format"], source)
            checksum = arrays.pop(_CHECKSUM_ARRAY, None)
            # Format version 1 has no checksum.
            if fields["format"] > 1 and not np.array_equal(
                _compute_checksum(text, arrays), np.asarray(checksum)
            ):
                raise UserError(
                    f"Invalid model in {source}: the data is corrupt, since it does not match its "
                    "checksum. Copy it again, or create a model with `sensorcast fit`."
                )
            fields, arrays = MODEL_FILE.migrate_document(
                ModelDocument(fields, arrays), fields["format"], source
            )
            metadata = ModelMetadata.model_validate(fields | {"format": MODEL_FILE.version})
            version = cls._from_arrays(metadata, arrays)
        except safetensors.SafetensorError, KeyError, TypeError, ValueError:
            raise UserError(
                f"Invalid model in {source}: the data is corrupt or is not a sensorcast model. "
                "Create one with `sensorcast fit`."
            ) from None
        object.__setattr__(version, "_source_bytes", data)
        return version

    @classmethod
    def _from_arrays(cls, metadata: ModelMetadata, arrays: dict[str, Float32Array]) -> Self:
        """Raise `KeyError` for a missing array, and `ValueError` for an invalid one."""

        def read_array(name: str, *shape: int) -> Float32Array:
            if not np.isfinite(arrays[name]).all():
                raise ValueError(f"Array {name!r} has non-finite values.")
            return arrays[name].astype(np.float32).reshape(shape)

        channel_count = len(metadata.channels)
        if len(metadata.periods) != channel_count or any(
            (each.kind, each.channels, each.horizon) != (kind, channel_count, metadata.horizon)
            for kind, each in metadata.architectures.items()
        ):
            raise ValueError("The periods or architectures contradict the other metadata.")
        weights = {
            kind: np.concatenate(
                [
                    read_array(f"{kind}.{name}", shape.numel())
                    for name, shape in get_weight_shapes(architecture).items()
                ]
            )
            for kind, architecture in metadata.architectures.items()
        }
        member_parameters = {
            name: read_array(name, *parameter_shape)
            for name, member_class in MEMBERS.items()
            if (parameter_shape := member_class.get_parameter_shape(metadata))
        }
        head = ReconstructionHead.from_arrays(arrays, channel_count)
        scale = read_array("scale", channel_count)
        # The scale is a file's last array, so this finds a zeroed end where there is no checksum.
        if not (scale > 0).all():
            raise ValueError("Array 'scale' has values that are not positive.")
        return cls(metadata, scale, member_parameters, weights, head)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a model file, or raise `UserError`."""
        return cls.from_bytes(read_model_file(path), str(path))

    def save(self, path: str | Path) -> None:
        write_model_file(path, self.to_bytes())
