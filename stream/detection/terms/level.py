"""The deviation from the baseline: shifts, and values that are wrong for the time or the inputs."""

from stream.detection.context import Cell, RowContext
from stream.detection.standardization import ViewWeights
from stream.detection.terms.base import NoState, Term
from stream.jit import inner_kernel


@inner_kernel
def _get_deviation(state: NoState, cell: Cell, row: RowContext) -> float:
    return cell.deviation


TERM = Term(
    name="level",
    summary="{channel} is at {actual:.6g}; {expected:.6g} was expected.",
    weights=ViewWeights(instant=2, fast_mean=2.5, slow_mean=1.5, slow_magnitude=1),
    measure=_get_deviation,
)
