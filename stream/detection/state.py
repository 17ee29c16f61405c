"""The detector's stored state, and the array bundles that its kernels take."""

import zlib
from typing import NamedTuple, Self

import numpy as np

from stream.batches.base import Float32Array, FloatArray, IntArray
from stream.config import Config
from stream.detection.baseline.covariate_response import MAX_INPUT_COUNT, InputAxis, ResponseCurve
from stream.detection.baseline.earlier_holidays import HolidayRanges
from stream.detection.baseline.seasonal_profile import SeasonalClock
from stream.detection.calibration import Calibration
from stream.detection.channel import Channel
from stream.detection.context import Cell, RowContext
from stream.detection.feedback import ChannelFeedback, DeviceFeedback
from stream.detection.incidents.anomaly import AnomalyIncident, Explanation
from stream.detection.parameters import build_channel_parameters, build_detector_parameters
from stream.detection.standardization import VIEW_COUNT, Signal
from stream.detection.terms.nearest_states import STATE_COUNT, StateSample
from stream.detection.terms.registry import RESIDUAL_TERM_COUNT, TERMS, Measurement
from stream.detection.terms.regression import BLOCK_SIZE
from stream.jit import Float32, Int32, Record, RecordArray
from stream.state.store import CHANNEL_AXIS, StateField, StateStore


class Device(Record):
    #: Finds the device among those that the reconstruction head was trained on.
    name_hash: int
    #: Rows before these times are muted and settling, respectively. 0 disables each.
    muted_until: int
    settling_until: int
    is_off: bool
    #: The rows that were learned from at the full rate.
    normal_row_count: int
    #: The last row was anomalous, or has not recovered since an anomalous row.
    in_fault: bool
    #: The rows of the current fault, reduced by each normal row since.
    fault_row_count: Int32
    fault_start_time: int
    #: How often the current fault has been adopted as the baseline.
    adoption_count: Int32
    has_persistent_change: bool
    #: Identifies the reconstruction head in use, and counts down the first rows of a new one.
    head_hash: int
    head_trial_row_count: Int32
    clock: SeasonalClock
    state_sample: StateSample
    #: Of the score, and of the reconstruction term alone.
    calibration: Calibration
    reconstruction_calibration: Calibration
    incident: AnomalyIncident
    #: When the mute began. Once it has expired, it covers only the rows from that time on.
    mute_start_time: int
    is_mute_expired: bool


class RowResult(Record):
    """The fields of `Scores` for one row, and the event that it caused."""

    score: Float32
    reconstruction: Float32
    status: int
    history: int
    progress: Float32
    learnable: bool
    in_incident: bool
    event: Int32
    explanation: Explanation


class DetectorSetup(NamedTuple):
    #: One `DetectorParameters` record.
    parameters: RecordArray
    channel_parameters: RecordArray
    #: The indices of the input-only channels that have response curves.
    input_indices: IntArray
    #: [term, view]. A limit term's ratio is multiplied by its first entry.
    term_weights: FloatArray

    @classmethod
    def from_config(cls, config: Config) -> Self:
        channel_parameters = build_channel_parameters(config)
        input_indices = np.flatnonzero(channel_parameters["input_only"])[:MAX_INPUT_COUNT]
        weights = np.array([term.weights or (1,) * VIEW_COUNT for term in TERMS], np.float64)
        return cls(build_detector_parameters(config), channel_parameters, input_indices, weights)


class VariantParameters(NamedTuple):
    """The fields of `DetectorSetup` that `overrides` can change, with a leading variant axis."""

    parameters: RecordArray
    channel_parameters: RecordArray


class DeviceArrays(NamedTuple):
    """The state of all slots or, without the leading slot axis, of one."""

    #: [channel] and [channel, residual term]
    channels: RecordArray
    signals: RecordArray
    #: [channel, channel in its block]
    moments: Float32Array
    weights: Float32Array
    #: [1]: the rows that the regression has learned from.
    regression_row_count: IntArray
    #: [1] and [channel]
    device_feedback: RecordArray
    channel_feedback: RecordArray
    #: [channel], or empty without a calendar.
    holiday_ranges: RecordArray


class InputArrays(NamedTuple):
    """By input, padded to `MAX_INPUT_COUNT` so that the kernels have one signature."""

    #: [slot] and [slot, channel]
    axes: tuple[RecordArray, ...]
    curves: tuple[RecordArray, ...]


class DetectorScratch(NamedTuple):
    #: One `RowContext` record.
    row: RecordArray
    cells: RecordArray
    #: [term]
    measurements: RecordArray
    term_evidence: FloatArray
    #: [channel]
    z_scores: Float32Array
    distances: Float32Array
    matrix: FloatArray

    @classmethod
    def from_channel_count(cls, channel_count: int) -> Self:
        return cls(
            row=np.zeros(1, RowContext.dtype),
            cells=np.zeros(channel_count, Cell.dtype),
            measurements=np.zeros(len(TERMS), Measurement.dtype),
            term_evidence=np.zeros(RESIDUAL_TERM_COUNT),
            z_scores=np.zeros(channel_count, np.float32),
            distances=np.zeros(STATE_COUNT, np.float32),
            matrix=np.zeros((min(channel_count, BLOCK_SIZE),) * 2),
        )


class _DetectionGroup(NamedTuple):
    devices: IntArray
    channels: IntArray
    signals: IntArray


class _RegressionGroup(NamedTuple):
    moments: Float32Array
    weights: Float32Array
    row_count: IntArray


class _ResponseGroup(NamedTuple):
    axis: IntArray
    curves: IntArray


class _FeedbackGroup(NamedTuple):
    device: IntArray
    channels: IntArray


class _HolidayGroup(NamedTuple):
    ranges: IntArray


def _hash_layouts(*record_types: type[Record]) -> int:
    """Return a checksum of the records' fields. State resets when it changes, unless migrated."""
    return zlib.crc32(repr([record_type.dtype.descr for record_type in record_types]).encode())


class DetectorState:
    """If the config's channels change, channels and inputs keep their state by name.

    Only the regression, which depends on their order, starts again.
    """

    def __init__(self, config: Config, store: StateStore, input_indices: IntArray) -> None:
        names = config.channel_names
        self._detection = store.declare_group(
            "detection",
            _DetectionGroup,
            repr((config.step_ms, config.timezone, _hash_layouts(Device, Channel, Signal))),
            devices=StateField((Device.word_count,), np.int64),
            channels=StateField((CHANNEL_AXIS, Channel.word_count), np.int64),
            signals=StateField((CHANNEL_AXIS, RESIDUAL_TERM_COUNT, Signal.word_count), np.int64),
        )
        matrix_field = StateField((len(names), min(len(names), BLOCK_SIZE)), np.float32)
        self._regression = store.declare_group(
            "regression",
            _RegressionGroup,
            repr((names, store.channel_keys)),
            moments=matrix_field,
            weights=matrix_field,
            row_count=StateField((1,), np.int64),
        )
        self._feedback = store.declare_group(
            "feedback",
            _FeedbackGroup,
            repr(_hash_layouts(DeviceFeedback, ChannelFeedback)),
            device=StateField((1, DeviceFeedback.word_count), np.int64),
            channels=StateField((CHANNEL_AXIS, ChannelFeedback.word_count), np.int64),
        )
        self._holidays = None
        if config.calendar.has_holidays:
            self._holidays = store.declare_group(
                "holidays",
                _HolidayGroup,
                repr((config.timezone, _hash_layouts(HolidayRanges))),
                ranges=StateField((CHANNEL_AXIS, HolidayRanges.word_count), np.int64),
            )
        self._responses = [
            store.declare_group(
                f"response:{names[index]}",
                _ResponseGroup,
                repr(_hash_layouts(InputAxis, ResponseCurve)),
                axis=StateField((InputAxis.word_count,), np.int64),
                curves=StateField((CHANNEL_AXIS, ResponseCurve.word_count), np.int64),
            )
            for index in input_indices
        ]

    @property
    def devices(self) -> RecordArray:
        return Device.view_words(self._detection.arrays.devices)

    def get_device_arrays(self) -> DeviceArrays:
        """Return views of the store's arrays, which are valid until the store grows."""
        detection = self._detection.arrays
        channels, signals = (
            Channel.view_words(detection.channels),
            Signal.view_words(detection.signals),
        )
        return DeviceArrays(
            channels,
            signals,
            *self._regression.arrays,
            DeviceFeedback.view_words(self._feedback.arrays.device),
            ChannelFeedback.view_words(self._feedback.arrays.channels),
            HolidayRanges.view_words(self._holidays.arrays.ranges)
            if self._holidays
            else np.zeros((len(channels), 0), HolidayRanges.dtype),
        )

    def get_input_arrays(self) -> InputArrays:
        padding = MAX_INPUT_COUNT - len(self._responses)
        axes = [InputAxis.view_words(group.arrays.axis) for group in self._responses]
        curves = [ResponseCurve.view_words(group.arrays.curves) for group in self._responses]
        return InputArrays((*axes, *(_NO_AXES,) * padding), (*curves, *(_NO_CURVES,) * padding))


_NO_AXES, _NO_CURVES = np.zeros(0, InputAxis.dtype), np.zeros((0, 0), ResponseCurve.dtype)
