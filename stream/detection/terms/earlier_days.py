"""The distance from the range of values that earlier days had at this time."""

from typing import Annotated

import numpy as np

from stream.batches.base import BoolArray, Float32Array
from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip
from stream.detection.standardization import ViewWeights
from stream.detection.terms.base import Term
from stream.jit import Float32, Int32, Record, inner_kernel

_BIN_COUNT = 48
#: Daily rates at which a bin's range grows to include a visit, and shrinks towards it.
_GROWTH_RATE = 0.6
_SHRINK_RATE = 0.1
_CLIP_SIGMAS = 20.0


class EarlierDaysState(Record):
    #: The bin of this visit, plus 1, and the visit's range. 0 if it has no row yet.
    visit_bin: Int32
    visit_low: Float32
    visit_high: Float32
    is_known: Annotated[BoolArray, (np.uint8, _BIN_COUNT)]
    lows: Annotated[Float32Array, (np.float32, _BIN_COUNT)]
    highs: Annotated[Float32Array, (np.float32, _BIN_COUNT)]


@inner_kernel
def _measure_distance(state: EarlierDaysState, cell: Cell, row: RowContext) -> float:
    index, value = row.half_hour.index, cell.adjusted_value
    if not state.is_known[index]:
        return np.nan
    return value - min(max(value, state.lows[index]), state.highs[index])


@inner_kernel
def _update_range(state: EarlierDaysState, cell: Cell, row: RowContext) -> None:
    index = row.half_hour.index
    if not row.is_long_fault:
        value = (
            cell.adjusted_value - cell.deviation + clip(cell.deviation, _CLIP_SIGMAS * cell.scale)
        )
        if state.visit_bin != index + 1:
            state.visit_bin, state.visit_low, state.visit_high = index + 1, value, value
        state.visit_low, state.visit_high = (
            min(state.visit_low, value),
            max(state.visit_high, value),
        )
    if not row.half_hour.is_last_row or state.visit_bin != index + 1:
        return
    low_change, high_change = (
        state.visit_low - state.lows[index],
        state.visit_high - state.highs[index],
    )
    growth, shrink = (_GROWTH_RATE, _SHRINK_RATE) if state.is_known[index] else (1.0, 1.0)
    state.lows[index] += (growth if low_change < 0 else shrink) * low_change
    state.highs[index] += (growth if high_change > 0 else shrink) * high_change
    state.is_known[index], state.visit_bin = True, 0


TERM = Term(
    name="earlier_days",
    summary="{channel} is at {actual:.6g}, unlike earlier days; {expected:.6g} was expected.",
    weights=ViewWeights(instant=0.5, slow_mean=0.25),
    noise_share=0.25,
    state=EarlierDaysState,
    measure=_measure_distance,
    update=_update_range,
)
