"""Initializes newly admitted devices with their history and any mutes that apply."""

from collections.abc import Iterable

from stream.batches.base import IntArray
from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.pipeline import Pipeline
from stream.state.store import StateStore
from stream.topics.device_commands import CommandTable


class DeviceInitializer:
    """Register `initialize_devices` with the store after the changelog writer's listener."""

    def __init__(
        self, config: Config, pipeline: Pipeline, commands: CommandTable, history: StateStore | None
    ) -> None:
        self._pipeline, self._store, self._commands = pipeline, pipeline.store, commands
        self._history, self._retention_ms = history, config.kafka.retention

    def initialize_devices(self, slots: IntArray) -> None:
        if history := self._history:
            history_slots = history.find_slots(self._store.device_names[slots].tolist())
            history_slots = history_slots[history_slots >= 0]
            self._store.restore_records(
                history.device_names[history_slots].tolist(),
                history.export_records(history_slots),
                history.get_layout(),
            )
        # An expired mute still applies to backlog rows whose event time is within it.
        for command in self._commands.list_mute_commands(get_wall_clock_ms() - self._retention_ms):
            self._pipeline.apply_command(command, slots)

    def discard_history(self, devices: Iterable[str]) -> None:
        """Remove evicted `devices` from the history, so that a reset does not restore it."""
        if self._history:
            history_slots = self._history.find_slots(sorted(set(devices)))
            self._history.release_slots(history_slots[history_slots >= 0])
