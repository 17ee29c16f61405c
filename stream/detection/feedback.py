"""What operators' labels on past incidents mean for a device's later rows.

A label applies to *symptoms*: a channel below its expected value, above it, or beyond one limit
term. The evidence of a symptom that was a false alarm opens no incident, up to a multiple of its
labelled size and duration. A symptom that was confirmed is not learned from.
"""

import math
from typing import Annotated, Any

import numpy as np

from stream.batches.alerts import IncidentLabel
from stream.batches.base import BoolArray, Float32Array, IntArray
from stream.detection.context import Cell
from stream.detection.incidents.anomaly import Explanation
from stream.detection.incidents.summaries import find_summary_term
from stream.detection.terms import nearest_states
from stream.detection.terms.registry import (
    LIMIT_TERM_COUNT,
    RECONSTRUCTION,
    REGRESSION,
    RESIDUAL_TERM_COUNT,
    TERMS,
)
from stream.jit import Record, RecordArray, inner_kernel

_BELOW, _ABOVE = range(2)
#: A limit term's symptom is its index in `TERMS` plus this.
_LIMIT_OFFSET = 2 - RESIDUAL_TERM_COUNT
_SYMPTOM_COUNT = 2 + LIMIT_TERM_COUNT
#: A false alarm covers up to these multiples of its deviation and of its anomalous rows.
_MAX_DEVIATION_RATIO = 2.0
_MAX_DURATION_RATIO = 3
#: Smoothed residuals stay anomalous for up to this many rows after a deviation has ended.
_TRAILING_ROW_COUNT = 30
_UNLIMITED_ROW_COUNT = 2**31 - 1
#: A false alarm misleads these terms on other channels. Their evidence then counts only for a value
#: that is this many standard deviations from its own baseline.
_CROSS_CHANNEL_TERMS = REGRESSION, RECONSTRUCTION, TERMS.index(nearest_states.TERM)
_MIN_OWN_SIGMAS = 4.0

NO_LABEL, FALSE_ALARM, CONFIRMED = range(3)


class DeviceFeedback(Record):
    #: If false, the kernel skips this module.
    has_labels: bool
    #: The current fault matches a false alarm.
    is_suppressing: bool
    #: The label of the lasting change, if there is one, and otherwise of the current fault.
    change_label: int


class ChannelFeedback(Record):
    """By symptom."""

    #: The largest deviation and the longest fault that count as a false alarm, or 0.
    max_deviations: Annotated[Float32Array, (np.float32, _SYMPTOM_COUNT)]
    max_row_counts: Annotated[IntArray, (np.int32, _SYMPTOM_COUNT)]
    is_confirmed: Annotated[BoolArray, (np.uint8, _SYMPTOM_COUNT)]
    #: 1 if the channel has had a confirmed symptom during the current fault. As a 64-bit field, it
    #: aligns the record to the store's words.
    is_in_confirmed_fault: int


def store_label(
    device: Any, channels: Any, channel_names: list[str], label: IncidentLabel, is_open: bool
) -> None:
    """Add `label` to one `DeviceFeedback` record and its `ChannelFeedback` records.

    The duration of an incident that `is_open` is unknown, so a false alarm then has no maximum.
    """
    symptoms = [
        (channel, _ABOVE if deviation > 0 else _BELOW, abs(deviation))
        for channel, deviation in label.deviations
    ] + [
        (alert.channels[0].channel, _LIMIT_OFFSET + term, 0.0)
        for alert in label.alerts
        if (term := find_summary_term(alert)) >= RESIDUAL_TERM_COUNT
    ]
    is_false_alarm, row_count = label.verdict == "false-alarm", _UNLIMITED_ROW_COUNT
    if is_open:
        device["is_suppressing"] = is_false_alarm
        device["change_label"] = FALSE_ALARM if is_false_alarm else CONFIRMED
    elif not any(alert.lasting for alert in label.alerts):
        row_count = min(_MAX_DURATION_RATIO * label.row_count + _TRAILING_ROW_COUNT, row_count)
    for name, symptom, deviation in symptoms:
        if name not in channel_names:
            continue
        device["has_labels"], channel = True, channels[channel_names.index(name)]
        max_deviations, max_row_counts = channel["max_deviations"], channel["max_row_counts"]
        if is_false_alarm:
            max_deviation = min(_MAX_DEVIATION_RATIO * deviation, 1e38)
            max_deviations[symptom] = max(max_deviations[symptom], max_deviation)
            max_row_counts[symptom] = max(max_row_counts[symptom], row_count)
            channel["is_in_confirmed_fault"] = False
        else:
            channel["is_confirmed"][symptom] = True
            if deviation <= max_deviations[symptom]:
                max_deviations[symptom] = max_row_counts[symptom] = 0


@inner_kernel
def _is_false_deviation(
    device: DeviceFeedback, channel: ChannelFeedback, cell: Cell, fault_row_count: int
) -> bool:
    """Return whether the cell's error is within a false alarm, or is noise in the course of one."""
    symptom = _ABOVE if cell.error > 0 else _BELOW
    if fault_row_count < channel.max_row_counts[symptom]:
        return bool(abs(cell.error) <= max(channel.max_deviations[symptom], cell.tolerance))
    is_labelled = fault_row_count < channel.max_row_counts[_ABOVE + _BELOW - symptom]
    return is_labelled and device.is_suppressing and abs(cell.error) <= cell.tolerance


@inner_kernel
def _is_false_limit(channel: ChannelFeedback, cell: Cell, fault_row_count: int) -> bool:
    return bool(fault_row_count < channel.max_row_counts[_LIMIT_OFFSET + cell.limit_term])


@inner_kernel
def compute_unlabelled_score(
    device: DeviceFeedback, channels: RecordArray, cells: RecordArray, parameters: RecordArray,
    explanation: Explanation, threshold: float, fault_row_count: int,
) -> float:  # fmt: skip
    """Return the score without the symptoms of false alarms. `threshold` is evidence for 1."""
    # A label knows only the top channels of each row, so it also covers the channels below them.
    covers_all, covers_any = True, device.is_suppressing
    for index in explanation.channel:
        is_covered = (
            index >= 0
            and abs(cells[index].error) > cells[index].tolerance
            and _is_false_deviation(device, channels[index], cells[index], fault_row_count)
        )
        covers_all, covers_any = covers_all and is_covered, covers_any or is_covered
    evidence = limit_ratio = 0.0
    for index, cell in enumerate(cells):
        if cell.is_present and cell.can_alert:
            channel, sensitivity = channels[index], parameters[index].sensitivity
            has_faulty_predictor = (
                covers_any
                and cell.top_term in _CROSS_CHANNEL_TERMS
                and abs(cell.deviation) < _MIN_OWN_SIGMAS * cell.deviation_scale
            )
            if not (
                covers_all
                or has_faulty_predictor
                or _is_false_deviation(device, channel, cell, fault_row_count)
            ):
                evidence += sensitivity * sensitivity * cell.evidence
            if cell.limit_ratio and not _is_false_limit(channel, cell, fault_row_count):
                limit_ratio = max(limit_ratio, sensitivity * cell.limit_ratio)
    return max(math.sqrt(evidence / threshold), limit_ratio)


@inner_kernel
def mark_confirmed_cells(
    device: DeviceFeedback, channels: RecordArray, cells: RecordArray, explanation: Explanation,
    is_fault: bool,
) -> bool:  # fmt: skip
    """Set `cell.is_confirmed` from a confirmed symptom to the fault's end. Return if any is."""
    has_confirmed = False
    for index, cell in enumerate(cells):
        channel = channels[index]
        if not is_fault or device.is_suppressing:
            channel.is_in_confirmed_fault = False
        elif cell.is_present and cell.can_alert:
            if cell.limit_ratio and channel.is_confirmed[_LIMIT_OFFSET + cell.limit_term]:
                channel.is_in_confirmed_fault = True
            if channel.is_confirmed[_ABOVE if cell.error > 0 else _BELOW] and (
                index == explanation.channel[0] or abs(cell.error) > cell.tolerance
            ):
                channel.is_in_confirmed_fault = True
        cell.is_confirmed = channel.is_in_confirmed_fault > 0
        has_confirmed |= cell.is_confirmed
    return has_confirmed
