"""The loop over rows: measure, score, track the fault and learn. Nothing looks ahead."""

from typing import NamedTuple

import numpy as np

from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.scores import ANOMALY_THRESHOLD, ScoreStatus
from stream.config.base import HOUR
from stream.detection import (
    attribution,
    calibration,
    channel,
    expectation,
    fault_tracking,
    feedback,
    input_effects,
    row_learning,
    standardization,
)
from stream.detection.baseline import (
    earlier_holidays,
    seasonal_profile,
)
from stream.detection.channel import WARM_UP_ROW_COUNT
from stream.detection.context import locate_day_bin
from stream.detection.incidents import anomaly
from stream.detection.parameters import DetectorParameters
from stream.detection.state import (
    DetectorScratch,
    DetectorSetup,
    Device,
    DeviceArrays,
    InputArrays,
    RowResult,
    VariantParameters,
)
from stream.detection.terms import nearest_states, reconstruction, regression
from stream.detection.terms.registry import LEVEL, RECONSTRUCTION
from stream.jit import RecordArray, inner_kernel, kernel
from stream.models.reconstruction.inference import HeadArrays, HeadBuffers

_OK, _WARMING_UP, _OFF, _SETTLING, _MUTED, _NO_DATA = map(int, ScoreStatus)
#: For this many rows, a new head's larger errors raise the scale and give no evidence.
_HEAD_TRIAL_ROW_COUNT = 16


class RowBatch(NamedTuple):
    slots: IntArray
    times: IntArray
    #: On a holiday, that of the same time on the previous day of rest.
    local_times: IntArray
    is_holiday: BoolArray
    values: FloatArray
    #: [row, channel]
    is_muted: BoolArray
    #: Each row's entry in `VariantParameters`.
    variant_indices: IntArray
    #: Each row's device entry in the head.
    head_indices: IntArray
    is_history: bool
    #: Outputs [row, channel], filled with NaN: expected values, and half widths of normal ranges.
    expected: FloatArray
    tolerances: FloatArray


class ServedHead(NamedTuple):
    arrays: HeadArrays
    buffers: HeadBuffers
    #: 0 if there is no head.
    content_hash: int


@kernel
def score_rows(
    base_setup: DetectorSetup, variants: VariantParameters, devices: RecordArray,
    fleet: DeviceArrays, inputs: InputArrays, head: ServedHead, scratch: DetectorScratch,
    batch: RowBatch, results: RecordArray, incidents: RecordArray,
) -> None:  # fmt: skip
    """Fill in `results`. Where a row changes an incident, `incidents` gets a copy of it."""
    row, cells = scratch.row[0], scratch.cells
    for index, slot in enumerate(batch.slots):
        setup = DetectorSetup(
            variants.parameters[batch.variant_indices[index]],
            variants.channel_parameters[batch.variant_indices[index]],
            base_setup.input_indices,
            base_setup.term_weights,
        )
        parameters, row.is_holiday, row.step_count = setup.parameters[0], batch.is_holiday[index], 1
        device, result, values = devices[slot], results[index], batch.values[index]
        row.time, row.step_ms, row.is_history = (
            batch.times[index],
            parameters.step_ms,
            batch.is_history,
        )
        result.score = result.reconstruction = np.nan
        result.status = _get_operating_status(device, parameters, row.time, values)
        attribution.clear_explanation(result.explanation)
        if device.incident.was_history and not row.is_history:
            fault_tracking.clear_all_views(fleet.signals[slot])
        if result.status == _OK:
            own = DeviceArrays(
                fleet.channels[slot],
                fleet.signals[slot],
                fleet.moments[slot],
                fleet.weights[slot],
                fleet.regression_row_count[slot],
                fleet.device_feedback[slot],
                fleet.channel_feedback[slot],
                fleet.holiday_ranges[slot],
            )
            for channel_index, cell in enumerate(cells):
                cell.is_muted = batch.is_muted[index, channel_index]
            result.status = _load_row(setup, device, own, scratch, batch.local_times[index], values)
            if len(setup.input_indices):
                input_effects.subtract_effects(setup, inputs, slot, own.channels, cells, values)
            _measure_channels(setup, device, own, scratch)
            if head.content_hash:
                reconstruction.predict_channels(
                    head.arrays,
                    batch.head_indices[index],
                    cells,
                    setup.channel_parameters,
                    head.buffers,
                )
                _try_head(device, own, cells, head.content_hash)
            if len(setup.input_indices):
                input_effects.discard_extrapolations(setup, cells)
            _score_row(setup, device, own, scratch, result)
            expectation.write_expectations(cells, batch.expected[index], batch.tolerances[index])
            if result.status != _NO_DATA:
                if len(setup.input_indices):
                    input_effects.update_curves(setup, inputs, slot, cells, row)
                row_learning.learn_row(
                    device, own, scratch, result.status == _OK and not row.is_history
                )
        elif result.status == _OFF:
            # A machine that was stopped because of its fault no longer has it.
            anomaly.accumulate_evidence(device.incident, parameters, 0.0, 1.0, row, False)
            is_persistent = _has_reportable_change(device, fleet.device_feedback[slot, 0])
            result.event = anomaly.update_incident(device.incident, parameters, is_persistent, row)
        result.history = device.normal_row_count
        result.progress = min(device.normal_row_count / WARM_UP_ROW_COUNT, 1)
        result.in_incident = device.incident.is_open
        if result.event:
            incidents[index] = device.incident


@inner_kernel
def _get_operating_status(
    device: Device, parameters: DetectorParameters, time: int, values: FloatArray
) -> int:
    if parameters.running_channel < 0:
        device.is_off = False
    elif not np.isnan(values[parameters.running_channel]):
        was_off = device.is_off
        device.is_off = values[parameters.running_channel] <= parameters.running_above
        if was_off and not device.is_off:
            device.settling_until = time + parameters.settling_ms
    is_before_mute = device.is_mute_expired and time < device.mute_start_time
    if device.muted_until and time < device.muted_until and not is_before_mute:
        return _MUTED
    if device.is_off:
        return _OFF
    return _SETTLING if device.settling_until and time < device.settling_until else _OK


@inner_kernel
def _load_row(
    setup: DetectorSetup, device: Device, own: DeviceArrays, scratch: DetectorScratch,
    local_time: int, values: FloatArray,
) -> int:  # fmt: skip
    """Advance the clocks and start each cell. Return the row's status."""
    row, has_data, is_warm = scratch.row[0], False, False
    fault_ms = row.time - device.fault_start_time if device.fault_row_count else 0
    seasonal_profile.advance_clock(device.clock, row.step_ms, local_time, fault_ms)
    row.hour = local_time // HOUR % 24
    locate_day_bin(row.half_hour, 48, local_time, row.step_ms)
    locate_day_bin(row.quarter_hour, 96, local_time, row.step_ms)
    row.is_fault, row.fault_row_count = device.in_fault, device.fault_row_count
    has_moved = device.clock.day.learning_rate or device.clock.week.learning_rate
    for index, cell in enumerate(scratch.cells):
        state, signals, parameters = (
            own.channels[index],
            own.signals[index],
            setup.channel_parameters[index],
        )
        if has_moved and state.level.row_count:
            channel.advance_profiles(state, signals[LEVEL], device.clock, row.step_ms)
        cell.can_alert = not parameters.input_only and state.level.row_count >= WARM_UP_ROW_COUNT
        cell.is_like_holiday = cell.is_confirmed = False
        reading = np.nan if cell.is_muted and not parameters.input_only else values[index]
        channel.load_reading(state, signals, cell, parameters, row, reading)
        has_data |= not (parameters.input_only or np.isnan(reading))
        if cell.is_present and cell.can_alert:
            row.step_count = min(row.step_count, cell.step_count) if is_warm else cell.step_count
            is_warm = True
    return _OK if is_warm else _WARMING_UP if has_data else _NO_DATA


@inner_kernel
def _measure_channels(
    setup: DetectorSetup, device: Device, own: DeviceArrays, scratch: DetectorScratch
) -> None:
    """Measure each channel by itself, and then predict it from the others."""
    row, cells = scratch.row[0], scratch.cells
    for index, cell in enumerate(cells):
        if cell.is_present:
            state, parameters = own.channels[index], setup.channel_parameters[index]
            channel.measure_deviation(state, cell, parameters, device.clock, row)
            if row.is_holiday and cell.can_alert:
                earlier_holidays.match_range(own.holiday_ranges[index], cell, row)
                if cell.is_like_holiday:
                    continue
            channel.measure_limits(
                state, cell, parameters, row, setup.term_weights, scratch.measurements
            )
    regression.predict_channels(own.weights, cells, scratch.z_scores)
    nearest_states.predict_channels(device.state_sample, own.channels, cells, scratch.distances)


@inner_kernel
def _try_head(device: Device, own: DeviceArrays, cells: RecordArray, head_hash: int) -> None:
    """Keep the score from jumping when a head with larger errors replaces the previous one."""
    if device.head_hash != head_hash:
        device.head_hash = head_hash
        device.head_trial_row_count = 0 if device.in_fault else _HEAD_TRIAL_ROW_COUNT
    if device.head_trial_row_count:
        device.head_trial_row_count -= 1
        for index, cell in enumerate(cells):
            if not np.isnan(cell.reconstruction_error):
                signal = own.signals[index, RECONSTRUCTION]
                standardization.raise_variance(signal, cell.reconstruction_error)
                cell.reconstruction_error = np.nan


@inner_kernel
def _score_row(
    setup: DetectorSetup, device: Device, own: DeviceArrays, scratch: DetectorScratch,
    result: RowResult,
) -> None:  # fmt: skip
    row, cells, term_evidence = scratch.row[0], scratch.cells, scratch.term_evidence
    parameters, labels = setup.parameters[0], own.device_feedback[0]
    sensitivity, is_learnable = parameters.sensitivity, not row.is_holiday
    total_weight = evidence = limit_ratio = 0.0
    for term in range(len(term_evidence)):
        term_evidence[term] = 0
    for cell in cells:
        if cell.is_present:
            expectation.discard_contradicted_predictions(cell)
    nearest_states.pool_errors(cells)
    for index, cell in enumerate(cells):
        if cell.is_present:
            state, signals = own.channels[index], own.signals[index]
            expectation.set_expectation(state, signals, cell, setup.channel_parameters[index])
            total_weight += channel.weigh_residuals(
                state, signals, cell, row, setup.term_weights, scratch.measurements, term_evidence
            )
            # Thresholds learn from `cell.evidence`, so they do not depend on any sensitivity.
            factor = setup.channel_parameters[index].sensitivity
            evidence += factor * factor * cell.evidence
            limit_ratio = max(limit_ratio, factor * cell.limit_ratio * cell.can_alert)
        is_learnable &= not cell.is_muted
    if result.status == _OK:
        score = calibration.compute_score(device.calibration, evidence, total_weight)
        score = sensitivity * max(score, limit_ratio)
        is_out_of_range = _is_cause_out_of_range(setup, device, cells)
        limit = anomaly.RECOVERY_SCORE if device.in_fault else ANOMALY_THRESHOLD
        device.in_fault = score >= limit or (device.in_fault and is_out_of_range)
        result.score = calibration.add_recent_scores(device.calibration, score)
        if term_evidence[RECONSTRUCTION]:
            result.reconstruction = sensitivity * calibration.compute_score(
                device.reconstruction_calibration, term_evidence[RECONSTRUCTION], 3.0 * len(cells)
            )
        threshold = calibration.get_threshold(device.calibration)
        attribution.explain_score(result.explanation, cells, setup.channel_parameters, threshold)
        is_confirmed = False
        if labels.has_labels:
            score, is_confirmed = _apply_labels(setup, device, own, cells, result, score)
            is_learnable &= labels.change_label != feedback.CONFIRMED
        is_returning = fault_tracking.track_fault(setup, device, own, scratch, is_confirmed)
        score, incident = min(score, 0.9) if is_returning else score, device.incident
        ratio = calibration.get_threshold_ratio(device.calibration)
        if anomaly.accumulate_evidence(incident, parameters, score, ratio, row, is_out_of_range):
            attribution.store_explanation(
                incident.explanation, result.explanation, setup.channel_parameters
            )
        if score >= ANOMALY_THRESHOLD:
            incident.peak_score = max(incident.peak_score, result.score)
        is_persistent = _has_reportable_change(device, labels)
        result.event = anomaly.update_incident(incident, parameters, is_persistent, row)
    result.learnable = is_learnable and result.status != _NO_DATA and not device.in_fault
    row.is_fault, row.fault_row_count = device.in_fault, device.fault_row_count


@inner_kernel
def _apply_labels(
    setup: DetectorSetup, device: Device, own: DeviceArrays, cells: RecordArray, result: RowResult,
    score: float,
) -> tuple[float, bool]:  # fmt: skip
    """Return the score that counts towards an incident, and whether the fault is confirmed."""
    labels, channels = own.device_feedback[0], own.channel_feedback
    if score >= anomaly.RECOVERY_SCORE:
        unlabelled_score = setup.parameters[0].sensitivity * feedback.compute_unlabelled_score(
            labels, channels, cells, setup.channel_parameters, result.explanation,
            calibration.get_threshold(device.calibration), device.fault_row_count,
        )  # fmt: skip
        if score >= ANOMALY_THRESHOLD:
            labels.is_suppressing = unlabelled_score < ANOMALY_THRESHOLD
        score = min(score, unlabelled_score)
    labels.is_suppressing &= device.in_fault or device.fault_row_count > 0
    if not device.has_persistent_change:
        labels.change_label = feedback.FALSE_ALARM if labels.is_suppressing else feedback.NO_LABEL
    is_confirmed = feedback.mark_confirmed_cells(
        labels, channels, cells, result.explanation, device.in_fault
    )
    if is_confirmed:
        device.incident.evidence_threshold_offset = 0
    return score, is_confirmed


@inner_kernel
def _has_reportable_change(device: Device, labels: feedback.DeviceFeedback) -> bool:
    return device.has_persistent_change and labels.change_label != feedback.FALSE_ALARM


@inner_kernel
def _is_cause_out_of_range(setup: DetectorSetup, device: Device, cells: RecordArray) -> bool:
    """Return whether the top channel of the active episode is outside its normal range."""
    if device.incident.is_episode_active:
        for index, cell in enumerate(cells):
            if setup.channel_parameters[index].name_hash == device.incident.explanation.channel[0]:
                return expectation.is_out_of_range(cell)
    return False
