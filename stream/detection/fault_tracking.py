"""Follows a device's fault until it ends, becomes the baseline, or is accepted."""

from stream.batches.base import IntArray
from stream.detection import (
    calibration,
    feedback,
    standardization,
)
from stream.detection.baseline import (
    noise_floor,
    persistent_shift,
)
from stream.detection.state import (
    DetectorScratch,
    DetectorSetup,
    Device,
    DeviceArrays,
)
from stream.jit import RecordArray, inner_kernel, kernel

#: Each normal row reduces the length of a fault by this many rows.
_RECOVERY_RATE = 3


@inner_kernel
def track_fault(
    setup: DetectorSetup, device: Device, own: DeviceArrays, scratch: DetectorScratch,
    is_confirmed: bool,
) -> bool:  # fmt: skip
    """Adopt and revert lasting changes. Return whether a channel is returning from one."""
    row = scratch.row[0]
    if not device.fault_row_count:
        device.fault_start_time, device.adoption_count = row.time, 0
    is_counted = device.in_fault and not row.is_history
    device.fault_row_count = max(device.fault_row_count + (1 if is_counted else -_RECOVERY_RATE), 0)
    lasting_row_count = persistent_shift.get_lasting_row_count(device.normal_row_count)
    is_adopting = device.fault_row_count >= lasting_row_count and not is_confirmed
    is_returning = is_lasting = has_moved = False
    for index, cell in enumerate(scratch.cells):
        state, signals, parameters = (
            own.channels[index],
            own.signals[index],
            setup.channel_parameters[index],
        )
        if cell.is_informative and cell.can_alert and not cell.is_suspended:
            if is_counted:
                persistent_shift.track_fault(state, cell, device.fault_row_count)
            if state.level.shift:
                has_moved |= persistent_shift.revert_shift(state, signals, cell, parameters.period)
                is_returning |= state.level.return_row_count > 0
            if is_adopting:
                persistent_shift.adopt_fault(state, signals, cell, device.adoption_count > 0)
        is_lasting |= persistent_shift.has_lasting_change(state, signals) and not cell.is_muted
    if is_adopting:
        device.fault_row_count -= persistent_shift.READOPTION_ROW_COUNT
        device.adoption_count += 1
        labels = own.device_feedback[0]
        if labels.change_label == feedback.FALSE_ALARM and not labels.is_suppressing:
            labels.change_label = feedback.NO_LABEL
    if is_adopting or has_moved:
        clear_all_views(own.signals)
    device.has_persistent_change = is_lasting
    return is_returning or has_moved


@inner_kernel
def clear_all_views(signals_by_channel: RecordArray) -> None:
    """Discard the recent rows from every signal, so that they raise no later score."""
    for signals in signals_by_channel:
        for signal in signals:
            standardization.clear_views(signal)


@kernel
def accept_current_state(
    devices: RecordArray, fleet: DeviceArrays, scratch: DetectorScratch, slots: IntArray
) -> None:
    """Make the current state of each device in `slots` its normal one."""
    row, cell = scratch.row[0], scratch.cells[0]
    for slot in slots:
        device = devices[slot]
        row.is_fault = device.in_fault and device.fault_row_count > 0
        for index, state in enumerate(fleet.channels[slot]):
            cell.variance_floor = noise_floor.get_variance_floor(
                state.noise_floor, state.level.origin
            )
            persistent_shift.accept_channel(
                state, fleet.signals[slot, index], cell, row, scratch.measurements
            )
        device.in_fault = device.has_persistent_change = False
        device.fault_row_count = 0
        calibration.clear_recent_scores(device.calibration)
