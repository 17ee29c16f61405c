"""The head's forward pass, as a kernel that the detector calls for each row.

Masking one channel changes the first layer's sum by one term, so the sum is computed once and the
cost of reconstructing every channel is linear in their number.
"""

import math
from typing import NamedTuple

import numpy as np

from stream.batches.base import Float32Array, FloatArray
from stream.jit import inner_kernel

#: Standard scores are compressed logarithmically beyond about this magnitude.
LINEAR_RANGE = 2.0


class HeadArrays(NamedTuple):
    """The head's parameters. Device 0 stands for every device that it was not trained on."""

    #: [channel, hidden]: the first layer's weights for a value, and for its absence.
    value_weights: Float32Array
    mask_weights: Float32Array
    #: [device, hidden]: the first layer's bias, which lets relations differ between devices.
    device_biases: Float32Array
    #: [hidden input, hidden output] and [hidden]
    hidden_weights: Float32Array
    hidden_bias: Float32Array
    #: [channel, hidden] and [channel]
    output_weights: Float32Array
    output_bias: Float32Array
    #: The same for the logarithm of the expected error over the channel's median one.
    spread_weights: Float32Array
    spread_bias: Float32Array
    #: [device, channel]: the units of training. A scale of 0 means that there are none.
    centers: FloatArray
    scales: FloatArray


class HeadBuffers(NamedTuple):
    #: [channel]: compressed standard scores, NaN where absent, and their reconstructions.
    inputs: Float32Array
    outputs: Float32Array
    log_spreads: Float32Array
    #: [hidden]
    first_layer: Float32Array
    second_layer: Float32Array


@inner_kernel
def compress_score(score: float) -> float:
    return LINEAR_RANGE * math.asinh(score / LINEAR_RANGE)


@inner_kernel
def expand_score(value: float) -> float:
    return LINEAR_RANGE * math.sinh(min(max(value / LINEAR_RANGE, -10.0), 10.0))


@inner_kernel
def reconstruct_row(head: HeadArrays, device_index: int, buffers: HeadBuffers) -> None:
    """Set the outputs in `buffers` for each present channel, from a pass in which it is masked."""
    inputs, first, second = buffers.inputs, buffers.first_layer, buffers.second_layer
    width = len(first)
    for unit in range(width):
        first[unit] = head.device_biases[device_index, unit]
    for channel, value in enumerate(inputs):
        weights = head.mask_weights[channel] if np.isnan(value) else head.value_weights[channel]
        factor = np.float32(1) if np.isnan(value) else value
        for unit in range(width):
            first[unit] += factor * weights[unit]
    for channel, value in enumerate(inputs):
        if np.isnan(value):
            continue
        for unit in range(width):
            second[unit] = head.hidden_bias[unit]
        for source in range(width):
            activation = first[source] - value * head.value_weights[channel, source]
            activation += head.mask_weights[channel, source]
            if activation > 0:
                weights = head.hidden_weights[source]
                for unit in range(width):
                    second[unit] += activation * weights[unit]
        total, log_spread = head.output_bias[channel], head.spread_bias[channel]
        for unit in range(width):
            activation = max(second[unit], np.float32(0))
            total += activation * head.output_weights[channel, unit]
            log_spread += activation * head.spread_weights[channel, unit]
        buffers.outputs[channel], buffers.log_spreads[channel] = total, log_spread
