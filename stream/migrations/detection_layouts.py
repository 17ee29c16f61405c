"""The byte layouts of the detector's stored records, as far as their migration needs them.

A field with the same name in two versions is copied. A `V` field spans several stored fields.
"""

from typing import Any

import numpy as np


def _make_dtype(size: int, **fields: tuple[str, int]) -> np.dtype[Any]:
    """Return a record of `size` bytes with `fields`, each given by its format and offset."""
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size}
    )


V1_DEVICE = _make_dtype(
    600,
    operating_status=("V17", 0), normal_row_count=("i8", 32), fault=("V21", 40), clock=("V288", 64),
    typical_peaks=("4f4", 412), incident_status=("V24", 464), term=("i4", 488),
    contributions=("V88", 496), incident_evidence=("V16", 584),
)  # fmt: skip
V1_CHANNEL = _make_dtype(
    1360,
    origin=("f8", 0), last_time=("i8", 8), row_count=("i4", 16), mean=("f8", 24),
    drift_and_shifts=("V24", 32), fault_deviation=("f8", 64), level_scale=("3f4", 72),
    smoothed_variance=("f4", 84), ewma=("f8", 144), jump_scale=("3f4", 152), run_value=("f8", 328),
    resolution=("f8", 336), run_length=("i4", 344), run_count=("i4", 348),
    run_statistics=("V8", 352), is_stuck_lasting=("?", 360), idle_values=("V48", 368),
    profile_statistics=("V73", 416), daily_bins=("48f4", 492), weekly_bins=("168f4", 684),
)  # fmt: skip
#: The same in both versions.
INPUT_AXIS = _make_dtype(
    168,
    row_counts=("33f4", 36),
)  # fmt: skip

#: The layout hashes in the compatibility keys of version 2.
V2_DETECTION_HASH, V2_RESPONSE_HASH = 2597420431, 2285859951
V2_DEVICE = _make_dtype(
    712,
    operating_status=("V17", 8), normal_row_count=("i8", 32), fault=("V21", 40), clock=("V288", 76),
    typical_peak=("f4", 452), incident_status=("V24", 504), term=("i4", 528),
    contributions=("V88", 536), normal_range=("6f8", 624), incident_evidence=("V16", 672),
)  # fmt: skip
V2_CHANNEL = _make_dtype(
    4032,
    last_time=("i8", 0), error_variance=("f8", 8), stuck_row_count=("i4", 32), origin=("f8", 48),
    center=("f8", 56), variance=("f8", 64), mean=("f8", 72), drift_and_shifts=("V24", 80),
    fault_deviation=("f8", 104), row_count=("i4", 116), previous_reading=("f8", 240),
    resolution=("f8", 248), change_count=("i4", 264), reading_count=("i4", 268),
    profile_statistics=("V73", 288), daily_bins=("48f4", 364), weekly_bins=("168f4", 556),
    recent_deviations=("3f8", 1640), run_value=("f8", 3264), run_length=("i4", 3272),
    run_count=("i4", 3276), run_statistics=("V8", 3280), idle_values=("V48", 3288),
)  # fmt: skip
V2_SIGNAL = _make_dtype(
    96,
    variance=("f8", 0), row_count=("f4", 16), change_variance=("f4", 20),
    recent_variance=("f4", 28), widening=("f4", 32), view_variances=("5f4", 76),
)  # fmt: skip
V2_CURVE = _make_dtype(
    272,
    effects=("33f4", 0), variances=("33f4", 132), effect_mean=("f4", 264),
    effect_variance=("f4", 268),
)  # fmt: skip
