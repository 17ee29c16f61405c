"""The list of terms, and the kernels that call each of them in turn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stream.detection.context import Cell, RowContext
from stream.detection.terms import (
    drift,
    dwell_time,
    earlier_days,
    jump,
    level,
    missed_event,
    nearest_states,
    reconstruction,
    regression,
    stuck,
)
from stream.detection.terms.base import Term
from stream.jit import Record, RecordArray, inner_kernel

#: Stored state refers to terms by index, so a change to this list needs a migration.
RESIDUAL_TERMS = (
    jump.TERM, level.TERM, earlier_days.TERM, regression.TERM, reconstruction.TERM,
    nearest_states.TERM,
)  # fmt: skip
LIMIT_TERMS = stuck.TERM, dwell_time.TERM, missed_event.TERM, drift.TERM
TERMS = RESIDUAL_TERMS + LIMIT_TERMS
RESIDUAL_TERM_COUNT, LIMIT_TERM_COUNT = len(RESIDUAL_TERMS), len(LIMIT_TERMS)
JUMP, LEVEL = TERMS.index(jump.TERM), TERMS.index(level.TERM)
REGRESSION, RECONSTRUCTION = TERMS.index(regression.TERM), TERMS.index(reconstruction.TERM)
NEAREST_STATES = TERMS.index(nearest_states.TERM)
REPORT_ROW_COUNTS = tuple(term.report_row_count for term in LIMIT_TERMS)
NOISE_SHARES = tuple(float(term.noise_share) for term in RESIDUAL_TERMS)

#: A record with each term's state under the term's name.
TermStates: Any = type(
    "TermStates", (Record,), {"__annotations__": {term.name: term.state for term in TERMS}}
)


class Measurement(Record):
    """The result of one term's `measure` for one channel, and what it set in the cell."""

    value: float
    error: float
    share: float


type _Chain = Callable[[Any, Cell, RowContext, RecordArray], None]


@inner_kernel
def _call_nothing(states: Any, cell: Cell, row: RowContext, output: RecordArray) -> None:
    return


def _append_measure(previous: _Chain, term: Term, index: int) -> _Chain:
    name, measure = term.name, term.measure

    def measure_term(states: Any, cell: Cell, row: RowContext, output: RecordArray) -> None:
        previous(states, cell, row, output)
        cell.limit_error, cell.residual_share = np.nan, 1.0
        output[index].value = measure(states[name], cell, row)
        output[index].error, output[index].share = cell.limit_error, cell.residual_share

    return inner_kernel(measure_term)


def _append_call(previous: _Chain, name: str, function: Callable[..., None]) -> _Chain:
    def call_term(states: Any, cell: Cell, row: RowContext, output: RecordArray) -> None:
        previous(states, cell, row, output)
        function(states[name], cell, row)

    return inner_kernel(call_term)


def _chain_measures(terms: tuple[Term, ...]) -> _Chain:
    chain: _Chain = _call_nothing
    for term in terms:
        chain = _append_measure(chain, term, TERMS.index(term))
    return chain


def _chain_calls(attribute: str) -> _Chain:
    chain: _Chain = _call_nothing
    for term in TERMS:
        chain = _append_call(chain, term.name, getattr(term, attribute))
    return chain


measure_residual_terms = _chain_measures(RESIDUAL_TERMS)
measure_limit_terms = _chain_measures(LIMIT_TERMS)
update_terms, accept_terms = _chain_calls("update"), _chain_calls("accept")
