"""Measures decoding and windowing together, in each message format, on simulated readings.

    python -m benchmarks.decoding

Times are this thread's CPU time, the minimum over several rounds. Each format is read with the
config that `init` infers for it.
"""

import time
from typing import Any

import click
import numpy as np

from stream.autoconfig.input_detection import detect_input_config
from stream.batches.results import PipelineResults
from stream.config import Config
from stream.sources.messages import MessageDecoder
from stream.state.store import StateStore
from stream.windowing.grid import EventTimeGrid
from testkit.message_formats import (
    MESSAGE_ENCODERS,
    register_reading_schemas,
    serve_schema_registry,
)

START_MS, STEP_MS = 1_767_225_600_000, 60_000
_MessageBatch = tuple[list[Any], list[Any], list[int]]


def _make_batches(
    format_name: str, channels: list[str], device_count: int, row_count: int, batch_size: int
) -> list[_MessageBatch]:
    values = np.random.default_rng(0).normal(50, 10, (row_count, len(channels))).round(3).tolist()
    messages = [
        message
        for row_index, row_values in enumerate(values)
        for message in MESSAGE_ENCODERS[format_name](
            f"line.p{row_index % device_count}",
            START_MS + row_index // device_count * STEP_MS,
            dict(zip(channels, row_values, strict=True)),
        )
    ]
    chunks = [messages[start : start + batch_size] for start in range(0, len(messages), batch_size)]
    return [
        ([v for v, _ in chunk], [k for _, k in chunk], [START_MS] * len(chunk)) for chunk in chunks
    ]


def _measure_cpu_seconds(config: Config, batches: list[_MessageBatch], row_count: int) -> float:
    decoder, results = MessageDecoder(config), PipelineResults()
    grid = EventTimeGrid(config, StateStore(config))
    start = time.thread_time()
    closed_count = sum(
        len(grid.add_readings(decoder.decode(*batch)[0], results)) for batch in batches
    )
    closed_count += len(grid.flush_rows(results))
    elapsed = time.thread_time() - start
    counts = results.input_statistics.reading_counts
    if closed_count != row_count or counts != {"used": row_count * len(config.channels)}:
        raise click.ClickException(f"Expected {row_count} rows, got {closed_count}: {counts}")
    return elapsed


@click.command(help=__doc__)
@click.option("--channels", "channel_count", default=7, show_default=True)
@click.option("--devices", "device_count", default=1000, show_default=True)
@click.option(
    "--rows", "row_count", default=30_000, show_default=True, help="Rows of all devices together."
)
@click.option("--batch", "batch_size", default=2000, show_default=True, help="Messages per batch.")
@click.option("--rounds", "round_count", default=5, show_default=True)
def main(
    channel_count: int, device_count: int, row_count: int, batch_size: int, round_count: int
) -> None:
    channel_names = [f"channel_{index}" for index in range(channel_count)]
    print("| format | messages per second | readings per second | time relative to flat |")
    print("|---|---|---|---|")
    seconds_by_format: dict[str, float] = {}
    with serve_schema_registry() as registry:
        register_reading_schemas(registry, channel_names)
        base_config = Config.from_settings(
            {"step": "1m", "input": {"registry": {"url": registry.url}}}
        )
        for format_name in MESSAGE_ENCODERS:
            batches = _make_batches(format_name, channel_names, device_count, row_count, batch_size)
            config = detect_input_config(*batches[0], base_config)
            seconds = seconds_by_format[format_name] = min(
                _measure_cpu_seconds(config, batches, row_count) for _ in range(round_count)
            )
            message_count = sum(len(values) for values, _, _ in batches)
            print(
                f"| {format_name} | {message_count / seconds:,.0f} "
                f"| {row_count * channel_count / seconds:,.0f} "
                f"| {seconds / seconds_by_format['flat']:.1f}x |"
            )


if __name__ == "__main__":
    main()
