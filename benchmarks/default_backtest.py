"""The CPU time of the `backtest` command with default settings, start-up and training included.

python -m benchmarks.default_backtest --data DIR

The input is a server's 12,960 rows of 19 channels, and then half its rows and half its channels.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.card_speed import measure_plain_rate
from benchmarks.protocols import create_argument_parser
from stream.models.base import Architecture
from stream.process.thread_limits import limit_to_one_thread


def measure_backtest(frame, directory):
    """Return the CPU seconds of a backtest of `frame`, two thirds of which are history."""
    frame.write_parquet(path := directory / "input.parquet")
    options = ["--train-rows", str(2 * len(frame) // 3), "--label", "anomaly", "--out", directory]
    start_time = sum(os.times()[2:4])
    command = [sys.executable, "-m", "stream", "backtest", path, *options]
    subprocess.run(command, check=True, capture_output=True)
    return sum(os.times()[2:4]) - start_time


def main():
    data_directory = create_argument_parser(__doc__).parse_args().data
    limit_to_one_thread()
    frame = pl.read_parquet(data_directory / "servers/asd-omi-1.parquet")
    channels = frame.drop("time", "anomaly").columns
    plain_rate = measure_plain_rate(Architecture(channels=7, context=96, horizon=96))
    for part in (frame, frame.tail(len(frame) // 2), frame.drop(channels[len(channels) // 2 :])):
        with tempfile.TemporaryDirectory() as directory:
            seconds = measure_backtest(part, Path(directory))
        print(
            f"{len(part):,} rows, {part.width - 2} channels: {seconds:.1f} s, "
            f"{seconds * plain_rate / len(part):.1f} plain windows of 7 channels a row"
        )


if __name__ == "__main__":
    main()
