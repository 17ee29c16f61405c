"""Converts polars and pandas data frames to flat polars frames."""

from typing import Any

import polars as pl

from stream.errors import UserError
from stream.sources.files.raw_table import make_unique_names
from stream.sources.timestamps import MIN_EPOCH_SECONDS


def convert_to_polars(frame: Any) -> pl.DataFrame:
    """Return `frame` with flat columns, including a pandas index that is not a row number."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return flatten_structs(frame.lazy().collect())
    if not hasattr(frame, "reset_index"):
        raise UserError(f"expected a polars or pandas data frame, got {type(frame).__name__}.")
    has_integer_index = frame.index.names == [None] and frame.index.dtype.kind in "iu"
    has_row_number_index = has_integer_index and not frame.index.min() >= MIN_EPOCH_SECONDS
    if not has_row_number_index or frame.ndim == 1:
        is_index_a_column = frame.index.name in getattr(frame, "columns", ())
        frame = frame.reset_index(drop=is_index_a_column, allow_duplicates=True)
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    names = make_unique_names(".".join(filter(None, map(str, parts))) for parts in levels)
    return pl.DataFrame(
        {name: _convert_pandas_column(frame.iloc[:, index]) for index, name in enumerate(names)}
    )


def _convert_pandas_column(column: Any) -> pl.Series:
    """Convert through numpy, because polars' own conversion rejects mixed object columns."""
    kind = column.dtype.kind
    # `column.dt.tz` raises for Arrow dates, so the time zone is read from the dtype.
    if kind == "M" and getattr(getattr(column.dtype, "pyarrow_dtype", column.dtype), "tz", None):
        utc_times = column.dt.tz_convert(None).to_numpy("datetime64[us]")
        return pl.Series(utc_times).dt.replace_time_zone("UTC")
    if kind in "Mm":
        return pl.Series(column.to_numpy(f"{kind}8[us]"))
    if kind in "iu" and not column.hasnans:
        return pl.Series(column.to_numpy(f"{kind}8"))
    if kind in "iufb":
        return pl.Series(column.to_numpy("f8", na_value=float("nan")), nan_to_null=True)
    return pl.Series(
        column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String
    )


def flatten_structs(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with nested fields as columns with dotted names."""
    leaves = []
    stack = [(column.name, column) for column in reversed(frame.get_columns())]
    while stack:
        name, column = stack.pop()
        if column.dtype == pl.Struct:
            fields = reversed(column.struct.unnest().get_columns())
            stack += [(f"{name}.{field.name}", field) for field in fields]
        else:
            leaves.append((name, column))
    names = make_unique_names(name for name, _ in leaves)
    return pl.DataFrame({name: column for name, (_, column) in zip(names, leaves, strict=True)})
