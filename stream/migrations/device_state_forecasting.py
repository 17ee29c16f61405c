"""Migrations of the forecasting stage's per-device state."""

import numpy as np

from stream.migrations.device_state_document import DeviceStateDocument, rename_group

_V1_ENSEMBLE_FIELD_NAMES = {
    "target": "target_time",
    "sent": "stored_count",
    "matured": "error_count",
    "error": "mean_error",
    "band": "interval_factor",
    "standing": "relative_accuracy",
}


def migrate_forecasting_v1(document: DeviceStateDocument) -> None:
    """Rename groups and fields, and split `kept`, whose last axis held three quantities.

    Version 1 had symmetric intervals, none of which came from a network's quantiles.
    """
    document.pop("hidden", None)
    limit_field_names = {"started": "start_time", "against": "opposing_row_count"}
    rename_group(document, "limits", "limit_alerts", limit_field_names)
    rename_group(document, "blend", "ensemble", _V1_ENSEMBLE_FIELD_NAMES)
    if "ensemble" in document:
        fields = document["ensemble"].fields
        combined = fields.pop("kept")
        for name, index in ("member_forecast", slice(-2)), ("forecast", -2), ("lower_width", -1):
            fields[name] = combined._replace(values=combined.values[..., index])
        fields["upper_width"] = fields["lower_width"]
        fields["has_quantiles"] = combined._replace(
            values=np.zeros(combined.values.shape[:-1], bool)
        )
        factor = fields["interval_factor"]
        fields["quantile_factor"] = factor._replace(values=np.ones_like(factor.values))
