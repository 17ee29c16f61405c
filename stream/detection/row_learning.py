"""What a device learns from a scored row, and at what rate."""

from stream.detection import (
    calibration,
    channel,
    expectation,
    standardization,
)
from stream.detection.baseline import (
    earlier_holidays,
    seasonal_profile,
)
from stream.detection.state import (
    DetectorScratch,
    Device,
    DeviceArrays,
)
from stream.detection.terms import nearest_states, regression
from stream.detection.terms.registry import RECONSTRUCTION, REGRESSION
from stream.jit import inner_kernel

#: A fault's first rows are learned from in full, so that routine transients become known.
_TRANSIENT_ROW_COUNT = 3
#: A long fault is learned from in proportion to the device's rows, and in full from this many on.
#: Its values are winsorized, so by then it changes little.
_MATURE_ROW_COUNT = 10_000.0


@inner_kernel
def learn_row(device: Device, own: DeviceArrays, scratch: DetectorScratch, is_live: bool) -> None:
    """History and the warm-up count as normal, apart from outliers. A long live fault does not."""
    row, cells = scratch.row[0], scratch.cells
    row.is_long_fault = (
        is_live and device.in_fault and device.fault_row_count > _TRANSIENT_ROW_COUNT
    )
    for index, cell in enumerate(cells):
        if row.is_holiday and cell.can_alert:
            earlier_holidays.update_range(own.holiday_ranges[index], cell, row)
        if cell.is_confirmed:
            cell.is_informative, row.is_long_fault = False, True
    maturity = min(device.normal_row_count / _MATURE_ROW_COUNT, 1.0)
    row.learning_weight = maturity if row.is_long_fault else 1.0
    device.normal_row_count += not row.is_long_fault
    seasonal_profile.count_row(device.clock, is_live and device.in_fault)
    evidence, has_value = 0.0, False
    for index, cell in enumerate(cells):
        if cell.is_informative:
            expectation.update_range(own.channels[index], cell, row)
            channel.learn_value(
                own.channels[index], own.signals[index], cell, row, scratch.measurements
            )
            evidence += cell.evidence
            has_value = True
    if evidence and not row.is_long_fault:
        calibration.update_typical_peak(device.calibration, evidence)
        own_evidence = scratch.term_evidence[RECONSTRUCTION]
        if own_evidence:
            calibration.update_typical_peak(device.reconstruction_calibration, own_evidence)
    if has_value and not device.in_fault:
        nearest_states.offer_row(device.state_sample, own.channels, cells)
    if has_value and len(cells) > 1 and not row.is_long_fault:
        if not own.regression_row_count[0]:
            for signals in own.signals:
                standardization.reset_signal(signals[REGRESSION])
        own.regression_row_count[0] += 1
        regression.learn_row(
            own.moments, own.weights, own.regression_row_count[0], scratch.z_scores, scratch.matrix
        )
