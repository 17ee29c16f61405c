"""Writes forecasts and bands as JSON, at the precision that `rounding` has chosen.

A JSON library searches for the shortest representation of each float. With a known number of
decimal places, the digits come from a lookup table instead, which is several times faster. Text is
written from the end of the buffer backwards, so no number's length is needed in advance.
"""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream.batches.base import FloatArray, IntArray
from stream.batches.forecasts import Forecasts
from stream.jit import RecordArray, inner_kernel, kernel
from stream.outputs.rounding import MAX_DECIMAL_PLACES, BandArrays, Precision, round_to_units

_ByteArray = NDArray[np.uint8]
#: A view of a `_ByteArray` as overlapping four-byte words, one starting at each byte.
_WordArray = NDArray[np.uint32]

#: The longest text of a float64, a comma, and the bytes that a word may overwrite before it.
_MAX_NUMBER_BYTES = 28
#: Text is written in chunks of about this size, which fit in the CPU cache.
_BUFFER_BYTES = 2**19

#: The four ASCII digits of each number below 10,000.
_DIGIT_WORDS = np.frombuffer("".join(f"{n:04}" for n in range(10_000)).encode(), np.uint32)
_POWERS_OF_TEN = 10 ** np.arange(MAX_DECIMAL_PLACES + 1)
_NULL_WORD = np.frombuffer(b"null", np.uint32)[0]
_COMMA, _MINUS, _POINT, _OPENING_BRACKET = b",-.["


@inner_kernel
def _write_digits(words: _WordArray, end: int, number: int, min_digit_count: int) -> int:
    """Write `number`, zero-padded to `min_digit_count`, before `end`. Return its start index."""
    remainder, position, digit_count = np.uint64(number), end, min_digit_count
    while number >= _POWERS_OF_TEN[np.uint64(digit_count)]:
        digit_count += 1
    while position > end - digit_count:
        position -= 4
        words[np.uint64(position)] = _DIGIT_WORDS[remainder % np.uint64(10_000)]
        remainder //= np.uint64(10_000)
    return end - digit_count


@inner_kernel
def _write_numbers(
    text: _ByteArray, words: _WordArray, position: int, numbers: FloatArray, precision: Precision
) -> int:
    """Write `numbers`, comma-separated, before `position`. Return their start index."""
    scale, decimal_places = precision.scale, precision.decimal_places
    for index in range(len(numbers) - 1, -1, -1):
        number = numbers[np.uint64(index)]
        if math.isnan(number):
            position -= 4
            words[position] = _NULL_WORD
        else:
            units = round_to_units(number, precision)
            integer_part = int(abs(units) / scale)
            fraction = int(abs(units) - integer_part * scale)
            position = _write_digits(words, position, fraction, decimal_places) - 1
            text[np.uint64(position)] = _POINT
            position = _write_digits(words, position, integer_part, 1)
            # To avoid branches, a sign or comma is always written, and overwritten if not needed.
            text[np.uint64(position - 1)] = _MINUS
            position -= int(units < 0)
        text[np.uint64(position - 1)] = _COMMA
        position -= int(index > 0)
    return position


@kernel
def _write_forecasts(
    text: _ByteArray,
    words: _WordArray,
    arrays: BandArrays,
    precisions: RecordArray,
    exact_lists: _ByteArray,
    template: _ByteArray,
    fragment_bounds: IntArray,
    forecast_bounds: IntArray,
) -> None:
    """Write each forecast's numbers between the fragments of `template`; set `forecast_bounds`.

    `exact_lists` is a JSON array of the lists that are not rounded, in the order of the output.
    """
    # The last digit precedes `]]`, and the lists are separated by `],[`.
    exact_index = len(exact_lists) - 3
    position = forecast_bounds[-1] = len(text)
    for forecast in range(len(precisions) - 1, -1, -1):
        for fragment in range(len(fragment_bounds) - 2, -1, -1):
            for index in range(
                fragment_bounds[fragment + 1] - 1, fragment_bounds[fragment] - 1, -1
            ):
                position -= 1
                text[position] = template[index]
            if not fragment:
                break
            channel, array_index = divmod(fragment - 1, 3)
            precision = precisions[forecast, channel]
            if precision.decimal_places:
                numbers = arrays[array_index][forecast, channel]
                position = _write_numbers(text, words, position, numbers, precision)
            else:
                while exact_lists[exact_index] != _OPENING_BRACKET:
                    position -= 1
                    text[position] = exact_lists[exact_index]
                    exact_index -= 1
                exact_index -= 3
        forecast_bounds[forecast] = position


class ForecastJsonWriter:
    """Writes `{channel: {value, lower, upper}}` for forecasts of `channel_names`."""

    def __init__(self, channel_names: Sequence[str]) -> None:
        fragments: list[bytes] = []
        for name in channel_names:
            prefix = b"]}," if fragments else b"{"
            fragments += [
                prefix + msgspec.json.encode(name) + b':{"value":[',
                b'],"lower":[',
                b'],"upper":[',
            ]
        fragments.append(b"]}}")
        #: All text except the numbers.
        self._template = np.frombuffer(b"".join(fragments), np.uint8)
        self._fragment_bounds = np.cumsum([0, *map(len, fragments)])

    def write_channels(self, forecasts: Forecasts, precisions: RecordArray) -> Iterator[memoryview]:
        """Yield the JSON of each forecast. A view is valid only until the next is requested."""
        number_count = 3 * math.prod(forecasts.value.shape[1:])
        max_forecast_bytes = len(self._template) + number_count * _MAX_NUMBER_BYTES
        chunk_length = max(1, min(len(forecasts), _BUFFER_BYTES // max_forecast_bytes))
        text = np.empty(chunk_length * max_forecast_bytes, np.uint8)
        words: _WordArray = np.ndarray(len(text) - 3, np.uint32, text, strides=(1,))
        for start in range(0, len(forecasts), chunk_length):
            chunk = slice(start, start + chunk_length)
            forecast_bounds = np.empty(len(precisions[chunk]) + 1, np.int64)
            arrays = _get_contiguous_arrays(forecasts, chunk)
            _write_forecasts(
                text, words, arrays, precisions[chunk],
                _encode_exact_lists(arrays, precisions[chunk]),
                self._template, self._fragment_bounds, forecast_bounds,
            )  # fmt: skip
            bounds = forecast_bounds.tolist()
            yield from map(text.data.__getitem__, map(slice, bounds, bounds[1:], strict=False))


def _get_contiguous_arrays(forecasts: Forecasts, chunk: slice) -> BandArrays:
    arrays = forecasts.value, forecasts.lower, forecasts.upper
    value, lower, upper = (np.ascontiguousarray(array[chunk], np.float64) for array in arrays)
    return value, lower, upper


def _encode_exact_lists(arrays: BandArrays, precisions: RecordArray) -> _ByteArray:
    """Return a JSON array with the value, lower and upper lists of each unrounded channel."""
    lists = []
    if (is_exact := precisions["decimal_places"] == 0).any():
        numbers = np.stack([array[is_exact] for array in arrays], axis=1)
        lists = numbers.reshape(-1, numbers.shape[2]).tolist()
    return np.frombuffer(msgspec.json.encode(lists), np.uint8)
