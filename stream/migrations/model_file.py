"""The format of model files, and of the model versions in the models topic."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from stream.migrations.base import StoredFormat, rename_keys


class ModelDocument(NamedTuple):
    metadata: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


#: By component of a dotted array name.
_V1_NAME_COMPONENTS = {
    "ridge": "linear",
    "persistence": "seasonal",
    # CARD
    "over_channels": "channel_block",
    "over_tokens": "token_block",
    "summarise_keys": "key_projection",
    "summarise_values": "value_projection",
    "spread": "slot_logits",
    "after_axis": "axis_feed_forward",
    "after_hidden": "hidden_feed_forward",
    "continuation": "autoregressive_head",
    # Informer
    "recall": "autocorrelation",
    "preference": "lag_bias",
    "sharpness": "log_sharpness",
    "draws": "permutation_keys",
    "carry": "level_head",
    "trust": "seasonal_gate",
}


def _migrate_v1(document: ModelDocument) -> ModelDocument:
    """Rename arrays and `meanings`, and add `lookback`, which was the coefficients' row count."""
    arrays = {
        ".".join(_V1_NAME_COMPONENTS.get(part, part) for part in name.split(".")): array
        for name, array in document.arrays.items()
    }
    metadata = rename_keys(document.metadata, {"meanings": "channel_settings"})
    return ModelDocument(metadata | {"lookback": len(arrays["linear"])}, arrays)


MODEL_FILE: StoredFormat[ModelDocument] = StoredFormat("model file", [_migrate_v1])
