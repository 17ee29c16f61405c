"""`sensorcast backtest`"""

from pathlib import Path
from typing import Any

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config


@sensorcast.command()
@options.file_argument
@click.option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The output directory.",
)
@options.config_option
@options.model_option
@options.make_train_rows_option(
    "Each device's first N rows are history; later rows are streamed and evaluated."
)
@click.option(
    "--label", metavar="COLUMN", help="A column of anomaly labels, for detection metrics."
)
@click.option("--forecasts", is_flag=True, help="Also write every forecast to forecasts.parquet.")
@options.pass_config
def backtest(
    config: Config,
    file: Path,
    output_directory: Path,
    model_file: Path | None,
    train_rows: int | None,
    label: str | None,
    forecasts: bool,
) -> None:
    """Stream a file through the live engine, and report scores and metrics."""
    from stream.api_arguments import resolve_config_and_model
    from stream.backtest.grouped_backtest import GroupedBacktest
    from stream.backtest.output_files import write_backtest
    from stream.process.memory import retain_freed_memory
    from stream.process.thread_limits import limit_to_one_thread
    from stream.sources.files.reader import read_group_tables

    limit_to_one_thread()
    retain_freed_memory()
    config, versions = resolve_config_and_model(config, model_file)
    runner = GroupedBacktest(read_group_tables(file, config, label), versions, train_rows)
    summary = write_backtest(runner, output_directory, write_forecasts=forecasts).summary
    for name, group_summary in summary.get("groups", {"": summary}).items():
        heading = [f"Group {name}:"] if name else []
        click.echo(("\n  " if name else "\n").join(heading + _format_summary(group_summary)))
    click.echo(f"Open {output_directory / 'report.html'} for the plots.")


def _format_summary(summary: dict[str, Any]) -> list[str]:
    rows, errors, detection = summary["rows"], summary["errors"], summary.get("detection", {})
    incident_count, coverage = sum(summary["incidents"].values()), summary["coverage"]["all_leads"]
    lines = [
        f"Rows streamed: {rows['streamed']:,}. Devices: {summary['devices']:,}. "
        f"Channels: {len(summary['channels'])}. Step: {summary['step']}.",
        f"Anomalous rows: {rows['anomalous']:,}. Incidents: {incident_count:,}.",
    ]
    if errors["forecast"]["mae"] is not None:
        maes = ", ".join(
            f"{name.replace('_', ' ')} {error['mae']:.3f}" for name, error in errors.items()
        )
        lines.append(f"MAE in standard deviations: {maes}. In the 90% band: {coverage:.1%}.")
    if detection.get("average_precision") is not None:
        caught, labelled = detection["incidents_caught"], detection["incidents_labelled"]
        lines.append(
            f"Average precision {detection['average_precision']:.3f}, F1 {detection['f1']:.3f}, "
            f"{caught} of {labelled} incidents caught."
        )
    return lines
