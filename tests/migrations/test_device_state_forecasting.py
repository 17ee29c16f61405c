import numpy as np

from stream.migrations.device_state_document import StoredField, StoredGroup
from stream.migrations.device_state_forecasting import migrate_forecasting_v1


def test_stored_forecasts_are_split_by_quantity():
    combined = StoredField(np.arange(6, dtype=np.float32).reshape(1, 1, 1, 6), (2,))
    factor = StoredField(np.full((1, 1, 1), 2, np.float32), (2,))
    document = {"blend": StoredGroup("key", {"kept": combined, "band": factor}, ("x",))}
    migrate_forecasting_v1(document)
    assert {
        name: (field.values.tolist(), field.channel_axes)
        for name, field in document["ensemble"].fields.items()
    } == {
        "member_forecast": ([[[[0, 1, 2, 3]]]], (2,)),
        "forecast": ([[[4]]], (2,)),
        "lower_width": ([[[5]]], (2,)),
        "upper_width": ([[[5]]], (2,)),
        "has_quantiles": ([[[False]]], (2,)),
        "interval_factor": ([[[2]]], (2,)),
        "quantile_factor": ([[[1]]], (2,)),
    }
