"""Encodes the keys and values of the scores, forecasts, alerts and dead-letter topics."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise, repeat
from typing import Any

import msgspec
import numpy as np

from stream.batches.alerts import Alert, Cause
from stream.batches.base import Float32Array, FloatArray
from stream.batches.forecasts import Forecasts
from stream.batches.readings import Labels, Rejection
from stream.batches.results import ScoredBatch
from stream.batches.scores import ANOMALY_THRESHOLD, Scores
from stream.batches.truncated_value import TruncatedValue
from stream.config import Config
from stream.jit import RecordArray
from stream.outputs.forecast_json import ForecastJsonWriter
from stream.outputs.message_types import SCORE_STATUS_NAMES, DeadLetter, Forecast, Score
from stream.outputs.rounding import choose_precisions, round_normal_ranges

_KeysAndValues = tuple[list[bytes], list[bytes]]

#: Maximum length of a dead letter's `key`, `device`, `detail` and `text`.
_MAX_EXCERPT_LENGTH = 1000
#: Reserved in each part of a split forecast for the digits of `part`, `parts` and `first_lead`.
_PART_NUMBERING_BYTES = 32

_encode_json = msgspec.json.Encoder().encode


class OutputEncoder:
    """Limits the key plus value of each forecast and dead letter to `max_message_bytes`."""

    def __init__(self, config: Config, max_message_bytes: int) -> None:
        self._step_ms, self._max_message_bytes = config.step_ms, max_message_bytes
        self._channel_names = np.array(config.channel_names, object)
        self._status_names = np.array(SCORE_STATUS_NAMES, object)
        self._forecast_writer = ForecastJsonWriter(config.channel_names)

    def encode_scores(self, batch: ScoredBatch) -> _KeysAndValues:
        """Return the keys and values of one message per row."""
        scores, devices = batch.scores, batch.rows.device.tolist()
        messages = _build_structs(
            Score,
            device=devices,
            time=batch.rows.time.tolist(),
            score=_floor_significant_digits(scores.score).tolist(),
            anomalous=(scores.score >= ANOMALY_THRESHOLD).tolist(),
            status=self._status_names[scores.status].tolist(),
            model=repeat(batch.model_id),
            reconstruction=_floor_significant_digits(scores.reconstruction).tolist(),
            progress=_floor_significant_digits(scores.progress).tolist(),
            history=scores.history.tolist(),
            channels=self._build_contributions(scores),
            group=repeat(batch.group),
            labels=batch.labels or repeat({}),
        )
        return list(map(str.encode, devices)), list(map(_encode_json, messages))

    def encode_forecasts(self, batch: ScoredBatch) -> _KeysAndValues:
        """Return the keys and values of one message per forecast, or several if it is too large."""
        forecasts = batch.forecasts
        precisions = choose_precisions((forecasts.value, forecasts.lower, forecasts.upper))
        keys = list(map(str.encode, forecasts.device))
        labels = dict(zip(batch.rows.device, batch.labels, strict=True)) if batch.labels else {}
        messages = self._build_forecast_messages(forecasts, precisions, batch, labels)
        values = list(map(_encode_json, messages))
        sizes = np.fromiter(map(len, keys), np.int64) + np.fromiter(map(len, values), np.int64)
        # In reverse order, so that inserting parts does not shift the remaining indices.
        for index in np.flatnonzero(sizes > self._max_message_bytes)[::-1]:
            item = slice(index, index + 1)
            forecast, item_precisions = forecasts[item], precisions[item]
            (message,) = self._build_forecast_messages(forecast, item_precisions, batch, labels)
            parts = self._split_forecast(forecast, item_precisions, message, sizes[index])
            keys[item], values[item] = keys[item] * len(parts), parts
        return keys, values

    def encode_alerts(self, alerts: Sequence[Alert]) -> _KeysAndValues:
        """Return the keys and values of one message per alert."""
        return [alert.device.encode() for alert in alerts], list(map(_encode_json, alerts))

    def encode_dead_letter(
        self,
        rejection: Rejection,
        *,
        value: bytes | None = None,
        key: bytes | None = None,
        topic: str | None = None,
        partition: int | None = None,
        offset: int | None = None,
        timestamp: int | None = None,
    ) -> tuple[bytes | None, bytes]:
        """Return a key (the device if known, else the input's `key`) and a value.

        The keyword arguments describe the rejected input record, if it is still available.
        """
        excerpt = slice(min(_MAX_EXCERPT_LENGTH, self._max_message_bytes // 64))
        letter = DeadLetter(
            reason=rejection.reason,
            detail=rejection.detail[excerpt],
            device=rejection.device and rejection.device[excerpt],
            topic=topic,
            partition=partition,
            offset=offset,
            timestamp=timestamp,
            text=None if value is None else value[excerpt].decode(errors="backslashreplace"),
            size=None if value is None else len(value),
            sha256=None if value is None else _compute_sha256(value),
            cut=False,
            key=key and key[excerpt],
            value=None,
        )
        output_key = letter.device.encode() if letter.device else letter.key
        used_bytes = len(output_key or b"") + len(_encode_json(letter))
        # Base64 encodes three bytes as four.
        letter.value = value and value[: max(0, self._max_message_bytes - used_bytes) // 4 * 3]
        letter.cut = (letter.key, letter.value) != (key, value) or isinstance(value, TruncatedValue)
        return output_key, _encode_json(letter)

    def _build_contributions(self, scores: Scores) -> Iterator[list[Cause]]:
        """Return the top channels of each row."""
        is_present = scores.channel >= 0
        actual = scores.actual[is_present]
        expected, lower, upper = round_normal_ranges(
            actual,
            (scores.expected[is_present], scores.lower[is_present], scores.upper[is_present]),
        ).tolist()
        contributions = list(
            _build_structs(
                Cause,
                channel=self._channel_names[scores.channel[is_present]].tolist(),
                share=scores.share[is_present].astype(np.float64).round(4).tolist(),
                actual=actual.tolist(),
                expected=expected,
                lower=lower,
                upper=upper,
            )
        )
        ends = is_present.sum(1).cumsum().tolist()
        return map(contributions.__getitem__, map(slice, chain([0], ends), ends, strict=False))

    def _build_forecast_messages(
        self,
        forecasts: Forecasts,
        precisions: RecordArray,
        batch: ScoredBatch,
        labels_by_device: dict[str, Labels],
    ) -> Iterator[Forecast]:
        """Return one unsplit message per forecast, each valid only until the next is requested."""
        return _build_structs(
            Forecast,
            device=forecasts.device.tolist(),
            origin=forecasts.origin.tolist(),
            step=repeat(self._step_ms),
            model=repeat(batch.model_id),
            group=repeat(batch.group),
            labels=map(labels_by_device.get, forecasts.device.tolist(), repeat({}), strict=False),
            network=forecasts.network.tolist(),
            part=repeat(1),
            parts=repeat(1),
            first_lead=repeat(1),
            channels=map(msgspec.Raw, self._forecast_writer.write_channels(forecasts, precisions)),
        )

    def _split_forecast(
        self,
        forecast: Forecasts,
        precisions: RecordArray,
        message: Forecast,
        unsplit_bytes: int,
    ) -> list[bytes]:
        """Return the unsplit `message` in parts: groups of channels, or lead ranges of one."""
        envelope_bytes = unsplit_bytes - len(message.channels) + _PART_NUMBERING_BYTES
        available_bytes = max(1, self._max_message_bytes - envelope_bytes)

        def split_tile(channels: range, leads: range, size: int) -> Iterator[tuple[int, bytes]]:
            """Yield the first lead and the JSON of each part of a tile of `size` bytes."""
            part_count = math.ceil(size / available_bytes)
            if len(channels) > 1:
                tiles = [(subrange, leads) for subrange in _split_range(channels, part_count)]
            else:
                tiles = [(channels, subrange) for subrange in _split_range(leads, part_count)]
            for tile_channels, tile_leads in tiles:
                text = self._encode_tile(forecast, precisions, tile_channels, tile_leads)
                if len(text) <= available_bytes or len(tile_channels) * len(tile_leads) == 1:
                    yield tile_leads.start + 1, text
                else:
                    yield from split_tile(tile_channels, tile_leads, len(text))

        _, channel_count, horizon = forecast.value.shape
        parts = list(split_tile(range(channel_count), range(horizon), len(message.channels)))
        return [
            _encode_json(
                msgspec.structs.replace(
                    message,
                    part=part,
                    parts=len(parts),
                    first_lead=lead,
                    channels=msgspec.Raw(text),
                )
            )
            for part, (lead, text) in enumerate(parts, 1)
        ]

    def _encode_tile(
        self, forecast: Forecasts, precisions: RecordArray, channels: range, leads: range
    ) -> bytes:
        """Return the JSON of the `channels` field of one forecast, limited to the given indices."""
        index = np.s_[:, channels.start : channels.stop, leads.start : leads.stop]
        tile = replace(
            forecast,
            value=forecast.value[index],
            lower=forecast.lower[index],
            upper=forecast.upper[index],
        )
        (text,) = ForecastJsonWriter(self._channel_names[channels].tolist()).write_channels(
            tile, precisions.take(channels, axis=1)
        )
        return bytes(text)


def _build_structs[Message: msgspec.Struct](
    struct_type: type[Message], **columns: Iterable[Any]
) -> Iterator[Message]:
    """Return one struct per element of the shortest column. `map` keeps the loop in C."""
    return map(
        struct_type, *(columns[name] for name in struct_type.__struct_fields__), strict=False
    )


def _floor_significant_digits(values: Float32Array) -> FloatArray:
    """Round down to seven significant digits, so that no score rounds up to 1 or down to 0."""
    magnitude = np.abs(values, dtype=np.float64)
    has_exponent = (magnitude > 0) & (magnitude < np.inf)
    exponent = np.floor(np.log10(magnitude, out=np.zeros_like(magnitude), where=has_exponent))
    scale = 10 ** (6 - exponent)
    return np.floor(values * scale) / scale


def _split_range(indices: range, count: int) -> list[range]:
    """Return `indices` as `min(count, len(indices))` consecutive ranges of nearly equal length."""
    count = min(count, len(indices))
    bounds = [len(indices) * index // count for index in range(count + 1)]
    return [indices[start:stop] for start, stop in pairwise(bounds)]


def _compute_sha256(value: bytes) -> str:
    return value.sha256 if isinstance(value, TruncatedValue) else hashlib.sha256(value).hexdigest()
