"""Migrations of the detection stage's state groups.

Version 1's baselines, scales, runs, response curves and incidents carry over, so a device stays
warm. The terms that version 1 lacked start from zero, and give evidence once they have learned.
"""

import ast
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.migrations import detection_layouts as layouts
from stream.migrations.device_state_document import (
    DeviceStateDocument,
    StoredField,
    StoredGroup,
    rename_group,
)

_V2_SENSOR_HEALTH_FIELDS = {
    "newest": "last_row_time",
    "gap": "mean_interval",
    "silent_at": "silence_detected_at",
    "good_rows": "valid_row_count",
}
#: By version-1 term (spike, burst, spread, level, reconstruction, stuck): the version-2 term.
_V2_TERMS = np.array([0, 0, 0, 1, 4, 6])
#: The floors and margins of version 1's thresholds for its four scored terms.
_V1_FLOORS, _V1_MARGINS = np.array([4.4, 2.4, 5.0, 2.4]), np.array([1.3, 0.7, 5.0, 3.4])
#: The typical peak of version-2 evidence on a device whose version-1 thresholds were at the floor.
_V2_TYPICAL_PEAK = 5.0
#: Migrated scales count as this many rows, so that the statistics added to them learn quickly.
_V2_SIGNAL_ROW_COUNT = 200
_V2_RESIDUAL_TERM_COUNT, _V2_INITIAL_ROW_COUNT = 6, 15

type _Records = NDArray[Any]


def migrate_detection_v1(document: DeviceStateDocument) -> None:
    """Rename `feed`, convert `detection`, and split `relations` into one group per input."""
    rename_group(document, "feed", "sensor_health", _V2_SENSOR_HEALTH_FIELDS)
    if group := document.get("detection"):
        step_ms, timezone, _ = _parse_settings(group.compatibility_key, "muted_until")
        channels = _view_records(group.fields["channels"], layouts.V1_CHANNEL)
        devices = _view_records(group.fields["devices"], layouts.V1_DEVICE)
        group.compatibility_key = repr((step_ms, timezone, layouts.V2_DETECTION_HASH))
        group.fields = {
            "devices": StoredField(_view_words(_convert_devices(devices))),
            "channels": StoredField(_view_words(_convert_channels(channels)), (1,)),
            "signals": StoredField(_view_words(_convert_signals(channels)), (1,)),
        }
    if group := document.pop("relations", None):
        for index, name in enumerate(_parse_settings(group.compatibility_key, "first")[1]):
            axes, curves = (group.fields[field].values[:, index] for field in ("axes", "curves"))
            fields = {
                "axis": StoredField(axes),
                "curves": StoredField(_convert_curves(axes, curves), (1,)),
            }
            document[f"response:{name}"] = StoredGroup(
                repr(layouts.V2_RESPONSE_HASH), fields, group.channel_names
            )


def _parse_settings(key: str, first_field: str) -> Any:
    """Return the values that precede the dtypes in a key. `first_field` starts the first dtype."""
    settings = key.rpartition(repr(first_field))[0].rpartition(", dtype(")[0]
    return ast.literal_eval(f"{settings})")


def _view_records(field: StoredField, dtype: np.dtype[Any]) -> _Records:
    return np.ascontiguousarray(field.values).view(dtype)[..., 0]


def _view_words(records: _Records) -> NDArray[np.int64]:
    return records[..., None].view(np.int64)


def _copy_shared_fields(old: _Records, dtype: np.dtype[Any]) -> _Records:
    new = np.zeros(old.shape, dtype)
    for name in set(old.dtype.names or ()) & set(dtype.names or ()):
        new[name] = old[name]
    return new


def _convert_devices(old: _Records) -> _Records:
    new = _copy_shared_fields(old, layouts.V2_DEVICE)
    new["term"], new["normal_range"] = _V2_TERMS[old["term"]], np.nan
    ratios = np.maximum(_V1_MARGINS * old["typical_peaks"] / _V1_FLOORS, 1)
    new["typical_peak"] = _V2_TYPICAL_PEAK * ratios.mean(axis=-1) ** 2
    return new


def _convert_channels(old: _Records) -> _Records:
    new = _copy_shared_fields(old, layouts.V2_CHANNEL)
    new["row_count"][old["row_count"] < _V2_INITIAL_ROW_COUNT] = 0
    offsets = np.nan_to_num(old["daily_bins"] - old["mean"][..., None])
    new["center"], new["error_variance"] = old["mean"], old["level_scale"][..., 0]
    new["variance"] = old["level_scale"][..., 0] + (offsets**2).mean(axis=-1)
    new["previous_reading"], new["reading_count"] = old["run_value"], old["run_length"] > 0
    new["change_count"] = old["run_count"]
    new["recent_deviations"] = old["ewma"][..., None]
    new["stuck_row_count"] = old["is_stuck_lasting"] * 2**20
    return new


def _convert_signals(old: _Records) -> _Records:
    """Return the signals, of which the first two are those of the jump and the level terms."""
    new = np.zeros((*old.shape, _V2_RESIDUAL_TERM_COUNT), layouts.V2_SIGNAL)
    for term, name in enumerate(("jump_scale", "level_scale")):
        signal, (variance, _, unwidened) = new[..., term], np.moveaxis(old[name], -1, 0)
        signal["variance"] = np.where(unwidened > 0, unwidened, variance)
        signal["recent_variance"] = _divide_variances(variance, signal["variance"])
        signal["widening"] = np.maximum(signal["recent_variance"] - 1, 0)
        signal["row_count"] = np.minimum(old["row_count"], _V2_SIGNAL_ROW_COUNT)
        signal["change_variance"] = _divide_variances(1.5 * old["jump_scale"][..., 0], variance)
        # The share of the variance that smoothing leaves. Magnitudes keep about a third of it.
        share = np.minimum(
            _divide_variances(old["smoothed_variance"], old["level_scale"][..., 0]), 1
        )
        signal["view_variances"] = (share if term else 0.2 + 0 * share)[..., None] * [
            0,
            1,
            1,
            0.36,
            0.36,
        ]
    return new


def _divide_variances(numerator: _Records, denominator: _Records) -> _Records:
    return np.divide(numerator, denominator, out=np.ones(numerator.shape), where=denominator > 0)


def _convert_curves(axes: _Records, planes: _Records) -> NDArray[np.int64]:
    """Convert one input's `planes` [device, (effect, variance), knot, channel]."""
    curves = np.zeros((len(planes), planes.shape[-1]), layouts.V2_CURVE)
    curves["effects"], curves["variances"] = np.moveaxis(planes, (1, 2), (0, -1))
    counts = np.ascontiguousarray(axes).view(layouts.INPUT_AXIS)["row_counts"]
    weights = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    curves["effect_mean"] = (weights * curves["effects"]).sum(axis=-1)
    offsets = curves["effects"] - curves["effect_mean"][..., None]
    curves["effect_variance"] = (weights * offsets**2).sum(axis=-1)
    return _view_words(curves)
