"""`sensorcast export`"""

from pathlib import Path

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.cli.time_options import parse_past_time
from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.config.base import parse_duration
from stream.errors import UserError

_MAX_PROMETHEUS_STEP_COUNT = 10**8


@sensorcast.command()
@click.argument("config_file", metavar="[CONFIG]", type=options.EXISTING_FILE, required=False)
@click.option("--since", required=True, metavar="TIME", help="As in 3d, or 2030-01-31T18:00.")
@click.option("--until", metavar="TIME", help="The end of the period. Default: none.")
@options.device_pattern_option
@options.make_output_file_option("The Parquet file to write.")
@click.option("--prometheus", "prometheus_url", metavar="URL", help="Read this, not Kafka.")
@click.option("--query", "queries", multiple=True, metavar="QUERY", help="PromQL. Repeatable.")
@click.option("--step", metavar="DURATION", help="The interval between Prometheus's values.")
@click.option(
    "--device-label",
    "device_labels",
    multiple=True,
    metavar="LABEL",
    help="The Prometheus label of the device. Default: the labels that distinguish the series.",
)
@options.pass_config
def export(
    config: Config, since: str, until: str | None, pattern: str, output_file: Path,
    prometheus_url: str | None, queries: tuple[str, ...], step: str | None,
    device_labels: tuple[str, ...],
) -> None:  # fmt: skip
    """Write past readings of the CONFIG's topics, or of Prometheus, to a Parquet file.

    `backtest`, `fit` and `run --history` read the file.
    """
    since_ms = parse_past_time(since, "--since", config)
    until_ms = parse_past_time(until, "--until", config) if until else None
    if until_ms is not None and until_ms <= since_ms:
        raise UserError(f"Invalid --until value {until!r}: it is not after --since {since}.")
    if prometheus_url:
        if not queries or pattern != "*":
            raise UserError("--prometheus requires --query, which also selects the devices.")
        times_ms = _list_step_times(since_ms, until_ms or get_wall_clock_ms(), step, config)

        from stream.investigation.prometheus_export import export_prometheus

        line_count = export_prometheus(
            prometheus_url, queries, output_file, times_ms, device_labels
        )
    else:
        if queries or step or device_labels:
            raise UserError("--query, --step and --device-label require --prometheus URL.")
        if not config.input.topics:
            raise UserError("No input: give a CONFIG with input.topics, or --prometheus URL.")

        from stream.investigation.topic_export import export_topics

        line_count = export_topics(config, output_file, since_ms, until_ms or 2**62, pattern)
    click.echo(f"Wrote {line_count:,} lines to {output_file}.")


def _list_step_times(since_ms: int, until_ms: int, step: str | None, config: Config) -> range:
    """Return the multiples of `step`, or of the config's step, in [`since_ms`, `until_ms`)."""
    try:
        step_ms = parse_duration(step) if step else config.step
    except ValueError as error:
        raise UserError(f"Invalid --step value: {error}.") from None
    if not step_ms:
        raise UserError("--prometheus requires a --step above zero, as in --step 1m.")
    times_ms = range(since_ms + -since_ms % step_ms, until_ms, step_ms)
    if len(times_ms) > _MAX_PROMETHEUS_STEP_COUNT:
        raise UserError(
            f"The period has {len(times_ms):,} steps, but at most {_MAX_PROMETHEUS_STEP_COUNT:,} "
            "are supported. Raise --step, or shorten the period."
        )
    return times_ms
