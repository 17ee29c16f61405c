"""The interface of a term. To add one, write a module and list it in `registry.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stream.detection.context import Cell, RowContext
from stream.detection.standardization import ViewWeights
from stream.jit import Record, inner_kernel

type TermKernel[Result] = Callable[[Any, Cell, RowContext], Result]


class NoState(Record):
    unused: int


@inner_kernel
def skip_update(state: Any, cell: Cell, row: RowContext) -> None:
    return


@dataclass(frozen=True, kw_only=True)
class Term:
    """One way in which a channel can be anomalous. Its kernels take (state, cell, row).

    A *residual term* has `weights`. Its `measure` returns a residual in the channel's units, or
    NaN, which `standardization.py` turns into evidence. A *limit term* has none. Its `measure`
    returns the ratio of some quantity to its limit, which is a score in itself from 1 on.
    """

    #: Also the name of its state in a stored record.
    name: str
    #: The alert's text. It may name `channel`, `actual` and `expected`.
    summary: str
    #: Called for each present value, in order of time.
    measure: TermKernel[float]
    weights: ViewWeights | None = None
    #: The residual's variance is at least this share of the variance of the channel's noise.
    noise_share: float = 0.0
    #: A limit term that stays exceeded for this many rows is a lasting change, and no longer
    #: raises the score.
    report_row_count: int = 600
    #: Its state for one channel of one device, initially all zeros.
    state: type[Record] = NoState
    #: Called after the row has been scored, if the value is informative.
    update: TermKernel[None] = skip_update
    #: Called when an operator accepts the device's current state as normal.
    accept: TermKernel[None] = skip_update
