"""`sensorcast incidents`"""

from pathlib import Path
from typing import Literal

import click
import msgspec

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.cli.tables import print_table
from stream.cli.time_options import parse_past_time
from stream.clock import format_time, get_wall_clock_ms
from stream.config import Config


@sensorcast.group()
def incidents() -> None:
    """Look up past and open incidents."""


@incidents.command("list")
@options.config_argument
@click.option("--since", metavar="TIME", help="Only those with an alert since, as in 3d.")
@options.device_pattern_option
@options.json_option
@options.pass_config
def print_incidents(config: Config, since: str | None, pattern: str, as_json: bool) -> None:
    """Show a line for each incident, oldest first."""
    since_ms = parse_past_time(since, "--since", config) if since else 0

    from stream.investigation.incidents import list_incidents

    documents = [incident.to_document() for incident in list_incidents(config, since_ms, pattern)]
    if as_json:
        click.echo(msgspec.json.Encoder().encode_lines(documents), nl=False)
    elif not documents:
        click.echo("No incidents.")
    else:
        for document in documents:
            ended = "open" if document["ended"] is None else format_time(document["ended"])
            document |= {"started": format_time(document["started"]), "ended": ended}
        headings = "id", "kind", "device", "started", "ended", "peak", "summary"
        print_table(headings, ([document[key] for key in headings] for document in documents))


@incidents.command("show")
@options.config_argument
@click.argument("incident_id", metavar="ID")
@options.make_output_file_option("The HTML file to write.")
@options.pass_config
def show_incident(config: Config, incident_id: str, output_file: Path) -> None:
    """Write an offline page of the rows around the incident ID."""
    from stream.investigation.incident_page import write_incident_page
    from stream.investigation.incidents import find_incident

    row_count = write_incident_page(config, find_incident(config, incident_id), output_file)
    click.echo(f"Wrote {output_file}, with {row_count:,} rows.")


@incidents.command("label")
@options.config_argument
@click.argument("incident_id", metavar="ID")
@click.argument("verdict", type=click.Choice(["false-alarm", "confirmed"]))
@options.pass_config
def label_incident(
    config: Config, incident_id: str, verdict: Literal["false-alarm", "confirmed"]
) -> None:
    """Stop alerting on the pattern of the incident ID, or never learn it as normal."""
    from stream.batches.alerts import DeviceCommand
    from stream.investigation.incident_labels import read_incident_label
    from stream.investigation.incidents import find_incident
    from stream.topics.cli_session import send_device_commands

    incident = find_incident(config, incident_id)
    alert, label = incident.first_alert, read_incident_label(config, incident, verdict)
    command = DeviceCommand(
        action="label",
        pattern=alert.device,
        time=get_wall_clock_ms(),
        group=incident.last_alert.group,
        label=label,
    )
    send_device_commands(config, [command])
    deviations = ", ".join(f"{channel} {size:+.3g}" for channel, size in label.deviations)
    click.echo(f"Sent {verdict} for {alert.device} to {config.name}'s workers: {deviations}.")
