"""The model file of a config with `groups`. The versions in it have their own format."""

from typing import Any

from stream.migrations.base import StoredFormat

GROUP_MODEL_FILE: StoredFormat[dict[str, Any]] = StoredFormat("group model file")
