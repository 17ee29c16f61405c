"""Writes readings that arrive in any order as one wide Parquet table, in bounded memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from stream.errors import UserError

#: Readings per spill file, and approximately per row group of the output.
_CHUNK_READING_COUNT = 2**20
#: Every n-th reading's time is retained, to divide the time range into equally large parts.
_TIME_SAMPLE_STRIDE = 256
#: Bounds the cells of one wide row group, which has a null for every channel that a line lacks.
_MAX_CHUNK_CELL_COUNT = 2**25
#: Marks a text column of the readings, such as a label, that is copied to their line.
TEXT_PREFIX = "text:"


class ParquetExport:
    """Spills readings to a directory. `write_table` then pivots one time range after another."""

    def __init__(self, path: Path, spill_directory: Path) -> None:
        self._path, self._spill_directory = path, spill_directory
        self._buffer: list[pl.DataFrame] = []
        self._spill_paths: list[Path] = []
        self._sampled_times: list[int] = []
        self.reading_count = self._spilled_count = 0

    def add_readings(self, readings: pl.DataFrame) -> None:
        """Add a frame with `time`, `value` and the columns that identify the series."""
        self._buffer.append(readings)
        self.reading_count += len(readings)
        if self.reading_count - self._spilled_count >= _CHUNK_READING_COUNT:
            self._spill_buffer()

    def write_table(self, channels: Sequence[str], *columns: pl.Expr) -> int:
        """Write a line for each device and time, and return the number of lines.

        `columns` derive `device` and `channel` (an index into `channels`) if the readings lack
        them. Different values of one channel at one time are all kept, on lines of their own.
        """
        if reserved_names := {"time", "device"}.intersection(channels):
            raise UserError(f"Cannot export the channel {reserved_names.pop()!r}: reserved name.")
        self._spill_buffer()
        chunk_length = min(_CHUNK_READING_COUNT, _MAX_CHUNK_CELL_COUNT // len(channels))
        stride = max(chunk_length // _TIME_SAMPLE_STRIDE, 1)
        bounds = np.unique(np.sort(self._sampled_times)[stride::stride]).tolist()
        readings = pl.scan_parquet(self._spill_paths, glob=False).with_columns(*columns)
        partial_path, line_count = self._spill_directory / "table.parquet", 0
        schema = _pivot_readings(readings.head(0).collect(), channels).to_arrow().schema
        with pq.ParquetWriter(partial_path, schema, compression="zstd") as writer:
            for start, end in pairwise([-(2**62), *bounds, 2**62]):
                chunk = readings.filter(pl.col("time").is_between(start, end, "left")).collect()
                table = _pivot_readings(chunk, channels).to_arrow()
                writer.write_table(table)
                line_count += len(table)
        partial_path.replace(self._path)
        return line_count

    def _spill_buffer(self) -> None:
        if self._buffer:
            readings = pl.concat(self._buffer).sort("time", maintain_order=True)
            self._sampled_times += readings["time"].gather_every(_TIME_SAMPLE_STRIDE).to_list()
            self._spill_paths.append(self._spill_directory / f"{len(self._spill_paths)}.parquet")
            readings.write_parquet(self._spill_paths[-1], row_group_size=2**15)
            self._buffer, self._spilled_count = [], self.reading_count


@contextmanager
def open_parquet_export(path: Path) -> Iterator[ParquetExport]:
    """Yield an export that spills beside `path`, and replaces `path` only when it is complete."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".export-") as directory:
            yield ParquetExport(path, Path(directory))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from None


def _pivot_readings(readings: pl.DataFrame, channels: Sequence[str]) -> pl.DataFrame:
    text_columns = [name for name in readings.columns if name.startswith(TEXT_PREFIX)]
    series_and_time = "time", "device", *text_columns, "channel"
    line_key = *series_and_time[:-1], "occurrence"
    occurrence: Any = pl.int_range(pl.len()).over(series_and_time)
    if "fold" in readings.columns:
        # The second reading at a local time that occurs twice belongs to the later instant.
        readings = readings.with_columns(pl.col("time") + pl.col("fold") * (occurrence > 0))
    readings = readings.unique([*series_and_time, "value"], maintain_order=True)
    readings = readings.with_columns(occurrence=occurrence).sort(line_key)
    line_index = readings.select(pl.struct(line_key).rle_id()).to_series()
    lines = readings.filter(line_index.is_first_distinct())
    values = np.full((len(channels), len(lines)), np.nan)
    values[readings["channel"].to_numpy(), line_index.to_numpy()] = readings["value"].to_numpy()
    return pl.DataFrame(
        {
            "time": lines["time"].cast(pl.Datetime("ms", "UTC")),
            "device": lines["device"],
            **{name.removeprefix(TEXT_PREFIX): lines[name] for name in text_columns},
            **dict(zip(channels, values, strict=True)),
        },
        nan_to_null=True,
    )
