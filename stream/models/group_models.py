"""The model versions of a config with `groups`, and their file format."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from stream.config import Config
from stream.config.group_completion import merge_group_configs, name_group_in_errors
from stream.errors import UserError
from stream.migrations.group_model_file import GROUP_MODEL_FILE
from stream.models.model_file import read_model_file, read_safetensors_metadata, write_model_file
from stream.models.version import ModelVersion

_METADATA_KEY = "sensorcast_groups"


class GroupModels(Mapping[str, ModelVersion]):
    """A version by group name. `settings` assign devices to the groups, for a config with none."""

    def __init__(self, versions: Mapping[str, ModelVersion], settings: dict[str, Any]) -> None:
        self._versions, self._settings = dict(versions), settings

    def __getitem__(self, group_name: str) -> ModelVersion:
        return self._versions[group_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._versions)

    def __len__(self) -> int:
        return len(self._versions)

    def complete_config(self, config: Config) -> Config:
        """Return `config` with each model's values for the unset keys of its group."""
        if not config.groups:
            labels = [*config.input.labels, *self._settings["input"]["labels"]]
            config = config.with_overrides({"input": {"labels": list(dict.fromkeys(labels))}})
            config = config.with_defaults(self._settings)
        if self.keys().isdisjoint(config.groups):
            raise UserError(
                f"The model file has the groups {', '.join(self)}, but the config has "
                f"{', '.join(config.groups)}. Fit a model with this config."
            )
        completed: dict[str | None, Config] = {}
        for name, group_config in config.resolve_groups().items():
            if name in self._versions:
                with name_group_in_errors(name):
                    completed[name] = self._versions[name].complete_config(group_config)
        return merge_group_configs(config, completed)

    def save(self, path: str | Path) -> None:
        """Write safetensors with each version's own file as an array of bytes."""
        arrays = {name: np.frombuffer(each.to_bytes(), np.uint8) for name, each in self.items()}
        fields = {"format": GROUP_MODEL_FILE.version, "settings": self._settings}
        write_model_file(path, safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(fields)}))

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> Self:
        try:
            fields = json.loads(read_safetensors_metadata(data)[_METADATA_KEY])
            settings = GROUP_MODEL_FILE.migrate_document(fields, fields["format"], source)[
                "settings"
            ]
            arrays = safetensors.numpy.load(data)
            names = [name for name in settings["groups"] if name in arrays]
        except safetensors.SafetensorError, KeyError, TypeError, ValueError:
            raise UserError(f"Invalid model in {source}: the data is corrupt.") from None
        return cls(
            {n: ModelVersion.from_bytes(arrays[n].tobytes(), source) for n in names}, settings
        )


def load_models(path: str | Path) -> ModelVersion | GroupModels:
    """Read a model file of either kind, or raise `UserError`."""
    data = read_model_file(path)
    file_class = GroupModels if _METADATA_KEY in read_safetensors_metadata(data) else ModelVersion
    return file_class.from_bytes(data, str(path))


def assign_models(
    config: Config, models: ModelVersion | GroupModels | None
) -> tuple[Config, dict[str | None, ModelVersion]]:
    """Return `config` completed from `models`, and the versions by `Config.group_name`."""
    if models is None:
        return config, {}
    if isinstance(models, GroupModels):
        config = models.complete_config(config)
        return config, {name: models[name] for name in config.groups if name in models}
    if len(config.groups) > 1:
        raise UserError(
            f"Model {models.id} is for one group, but the config has {', '.join(config.groups)}. "
            "Run `sensorcast fit` with this config, which writes one file for all groups."
        )
    ((name, group_config),) = config.resolve_groups().items()
    return merge_group_configs(config, {name: models.complete_config(group_config)}), {name: models}


def collect_models(
    config: Config, versions: Mapping[str | None, ModelVersion | None]
) -> ModelVersion | GroupModels | None:
    """Return the inverse of `assign_models`: what a model file for `config` contains."""
    if not config.groups:
        return versions.get(config.group_name)
    settings = {
        "input": config.input.model_dump(include={"device", "labels"}, exclude_none=True),
        "groups": {name: {"match": group.match} for name, group in config.groups.items()},
    }
    trained = {name: version for name in config.groups if (version := versions.get(name))}
    return GroupModels(trained, settings) if trained else None
