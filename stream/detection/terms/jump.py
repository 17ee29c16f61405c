"""The error of a one-step prediction from the last rows: spikes, bursts and a larger spread."""

from stream.detection.context import Cell, RowContext
from stream.detection.numerics import clip, select_smaller
from stream.detection.standardization import ViewWeights
from stream.detection.terms.base import Term
from stream.jit import Float32, Record, inner_kernel

_EWMA_RATE = 0.5
#: Features and targets of the autoregression are clipped to this many standard deviations.
_CLIP_SIGMAS = 4.0
#: Rows that the autoregression needs, and rows that it remembers.
_MIN_ROW_COUNT = 20
_MEMORY_ROWS = 2000.0
_RIDGE = 0.01
_OUTLIER_SIGMAS = 10.0
#: After a deviation of this many standard deviations, a return to the baseline is no jump.
_RETURN_SIGMAS = 2.0


class JumpState(Record):
    """An EWMA of the deviation, corrected by a regression on the last two deviations from it."""

    ewma: float
    last: float
    second_last: float
    last_value: float
    was_outlier: bool
    #: Mean square of the deviation from the EWMA.
    variance: float
    #: Moments of the features (a, b) and the target (y).
    aa: float
    ab: float
    bb: float
    ay: float
    by: float
    #: The current row's features and target.
    a: float
    b: float
    y: float
    row_count: Float32


@inner_kernel
def _measure_jump(state: JumpState, cell: Cell, row: RowContext) -> float:
    limit = _CLIP_SIGMAS * max(state.variance**0.5, cell.noise_scale)
    state.a, state.b = (
        clip(state.last - state.ewma, limit),
        clip(state.second_last - state.ewma, limit),
    )
    error = cell.deviation - state.ewma
    state.y = clip(error, limit)
    ridge = (_RIDGE + 10 / (state.row_count + 1)) * (state.aa + state.bb) + cell.variance_floor
    aa, bb = state.aa + ridge / 4, state.bb + ridge / 4
    determinant = aa * bb - state.ab**2
    correction = state.a * (bb * state.ay - state.ab * state.by) + state.b * (
        aa * state.by - state.ab * state.ay
    )
    if state.row_count >= _MIN_ROW_COUNT:
        error -= correction / determinant
    # An isolated outlier is replaced by its prediction, so that it disturbs no later row.
    is_outlier = abs(error) > _OUTLIER_SIGMAS * cell.noise_scale
    tracked = cell.deviation - error if is_outlier and not state.was_outlier else cell.deviation
    state.was_outlier, state.last_value = is_outlier, cell.adjusted_value
    if cell.step_count > 1 and cell.deviation_scale > cell.noise_scale:
        # Across a gap a channel moves as a random walk does, but no further than it ever does.
        error /= min(cell.step_count**0.5, cell.deviation_scale / cell.noise_scale)
    if abs(state.ewma) > _RETURN_SIGMAS * cell.deviation_scale:
        error = select_smaller(error, cell.deviation)
    state.ewma += _EWMA_RATE * (tracked - state.ewma)
    state.last, state.second_last = tracked, state.last
    return error


@inner_kernel
def _update_regression(state: JumpState, cell: Cell, row: RowContext) -> None:
    if row.is_long_fault:
        return
    state.row_count = min(state.row_count + 1, _MEMORY_ROWS)
    rate = 1 / state.row_count
    state.variance += rate * (state.y * state.y - state.variance)
    state.aa += rate * (state.a * state.a - state.aa)
    state.ab += rate * (state.a * state.b - state.ab)
    state.bb += rate * (state.b * state.b - state.bb)
    state.ay += rate * (state.a * state.y - state.ay)
    state.by += rate * (state.b * state.y - state.by)


@inner_kernel
def restart_prediction(state: JumpState, deviation: float) -> None:
    """Continue from `deviation`, after the baseline has moved."""
    state.ewma = state.last = state.second_last = deviation


TERM = Term(
    name="jump",
    summary="{channel} jumped to {actual:.6g}; {expected:.6g} was expected.",
    weights=ViewWeights(instant=0.5, fast_mean=1, fast_magnitude=5, slow_magnitude=3),
    state=JumpState,
    measure=_measure_jump,
    update=_update_regression,
)
