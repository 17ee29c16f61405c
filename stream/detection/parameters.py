"""The detection config as records that kernels can read."""

import zlib

import numpy as np

from stream.batches.channel_schema import ChannelSchema
from stream.config import Config
from stream.errors import UserError
from stream.jit import Record, RecordArray, inner_kernel

_DEFAULT_SETTLING_STEPS = 5
#: An incident counts its rows in single precision, which is exact up to this.
_MAX_ROW_COUNT = 2**24


class DetectorParameters(Record):
    step_ms: int
    sensitivity: float
    #: -1 if the machine always runs.
    running_channel: int
    running_above: float
    settling_ms: int
    #: `open_after` and `resolve_after` as counts of rows, including the first. 0 means adaptive.
    open_row_count: int
    resolve_row_count: int


class ChannelParameters(Record):
    #: Identifies the channel in stored state, because its index can change with the config.
    name_hash: int
    #: 1 for up, -1 for down, 0 for both.
    direction: float
    min_deviation: float
    sensitivity: float
    #: The period of a circular channel, else 0.
    period: float
    input_only: bool
    hold: bool


@inner_kernel
def is_reportable(parameters: ChannelParameters, error: float) -> bool:
    """Return whether `error`, the value less the expected one, passes the channel's settings."""
    return error * parameters.direction >= 0 and abs(error) >= parameters.min_deviation


def build_detector_parameters(config: Config) -> RecordArray:
    """Return an array of one `DetectorParameters` record."""
    step_ms, running = config.step_ms, config.detection.running
    if running.channel is not None and running.channel not in config.channels:
        raise UserError(
            f"Invalid detection.running.channel {running.channel!r}: add it to `channels`."
        )
    parameters = np.zeros(1, DetectorParameters.dtype)
    parameters["step_ms"] = step_ms
    parameters["sensitivity"] = config.detection.sensitivity
    parameters["running_channel"] = (
        -1 if running.channel is None else config.channel_names.index(running.channel)
    )
    parameters["running_above"] = running.above
    parameters["settling_ms"] = (
        _DEFAULT_SETTLING_STEPS * step_ms if running.settling is None else running.settling
    )
    for field, duration_ms in (
        ("open_row_count", config.detection.open_after),
        ("resolve_row_count", config.detection.resolve_after),
    ):
        if duration_ms is not None:
            parameters[field] = min(-(-duration_ms // step_ms) + 1, _MAX_ROW_COUNT)
    return parameters


def build_channel_parameters(config: Config) -> RecordArray:
    """Return one `ChannelParameters` record per channel."""
    channels = config.channels.values()
    parameters = np.zeros(len(channels), ChannelParameters.dtype)
    parameters["name_hash"] = [zlib.crc32(name.encode()) + 1 for name in config.channels]
    parameters["direction"] = [{"both": 0, "up": 1, "down": -1}[c.direction] for c in channels]
    parameters["period"] = ChannelSchema.from_config(config).periods
    for field in ("min_deviation", "sensitivity", "input_only", "hold"):
        parameters[field] = [getattr(channel, field) for channel in channels]
    return parameters
