"""Deviations that are always normal: one quantization step, and routine excursions from zero."""

from stream.jit import Float32, Int32, Record, inner_kernel

#: Until a channel has changed this often, its smallest change may be a fault, not its resolution.
_MIN_CHANGE_COUNT = 10
#: This many consecutive changes of one size, within the channel's usual range, are its resolution
#: even if it was once finer.
_EQUAL_CHANGE_COUNT = 4
_MAX_STEP_SIGMAS = 3.0
#: Standard deviation granted per quantization step.
_STEP_SHARE = 0.4
#: A channel is intermittent if it is exactly 0 in this share of its rows.
_MIN_ZERO_SHARE = 0.5
#: An excursion from 0 is routine up to this multiple of the second largest recent one.
_EXCURSION_MARGIN = 1.25
#: Factor by which the largest excursions decay at each new one.
_EXCURSION_DECAY = 0.97


class NoiseFloor(Record):
    previous_reading: float
    #: The smallest change seen.
    resolution: float
    last_change: Float32
    equal_change_count: Int32
    change_count: Int32
    row_count: Int32
    zero_share: Float32
    #: Peak magnitudes of the current excursion from 0, and of the two largest recent ones.
    excursion_peak: Float32
    largest_peak: Float32
    second_peak: Float32


@inner_kernel
def add_reading(floor: NoiseFloor, reading: float, variance: float) -> bool:
    """Record `reading`. Return whether it is one of the first changes, which may be of any size.

    `variance` is the channel's long-lived one.
    """
    change = abs(reading - floor.previous_reading) if floor.row_count else 0.0
    if change:
        is_equal = abs(change - floor.last_change) < 1e-3 * change
        floor.equal_change_count = min(floor.equal_change_count + 1, 2**30) if is_equal else 1
        is_step = (
            floor.equal_change_count >= _EQUAL_CHANGE_COUNT
            and change**2 < _MAX_STEP_SIGMAS**2 * variance
        )
        if is_step or change < floor.resolution or not floor.change_count:
            floor.resolution = change
        floor.last_change = change
        floor.change_count = min(floor.change_count + 1, _MIN_CHANGE_COUNT)
    floor.previous_reading, floor.row_count = reading, min(floor.row_count + 1, 4000)
    floor.zero_share += ((reading == 0) - floor.zero_share) / floor.row_count
    if reading:
        floor.excursion_peak = max(floor.excursion_peak, abs(reading))
    elif floor.excursion_peak:
        runner_up = min(floor.excursion_peak, floor.largest_peak)
        floor.second_peak = max(_EXCURSION_DECAY * floor.second_peak, runner_up)
        floor.largest_peak = max(_EXCURSION_DECAY * floor.largest_peak, floor.excursion_peak)
        floor.excursion_peak = 0
    return change > 0 and floor.change_count <= 2


@inner_kernel
def get_variance_floor(floor: NoiseFloor, origin: float) -> float:
    """Return the variance floor. For a channel that has always been 0, any change exceeds it."""
    step = floor.resolution
    if floor.change_count >= _MIN_CHANGE_COUNT or _is_last_digit(step, origin):
        scale = max(1e-13 * abs(origin), _STEP_SHARE * step)
    else:
        scale = max(0.01 * abs(origin), step / 8)
    return max(scale * scale, 1e-60)


@inner_kernel
def get_routine_magnitude(floor: NoiseFloor) -> float:
    """Return the magnitude up to which an intermittent channel's readings are routine, or 0."""
    return _EXCURSION_MARGIN * floor.second_peak if floor.zero_share > _MIN_ZERO_SHARE else 0.0


@inner_kernel
def _is_last_digit(step: float, origin: float) -> bool:
    """Return whether `step` is a unit fraction, such as 1 or 0.5, that is small beside `origin`."""
    if not 0.01 * abs(origin) < _STEP_SHARE * step <= 0.1 * abs(origin):
        return False
    return step < 1.001 and abs(1 / step - round(1 / step)) < 1e-3
