"""The file of `OnlinePipeline.save`. The model, records and learner in it have own formats."""

from typing import Any

from stream.migrations.base import StoredFormat

ONLINE_STATE: StoredFormat[dict[str, Any]] = StoredFormat("pipeline file")
