"""Exports the result of PromQL range queries."""

from collections.abc import Iterator, Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode
from urllib.request import Request, urlopen

import msgspec
import numpy as np
import polars as pl
import urllib3

from stream.config.root import MAX_CHANNELS
from stream.errors import UserError
from stream.investigation.parquet_export import open_parquet_export

#: Prometheus refuses more than 11,000 points per series and request.
_MAX_PAGE_STEP_COUNT = 10_000
#: The first page is short. Later ones are sized for about this many points of all series.
_FIRST_PAGE_STEP_COUNT, _PAGE_POINT_COUNT = 100, 1_000_000
_TIMEOUT_SECONDS = 150
_NAME_LABEL = "__name__"
#: Where several labels would each distinguish the devices, these are preferred, in this order.
_DEVICE_LABELS = ("device", "instance")

type _Labels = dict[str, str]


class _Series(msgspec.Struct):
    metric: _Labels
    #: Seconds and value. A native histogram has none.
    values: list[tuple[float, str]] = []


class _Matrix(msgspec.Struct):
    result: list[_Series] = []


class _Response(msgspec.Struct):
    status: str
    data: _Matrix = msgspec.field(default_factory=_Matrix)
    error: str = ""


def export_prometheus(
    url: str, queries: Sequence[str], path: Path, times_ms: range, device_labels: Sequence[str]
) -> int:
    """Write the values of `queries` at `times_ms`, and return the line count.

    Each metric is a channel. Without `device_labels`, the labels that distinguish a metric's
    series form the device; with them, the other distinguishing labels extend the channel's name.
    """
    series_indices: dict[tuple[tuple[str, str], ...], int] = {}
    with open_parquet_export(path) as export:
        for query in queries:
            default_name = {_NAME_LABEL: query if len(queries) > 1 else "value"}
            for series in _fetch_pages(url, query, times_ms):
                key = tuple(sorted((default_name | series.metric).items()))
                index = series_indices.setdefault(key, len(series_indices))
                seconds, values = np.array(series.values, float).reshape(-1, 2).T
                time = np.rint(1000 * seconds).astype(np.int64)
                frame = pl.DataFrame({"time": time, "value": values, "series": index})
                export.add_readings(frame.filter(np.isfinite(values)))
        if not export.reading_count:
            raise UserError(
                f"The query {', '.join(map(repr, queries))} has no value in the period."
            )
        devices, channels = _name_series([dict(key) for key in series_indices], device_labels)
        channel_names, channel_indices = np.unique(channels, return_inverse=True)
        if len(channel_names) > MAX_CHANNELS:
            raise UserError(
                f"The result has {len(channel_names):,} channels, but at most {MAX_CHANNELS:,} are "
                "supported. Narrow --query, or add a --device-label."
            )
        return export.write_table(
            channel_names.tolist(),
            pl.lit(pl.Series(devices)).gather("series").alias("device"),
            pl.lit(pl.Series(channel_indices)).gather("series").alias("channel"),
        )


def _fetch_pages(url: str, query: str, times_ms: range) -> Iterator[_Series]:
    """Yield the series of consecutive pages of `times_ms`."""
    step_count = _FIRST_PAGE_STEP_COUNT
    while page := times_ms[:step_count]:
        parameters = {"start": page[0] / 1000, "end": page[-1] / 1000, "step": f"{page.step}ms"}
        result = _send_query(url, parameters | {"query": query})
        yield from result
        times_ms = times_ms[step_count:]
        step_count = int(np.clip(_PAGE_POINT_COUNT // max(len(result), 1), 1, _MAX_PAGE_STEP_COUNT))


def _send_query(url: str, parameters: dict[str, object]) -> list[_Series]:
    """Return the result of one range query. Credentials in `url` never appear in an error."""
    try:
        parsed_url = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        parsed_url = urllib3.util.Url()
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
        raise UserError("Invalid --prometheus URL: expected one such as http://localhost:9090.")
    base_url = parsed_url._replace(auth=None, query=None, fragment=None).url.rstrip("/")
    request = Request(f"{base_url}/api/v1/query_range", urlencode(parameters).encode())
    if parsed_url.auth:
        headers = urllib3.make_headers(
            basic_auth=unquote(parsed_url.auth), basic_auth_encoding="utf-8"
        )
        request.add_unredirected_header("Authorization", headers["authorization"])
    try:
        with urlopen(request, timeout=_TIMEOUT_SECONDS) as connection:
            status, body = connection.status, connection.read()
    except HTTPError as error:
        status, body = error.code, error.read(2**16)
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"Cannot reach Prometheus at {base_url}: {cause}.") from None
    try:
        response = msgspec.json.decode(body, type=_Response)
    except msgspec.DecodeError:
        raise UserError(
            f"{base_url} answered HTTP {status} without a Prometheus result. Check --prometheus."
        ) from None
    if response.status != "success":
        raise UserError(f"Prometheus refused the query {parameters['query']!r}: {response.error}")
    return response.data.result


def _name_series(
    series: list[_Labels], device_labels: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the device and the channel of each series. No two series get the same pair."""

    def count_distinct(labels: Sequence[str]) -> int:
        return len({tuple(map(each.get, (_NAME_LABEL, *labels))) for each in series})

    all_labels = sorted({label for each in series for label in each} - {_NAME_LABEL})
    if unknown_labels := set(device_labels).difference(all_labels):
        raise UserError(
            f"No series has the --device-label {unknown_labels.pop()!r}. "
            f"Their labels are: {', '.join(all_labels) or 'none'}."
        )
    preferred_labels = [label for label in _DEVICE_LABELS if label in all_labels]
    other_labels = [
        label
        for label in dict.fromkeys(preferred_labels + all_labels)
        if label not in device_labels
    ]
    for label in other_labels[::-1]:
        remaining_labels = [each for each in other_labels if each != label]
        if count_distinct([*device_labels, *remaining_labels]) == len(series):
            other_labels = remaining_labels
    if not device_labels:
        device_labels, other_labels = other_labels, []
    if not device_labels:
        # Each metric has one series. A label that all of them share still names their device.
        shared = (each for each in preferred_labels if len({s.get(each) for s in series}) == 1)
        device_labels = list(shared)[:1]
    devices = [
        "/".join(each.get(label, "") for label in device_labels) or "device" for each in series
    ]
    channels = [
        each[_NAME_LABEL]
        + "".join(f"[{label}:{each[label]}]" for label in other_labels if label in each)
        for each in series
    ]
    return devices, channels
