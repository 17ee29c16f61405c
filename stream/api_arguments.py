"""Validates and loads the config and model arguments of the Python API."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stream.config import Config, load_config
from stream.errors import UserError
from stream.models.group_models import GroupModels, assign_models, load_models
from stream.models.version import ModelVersion

type ConfigSource = Config | Mapping[str, Any] | str | Path | None
type ModelSource = ModelVersion | GroupModels | str | Path | None


def resolve_config_and_model(
    config: ConfigSource, model: ModelSource = None
) -> tuple[Config, dict[str | None, ModelVersion]]:
    """Return the config, completed with the model's settings, and the versions by group name."""
    models = load_models(model) if isinstance(model, str | Path) else model
    if not isinstance(models, ModelVersion | GroupModels | None):
        raise UserError(
            f"Invalid `model`: expected a result of `fit` or a path, got {type(model).__name__}."
        )
    if isinstance(config, str | Path):
        config = load_config(config)
    if not isinstance(config, Config | Mapping | None):
        raise UserError(
            f"Invalid `config`: expected a mapping or a path, got {type(config).__name__}."
        )
    if not isinstance(config, Config):
        config = Config.from_settings(dict(config or {}))
    return assign_models(config, models)
