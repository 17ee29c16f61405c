"""The commands topic: the latest operator command for each action, group and device pattern."""

from itertools import dropwhile

import msgspec

from stream.batches.alerts import DeviceCommand
from stream.config import Config
from stream.kafka import CompactedTable, Message, Topics, get_topic_name
from stream.migrations.commands import COMMANDS_FORMAT


class CommandTable(CompactedTable):
    """A view of the commands topic."""

    _stored_format = COMMANDS_FORMAT

    def __init__(self, config: Config, topics: Topics) -> None:
        super().__init__(get_topic_name(config, "commands"), topics.max_bytes)

    def encode_command(self, command: DeviceCommand) -> list[Message]:
        # An unmute replaces the mute with the same group, channel and pattern.
        scope = f"@{command.group}" if command.group else ""
        if command.channel is not None:
            scope += f" {command.channel!r}"
        if command.label:
            # Both verdicts are kept, because the later one does not undo all of the earlier one.
            scope += f" {command.label.alerts[0].id} {command.label.verdict}"
        name = f"{command.action.removeprefix('un')}{scope}/{command.pattern}"
        return self.encode_value(name, msgspec.json.encode(command))

    def list_commands(self, start_offset: int) -> list[tuple[int, DeviceCommand]]:
        """Return the offset and command of each entry from `start_offset` on, in order."""
        return [
            (entry.offset, msgspec.json.decode(value, type=DeviceCommand))
            for name, entry in self._entries.items()
            if entry.offset >= start_offset and (value := self.get_value(name))
        ]

    def list_mute_commands(self, after_ms: int) -> list[DeviceCommand]:
        """Return the mutes that end after `after_ms` and the unmutes that follow them, in order."""
        commands = (
            command
            for _, command in self.list_commands(0)
            if command.action == "unmute"
            or (command.action == "mute" and (command.until is None or command.until > after_ms))
        )
        return list(dropwhile(lambda command: command.action == "unmute", commands))
