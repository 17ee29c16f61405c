"""The records that describe the current row to the baseline and the terms. None is stored."""

from stream.config.base import DAY
from stream.jit import Int32, Record, inner_kernel


class DayBin(Record):
    """The row's position in a day that is divided into equal bins."""

    index: Int32
    count: Int32
    #: The next step falls into another bin.
    is_last_row: bool


class RowContext(Record):
    """What holds for all channels of the row."""

    time: int
    step_ms: int
    #: Local time of day.
    hour: Int32
    half_hour: DayBin
    quarter_hour: DayBin
    #: The day is a holiday. The times of day and week are then those of a day of rest.
    is_holiday: bool
    #: Steps since the device's previous scored row.
    step_count: float
    #: The row warms the device up and opens no incident.
    is_history: bool
    #: The row is anomalous, or is still near the threshold after an anomalous row. While terms are
    #: measured, this describes the previous row.
    is_fault: bool
    #: The row belongs to a live fault that is longer than a transient.
    is_long_fault: bool
    #: Number of rows of the current fault.
    fault_row_count: Int32
    #: Multiplies learning rates: 1, or less during a long fault.
    learning_weight: float


class Cell(Record):
    """One channel in the row. Values are relative to the channel's origin and lasting shift."""

    is_present: bool
    #: The value is treated as missing, because an operator has muted the channel, or because it
    #: resembles the previous holiday.
    is_muted: bool
    is_like_holiday: bool
    #: The value matches an incident that an operator has confirmed, so it is not learned from.
    is_confirmed: bool
    #: The value describes the process: it may predict other channels, and may be learned from.
    is_informative: bool
    #: An input that determines this channel is outside the range for which its effect is known.
    is_suspended: bool
    #: The deviation from the expected value passes `direction` and `min_deviation`.
    is_reportable: bool
    #: The channel is neither held nor an input, so a repeated value is a fault.
    can_stick: bool
    #: The channel is not an input, and has enough rows for its evidence to count.
    can_alert: bool
    #: The value is one of the first changes of a constant channel, which may be of any size.
    is_first_change: bool
    #: Input channels explain most of its variance.
    has_inputs: bool
    #: Steps since the channel's previous value.
    step_count: float
    reading: float
    origin: float
    value: float
    #: `value` less the effect of the inputs.
    adjusted_value: float
    #: `adjusted_value` less the baseline.
    deviation: float
    #: `adjusted_value` less the daily and weekly cycles.
    deseasonalized_value: float
    #: Long-lived mean and standard deviation of `value`.
    center: float
    scale: float
    #: Standard deviations of `deviation` and of its row-to-row noise.
    deviation_scale: float
    noise_scale: float
    #: Variance that quantization and routine excursions add to every residual.
    variance_floor: float
    #: Variance that this time of day and these input values add to every residual, and the part of
    #: it that is due to a daily routine, which smoothing does not reduce.
    extra_variance: float
    routine_variance: float
    #: Readings up to this magnitude are routine excursions of a channel that rests at 0.
    routine_magnitude: float
    #: `value` less what each predictor gives from the other channels, or NaN with no prediction.
    regression_error: float
    reconstruction_error: float
    neighbor_error: float
    #: The norm of all channels' `neighbor_error`, each in units of its `scale`.
    neighbor_distance: float
    #: The head's expected error in this row over its usual one, at least 1.
    reconstruction_spread: float
    #: `value` less the expected value, and the half width of the normal range.
    error: float
    tolerance: float
    #: Set by a term whose residual is common to all channels: this channel's share of the evidence.
    residual_share: float
    #: Set by a limit term: `value` less the value that the term expects, or NaN.
    limit_error: float
    #: The highest ratio among the limit terms that is reported, or 0, and the index of that term.
    limit_ratio: float
    limit_term: Int32
    #: Set by a term's update: an amount to add to the baseline.
    baseline_correction: float
    #: The channel's evidence, and the index of the term that gave the most.
    evidence: float
    top_term: Int32


@inner_kernel
def locate_day_bin(day_bin: DayBin, max_count: int, local_time: int, step_ms: int) -> None:
    """Set `day_bin` for a day of `max_count` bins, or of one bin per step if those are fewer."""
    count = min(max(DAY // step_ms, 1), max_count)
    position = local_time * count // DAY
    day_bin.index, day_bin.count = position % count, count
    day_bin.is_last_row = (local_time + step_ms) * count // DAY != position
