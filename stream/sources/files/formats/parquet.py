"""Apache Parquet. pyarrow reads it, since polars rejects UTC offsets and 256-bit decimals."""

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stream.config.file import FileConfig
from stream.errors import UserError
from stream.sources.files.formats.base import FileFormat
from stream.sources.files.raw_table import (
    RawTable,
    check_file_size,
    check_table_shape,
    make_unique_names,
)


def _read_parquet(data: bytes, _file_config: FileConfig) -> RawTable:
    try:
        metadata = pq.read_metadata(pa.BufferReader(data))
        _check_declared_size(metadata, len(data))
        leaves = list(map(metadata.schema.column, range(metadata.num_columns)))
        # Lists are never channels or names, and their length is unbounded.
        paths = list(dict.fromkeys(leaf.path for leaf in leaves if not leaf.max_repetition_level))
        # As dictionaries, repeated strings take no memory until their total size is checked.
        table = pq.ParquetFile(pa.BufferReader(data), read_dictionary=paths).read(paths)
        table.validate(full=True)
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        check_file_size(sum(map(_count_text_bytes, table.columns)), len(data), max_ratio=10_000)
        names = make_unique_names(table.column_names)
        frame = pl.DataFrame(dict(zip(names, map(_convert_column, table.columns), strict=True)))
    except (
        pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError,
        UnicodeError,
    ) as error:  # fmt: skip
        cause = str(error).partition("\n")[0]
        raise UserError(f"the Parquet file is corrupt or truncated ({cause}).") from None
    lists = {
        leaf.path.partition(".list.")[0]: "a list" for leaf in leaves if leaf.max_repetition_level
    }
    return RawTable(frame, format_details={"format": "parquet"}, excluded_columns=lists)


def _check_declared_size(metadata: pq.FileMetaData, file_size: int) -> None:
    """Check the size of the pages, and the cell count, which run-length encoding can inflate."""
    # The metadata of column chunks is not used, since pyarrow aborts the process if it is corrupt.
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    row_count = sum(abs(group.num_rows) for group in groups)
    check_table_shape(row_count, metadata.num_columns)
    check_file_size(sum(abs(group.total_byte_size) for group in groups), file_size)
    check_file_size(row_count * metadata.num_columns, file_size)


def _count_text_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return 0
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(chunk_lengths).as_py() or 0 for chunk_lengths in lengths)


def _convert_column(column: pa.ChunkedArray) -> pl.Series:
    if pa.types.is_dictionary(column.type):
        column = column.cast(
            pa.large_string() if column.type.value_type == pa.string() else column.type.value_type
        )
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    elif pa.types.is_decimal256(column.type):
        column = column.cast(pa.string())
    return pl.Series(column)


FORMAT = FileFormat(
    "Parquet",
    is_text=False,
    matches_content=lambda data: data.startswith(b"PAR1"),
    read_table=_read_parquet,
)
