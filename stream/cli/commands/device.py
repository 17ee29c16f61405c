"""`sensorcast device`"""

from collections.abc import Callable
from typing import Any, Literal

import click
import msgspec

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.cli.tables import print_table
from stream.cli.time_options import parse_iso_time
from stream.clock import format_time, get_wall_clock_ms
from stream.config import Config
from stream.config.base import DAY, HOUR, parse_duration
from stream.config.patterns import has_wildcard, matches_pattern
from stream.errors import UserError

_MAX_PATTERN_BYTES = 1024
_MAX_MUTE_DAYS = 366
_SCORE_FIELDS = ("status", "score", "time")


@sensorcast.group()
def device() -> None:
    """List devices, and send commands for them. DEVICE may be a pattern, such as 'pump-*'."""


@device.command("list")
@options.config_argument
@options.device_pattern_option
@options.group_option
@options.json_option
@options.pass_config
def print_devices(config: Config, pattern: str, group_name: str | None, as_json: bool) -> None:
    """Show each device that has state, with its latest status and score, and its labels."""
    from stream.investigation.devices import read_latest_scores

    devices = _list_devices(config, group_name)
    devices = {key: labels for key, labels in devices.items() if matches_pattern(key[1], pattern)}
    if not devices:
        click.echo("No devices.", err=as_json)
        return
    scores, documents = read_latest_scores(config, devices), list[dict[str, Any]]()
    for (group, name), labels in devices.items():
        fields = {key: getattr(scores.get((group, name)), key, None) for key in _SCORE_FIELDS}
        documents.append({"device": name, **fields, "group": group, "labels": labels})
    if as_json:
        click.echo(msgspec.json.Encoder().encode_lines(documents), nl=False)
        return
    headings = ["device", *_SCORE_FIELDS]
    headings += ["group"] * bool(config.groups) + ["labels"] * bool(config.input.labels)
    for document in documents:
        document["time"] = document["time"] and format_time(document["time"])
        document["labels"] = " ".join(map("=".join, document["labels"].items()))
    print_table(headings, ([document[key] for key in headings] for document in documents))


def _list_devices(
    config: Config, group_name: str | None
) -> dict[tuple[str | None, str], dict[str, str]]:
    """Return the labels of the stored devices in the group of --group, by group and id."""
    from stream.investigation.devices import list_devices

    options.select_groups(config, group_name)
    devices = list_devices(config).items()
    return {key: labels for key, labels in devices if group_name in (None, key[0])}


_channel_option = click.option("--channel", metavar="NAME", help="Only this channel.")


def _register_device_command(function: Callable[..., None]) -> click.Command:
    """Register `function` as a subcommand that takes CONFIG, DEVICE..., --group and --set."""
    patterns_argument = click.argument("patterns", metavar="DEVICE...", nargs=-1, required=True)
    return device.command()(
        options.config_argument(
            patterns_argument(options.group_option(options.pass_config(function)))
        )
    )


@_register_device_command
@click.option("--for", "duration", metavar="DURATION", help="The duration, as in 30m. Default: 1h.")
@click.option("--until", metavar="TIME", help="Or the end time, as in 2030-01-31T18:00.")
@_channel_option
def mute(
    config: Config,
    patterns: tuple[str, ...],
    group_name: str | None,
    duration: str | None,
    until: str | None,
    channel: str | None,
) -> None:
    """Suppress alerts temporarily, as during maintenance."""
    end_time = _parse_mute_end_time(config, duration, until)
    _send_commands(config, "mute", patterns, group_name, end_time, channel)
    click.echo(f"The mute ends at {format_time(end_time)}.")


def _parse_mute_end_time(config: Config, duration: str | None, until: str | None) -> int:
    now = get_wall_clock_ms()
    if duration and until:
        raise UserError("Give --for or --until, not both.")
    try:
        end_time = now + (parse_duration(duration) if duration else HOUR)
    except ValueError as error:
        raise UserError(f"Invalid --for value: {error}.") from None
    if until:
        end_time = parse_iso_time(until, "--until", config)
    if not now < end_time <= now + _MAX_MUTE_DAYS * DAY:
        raise UserError(
            f"Invalid mute end time {until or duration!r}: --for or --until must give a time after "
            f"{format_time(now)} and at most {_MAX_MUTE_DAYS} days later."
        )
    return end_time


@_register_device_command
@_channel_option
def unmute(
    config: Config, patterns: tuple[str, ...], group_name: str | None, channel: str | None
) -> None:
    """End a mute early. Without --channel, this also ends the mutes of single channels."""
    _send_commands(config, "unmute", patterns, group_name, channel=channel)


@_register_device_command
def accept(config: Config, patterns: tuple[str, ...], group_name: str | None) -> None:
    """Accept the current level as the baseline, and resolve the anomaly incident."""
    _send_commands(config, "accept", patterns, group_name)


@_register_device_command
def reset(config: Config, patterns: tuple[str, ...], group_name: str | None) -> None:
    """Delete a device's state, so that it warms up again."""
    _send_commands(config, "reset", patterns, group_name)


def _check_channel(config: Config, group_name: str | None, channel: str) -> None:
    group_configs = options.select_groups(config, group_name).values()
    names = dict.fromkeys(name for each in group_configs for name in each.channels)
    if channel not in names:
        raise UserError(f"Invalid --channel {channel!r}: expected one of {', '.join(names)}.")


def _send_commands(
    config: Config,
    action: Literal["mute", "unmute", "accept", "reset"],
    patterns: tuple[str, ...],
    group_name: str | None,
    until: int | None = None,
    channel: str | None = None,
) -> None:
    if channel is not None:
        _check_channel(config, group_name, channel)
    if not all(
        0 < len(pattern.encode(errors="ignore")) <= _MAX_PATTERN_BYTES for pattern in patterns
    ):
        raise UserError(
            f"Invalid DEVICE: expected an id or a pattern of 1 to {_MAX_PATTERN_BYTES} bytes."
        )

    from stream.batches.alerts import DeviceCommand
    from stream.topics.cli_session import send_device_commands

    devices = _list_devices(config, group_name)
    matches = {
        pattern: {key for key in devices if matches_pattern(key[1], pattern)}
        for pattern in patterns
    }
    # A mute by wildcard also covers the devices that are first seen later.
    unmatched = [
        pattern
        for pattern in patterns
        if not matches[pattern] and not (action == "mute" and has_wildcard(pattern))
    ]
    # An unmute is always sent, because it may cancel such a mute.
    if not unmatched or action == "unmute":
        now = get_wall_clock_ms()
        commands = [
            DeviceCommand(
                action=action,
                pattern=pattern,
                time=now,
                until=until,
                group=group_name,
                channel=channel,
            )
            for pattern in patterns
        ]
        send_device_commands(config, commands)
    if unmatched:
        outcome = "Any such mute is cancelled" if action == "unmute" else "Nothing was sent"
        raise UserError(
            f"No device of {config.name} matches {', '.join(map(repr, unmatched))}. {outcome}. "
            "`sensorcast device list` shows the devices."
        )
    match_count = len(set().union(*matches.values()))
    click.echo(
        f"Sent {action} for {', '.join(map(repr, patterns))} to {config.name}'s workers: "
        f"matched {match_count:,} device{'s' * (match_count != 1)}."
    )
