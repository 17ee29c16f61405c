"""Selects the serving model version from the model registry."""

import logging
from contextlib import suppress

from stream.config import Config
from stream.errors import UserError
from stream.kafka import Message
from stream.models.version import ModelVersion
from stream.process.log_setup import get_group_logger
from stream.topics.model_registry import INITIAL_ALIAS, LATEST_ALIAS, PINNED_ALIAS, ModelRegistry


class ActiveModelTracker:
    """Detects changes of the registry's serving version."""

    def __init__(self, config: Config, registry: ModelRegistry) -> None:
        self._config, self._registry = config, registry
        self._logger = get_group_logger(logging.getLogger(__name__), config.group_name)
        #: The serving version at the last check. `load_changed_version` does not return it again.
        self.last_version_id: str | None = None

    def load_changed_version(self) -> ModelVersion | None:
        """Return the serving version once after each change, if it is compatible, else None."""
        version_id = self._registry.serving_version_id
        if version_id is None or version_id == self.last_version_id:
            return None
        self.last_version_id = version_id
        try:
            return load_version(self._config, self._registry, version_id)
        except UserError as error:
            self._logger.error(
                "Cannot activate model %s: %s%s",
                version_id,
                error,
                " No other version serves until `sensorcast models unpin`."
                if version_id == self._registry.get_alias(PINNED_ALIAS)
                else "",
            )
            return None

    def encode_initial_version(self, version: ModelVersion) -> list[Message]:
        """Return messages that publish the `version` that a worker was started with.

        While learning is enabled, a restart with the same `version` keeps a compatible successor.
        """
        registry = self._registry
        if (pinned_id := registry.get_alias(PINNED_ALIAS)) and pinned_id != version.id:
            self._logger.warning(
                "Model %s is pinned, and serves until `sensorcast models unpin`.", pinned_id
            )
        latest_id = registry.get_alias(LATEST_ALIAS) or ""
        if registry.get_alias(INITIAL_ALIAS) == version.id and (
            latest_id == version.id
            or (self._config.learning.enabled and self._is_compatible(latest_id))
        ):
            return []
        return encode_publication(registry, version, "--model") + registry.encode_alias(
            INITIAL_ALIAS, version.id
        )

    def _is_compatible(self, version_id: str) -> bool:
        try:
            load_version(self._config, self._registry, version_id)
        except UserError:
            return False
        return True


def load_version(config: Config, registry: ModelRegistry, version_id: str) -> ModelVersion:
    """Return the version, or raise `UserError` if it is absent or incompatible with `config`."""
    data = registry.get_version_bytes(version_id)
    if data is None:
        raise UserError(
            f"Model version {version_id!r} does not exist. "
            "`sensorcast models list` shows the available versions."
        )
    version = ModelVersion.from_bytes(data)
    version.check_config(config)
    return version


def resolve_worker_config(config: Config, registry: ModelRegistry) -> Config:
    """Return `config` as the workers use it: with `--model`, the model fills in unset keys."""
    if registry.get_alias(INITIAL_ALIAS) and (
        data := registry.get_version_bytes(registry.serving_version_id or "")
    ):
        with suppress(UserError):
            return ModelVersion.from_bytes(data).complete_config(config)
    return config


def encode_publication(
    registry: ModelRegistry, version: ModelVersion, source: str = "published"
) -> list[Message]:
    """Return messages that store `version` and make it the latest."""
    return registry.encode_version(version.describe(), version.to_bytes(), source)
