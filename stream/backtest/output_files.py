"""Writes the files of the `backtest` command."""

from pathlib import Path

import msgspec

from stream.backtest.arrow_tables import open_forecast_writer
from stream.backtest.grouped_backtest import GroupedBacktest
from stream.backtest.html_report import HtmlReport, write_group_report
from stream.backtest.summary import BacktestOutput
from stream.errors import UserError


def write_backtest(
    backtest: GroupedBacktest, output_directory: Path, *, write_forecasts: bool
) -> BacktestOutput:
    """Run `backtest` to the end, write its files to `output_directory`, and return its output."""
    tables, report_path = backtest.tables, output_directory / "report.html"
    reports = {name: HtmlReport(table.config, len(tables)) for name, table in tables.items()}
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if write_forecasts:
            with open_forecast_writer(output_directory / "forecasts.parquet") as writer:
                output = backtest.run_groups(writer.write_table, reports)
        else:
            output = backtest.run_groups(None, reports)
        output.scores.write_parquet(output_directory / "scores.parquet")
        (output_directory / "alerts.jsonl").write_bytes(
            msgspec.json.Encoder().encode_lines(output.alerts)
        )
        (output_directory / "summary.json").write_bytes(
            msgspec.json.format(msgspec.json.encode(output.summary))
        )
        if tables.config.groups:
            write_group_report(report_path, tables.config.name, reports, output.summary)
        else:
            reports[tables.config.group_name].write_file(report_path, output.summary)
    except OSError as error:
        raise UserError(f"Cannot write to {output_directory}: {error.strerror or error}.") from None
    return output
