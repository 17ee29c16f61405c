"""The Arrow tables of a backtest's scores and forecasts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stream.batches.base import Float32Array, FloatArray, IntArray
from stream.batches.forecasts import Forecasts
from stream.batches.results import ScoredBatch
from stream.batches.scores import ANOMALY_THRESHOLD, ScoreStatus
from stream.config import Config

_TIMESTAMP = pa.timestamp("ms", "UTC")
#: Text columns are dictionary-encoded in memory, and read back from the file as plain strings.
_DICTIONARY_STRING = pa.dictionary(pa.int32(), pa.string())
SCORE_SCHEMA = pa.schema(
    {
        "device": pa.string(),
        "time": _TIMESTAMP,
        "score": pa.float32(),
        "anomalous": pa.bool_(),
        "status": pa.string(),
        "top_channel": pa.string(),
        "reconstruction": pa.float32(),
        "model": pa.string(),
        "group": pa.string(),
    }
)
FORECAST_SCHEMA = pa.schema(
    {
        "device": _DICTIONARY_STRING,
        "origin": _TIMESTAMP,
        "lead": pa.int32(),
        "time": _TIMESTAMP,
        "channel": _DICTIONARY_STRING,
        **dict.fromkeys(("value", "lower", "upper"), pa.float64()),
        "group": _DICTIONARY_STRING,
    }
)


def _to_nullable_array(values: FloatArray | Float32Array) -> pa.Array:
    """Return `values` flattened, with null for NaN."""
    return pa.array(values.reshape(-1), from_pandas=True)


def _take_names(names: Sequence[str], indices: IntArray) -> pa.Array:
    """Return the name at each of `indices`, with null for -1."""
    return pa.array(names, pa.string()).take(pa.array(indices, mask=indices < 0))


def build_score_table(batch: ScoredBatch, config: Config) -> pa.Table:
    """Return `batch` with the columns of `scores.parquet`."""
    rows, scores = batch.rows, batch.scores
    return pa.table(
        {
            "device": pa.array(rows.device, pa.string()),
            "time": pa.array(rows.time, _TIMESTAMP),
            "score": _to_nullable_array(scores.score),
            "anomalous": scores.score >= ANOMALY_THRESHOLD,
            "status": _take_names([status.name.lower() for status in ScoreStatus], scores.status),
            "top_channel": _take_names(config.channel_names, scores.channel[:, 0]),
            "reconstruction": _to_nullable_array(scores.reconstruction),
            "model": pa.repeat(pa.scalar(batch.model_id, pa.string()), len(rows)),
            "group": pa.repeat(pa.scalar(batch.group, pa.string()), len(rows)),
        },
        schema=SCORE_SCHEMA,
    )


def build_forecast_table(forecasts: Forecasts, config: Config) -> pa.Table:
    """Return a table of `FORECAST_SCHEMA` with one row per forecast, channel and lead."""
    forecast_count, channel_count, horizon = forecasts.value.shape
    lead = np.arange(1, horizon + 1, dtype=np.int32)
    devices = pa.array(forecasts.device, pa.string()).dictionary_encode()

    def broadcast_column(column: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(column, forecasts.value.shape).reshape(-1)

    origin = forecasts.origin.reshape(forecast_count, 1, 1)
    device_index = broadcast_column(devices.indices.to_numpy()[:, None, None])
    channel_index = broadcast_column(np.arange(channel_count, dtype=np.int32)[:, None])
    columns = {
        "device": pa.DictionaryArray.from_arrays(device_index, devices.dictionary, safe=False),
        "origin": broadcast_column(origin),
        "lead": broadcast_column(lead),
        "time": broadcast_column(origin + lead.astype(np.int64) * config.step_ms),
        "channel": pa.DictionaryArray.from_arrays(channel_index, config.channel_names, safe=False),
        "value": _to_nullable_array(forecasts.value),
        "lower": _to_nullable_array(forecasts.lower),
        "upper": _to_nullable_array(forecasts.upper),
        "group": pa.repeat(pa.scalar(config.group_name, _DICTIONARY_STRING), forecasts.value.size),
    }
    return pa.table(columns, schema=FORECAST_SCHEMA)


def concatenate_tables(schema: pa.Schema, tables: Sequence[pa.Table]) -> pl.DataFrame:
    """Return `tables`, of which there may be none, as one frame with plain string columns."""
    frame = pl.DataFrame(pa.concat_tables(tables or [schema.empty_table()]))
    return frame.cast({pl.Categorical: pl.String}) if schema is FORECAST_SCHEMA else frame


def open_forecast_writer(path: Path) -> pq.ParquetWriter:
    """Return a writer that leaves the float columns uncompressed, as they barely compress."""
    return pq.ParquetWriter(
        path,
        FORECAST_SCHEMA,
        store_schema=False,
        use_dictionary=["device", "channel", "group"],
        compression=dict.fromkeys(["device", "origin", "lead", "time", "channel"], "snappy"),
        write_statistics=False,
        write_batch_size=2**16,
    )
