"""Reads simulated files of two sizes, one ten times the other, and compares the CPU time."""

import gzip
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import polars as pl
import xlsxwriter

from stream.config import Config
from stream.sources.files.reader import read_table

CHANNEL_COUNT, DEVICE_COUNT, START_MS = 7, 10, 1_768_262_400_000


def _generate_frame(row_count: int) -> pl.DataFrame:
    """Return ten-minute readings from the 13th of a month, so day and month are unambiguous."""
    values = np.random.default_rng(0).normal(50, 10, (CHANNEL_COUNT, row_count)).round(3)
    times = pl.Series(START_MS + np.arange(row_count) // DEVICE_COUNT * 600_000).cast(
        pl.Datetime("ms")
    )
    devices = "pump-" + pl.Series(np.arange(row_count) % DEVICE_COUNT).cast(pl.String)
    channels = {f"channel_{index}": column for index, column in enumerate(values)}
    return pl.DataFrame({"time": times, "device": devices, **channels})


def _write_spreadsheet_csv(frame: pl.DataFrame, path: Path) -> None:
    text = frame.write_csv(separator=";", decimal_comma=True, datetime_format="%d.%m.%Y %H:%M")
    path.write_text(f"Pumps\n\n{text}", "utf-16", newline="\r\n")


def _write_long_csv(frame: pl.DataFrame, path: Path) -> None:
    lines = frame.unpivot(index=["time", "device"], variable_name="tag")
    lines.sample(fraction=1, shuffle=True, seed=0).write_csv(path)


def _write_xlsx(frame: pl.DataFrame, path: Path) -> None:
    options = {"constant_memory": True, "default_date_format": "yyyy-mm-dd hh:mm"}
    with xlsxwriter.Workbook(path, options) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([frame.columns, *frame.rows()]):
            sheet.write_row(index, 0, row)


_FILE_WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    "CSV": pl.DataFrame.write_csv,
    "CSV, gzip": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode(), 1)),
    "CSV in UTF-16, decimal commas, day first": _write_spreadsheet_csv,
    "CSV, long format, shuffled": _write_long_csv,
    "JSON Lines": pl.DataFrame.write_ndjson,
    "Parquet": pl.DataFrame.write_parquet,
    "xlsx": _write_xlsx,
}


def _get_cpu_seconds() -> float:
    """Return the CPU time of this process and its children, since one converts xlsx."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _measure_cpu_seconds(path: Path, row_count: int) -> float:
    start = _get_cpu_seconds()
    table = read_table(path, Config())
    elapsed = _get_cpu_seconds() - start
    if table.values.shape != (row_count, CHANNEL_COUNT) or np.isnan(table.values).any():
        raise click.ClickException(
            f"Expected {row_count} complete rows, got shape {table.values.shape}"
        )
    return elapsed


@click.command(help=__doc__)
@click.option(
    "--rows", "row_count", default=300_000, show_default=True, help="Rows of the larger file."
)
@click.option("--rounds", "round_count", default=2, show_default=True)
def main(row_count: int, round_count: int) -> None:
    print("| file | MB | readings per CPU second | time, relative to a tenth of the file |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "readings")
        for name, write_file in _FILE_WRITERS.items():
            durations = []
            for count in (row_count // 10, row_count):
                write_file(_generate_frame(count), path)
                durations.append(min(_measure_cpu_seconds(path, count) for _ in range(round_count)))
            print(
                f"| {name} | {path.stat().st_size / 1e6:.0f} "
                f"| {row_count * CHANNEL_COUNT / durations[1]:,.0f} "
                f"| {durations[1] / durations[0]:.1f}x |"
            )


if __name__ == "__main__":
    main()
