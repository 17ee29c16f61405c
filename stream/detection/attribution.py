"""Attributes a row's score to channels, each with its share, expected value and normal range."""

import numpy as np

from stream.batches.scores import TOP_CHANNEL_COUNT
from stream.detection.incidents.anomaly import Explanation
from stream.jit import RecordArray, inner_kernel


@inner_kernel
def clear_explanation(explanation: Explanation) -> None:
    for rank in range(TOP_CHANNEL_COUNT):
        explanation.channel[rank], explanation.share[rank] = -1, 0
        explanation.actual[rank] = explanation.expected[rank] = np.nan
        explanation.lower[rank] = explanation.upper[rank] = np.nan


@inner_kernel
def explain_score(
    output: Explanation, cells: RecordArray, channel_parameters: RecordArray, threshold: float
) -> None:
    """Fill the cleared `output`. `threshold` is the evidence that equals a limit ratio of 1."""
    total = 0.0
    for index, cell in enumerate(cells):
        if cell.is_present and cell.can_alert:
            # Squared, so that the noise of many channels does not outweigh the faulty one.
            evidence = cell.evidence + threshold * cell.limit_ratio**2
            contribution = (channel_parameters[index].sensitivity ** 2 * evidence) ** 2 + 1e-12
            total += contribution
            _insert_ranked(output, index, contribution)
    for rank in range(TOP_CHANNEL_COUNT):
        index = output.channel[rank]
        if index < 0:
            break
        cell, period = cells[index], channel_parameters[index].period
        actual = cell.reading % period if period else cell.reading
        expected = (actual - cell.error) % period if period else actual - cell.error
        tolerance = min(cell.tolerance, period / 2) if period else cell.tolerance
        output.share[rank] /= total
        output.actual[rank], output.expected[rank] = actual, expected
        output.lower[rank], output.upper[rank] = expected - tolerance, expected + tolerance
        if rank == 0:
            output.term = cell.limit_term if cell.limit_ratio else cell.top_term


@inner_kernel
def _insert_ranked(output: Explanation, index: int, share: float) -> None:
    for rank in range(TOP_CHANNEL_COUNT):
        if share > output.share[rank]:
            output.channel[rank], index = index, output.channel[rank]
            output.share[rank], share = share, output.share[rank]


@inner_kernel
def store_explanation(
    stored: Explanation, source: Explanation, channel_parameters: RecordArray
) -> None:
    """Copy `source` to `stored`, replacing channel indices by name hashes."""
    stored.term = source.term
    for rank in range(TOP_CHANNEL_COUNT):
        index = source.channel[rank]
        stored.channel[rank] = channel_parameters[index].name_hash if index >= 0 else -1
        stored.share[rank] = source.share[rank]
        stored.actual[rank], stored.expected[rank] = source.actual[rank], source.expected[rank]
        stored.lower[rank], stored.upper[rank] = source.lower[rank], source.upper[rank]
