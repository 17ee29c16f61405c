"""The Python interface to `score_kernel`: scores, anomaly alerts, mutes and accepts."""

from typing import Any

import numpy as np

from stream.batches.alerts import Alert, IncidentLabel
from stream.batches.base import BoolArray, IntArray
from stream.batches.readings import Rows
from stream.batches.scores import Scores
from stream.config import Config
from stream.config.base import DAY
from stream.detection import fault_tracking, feedback, score_kernel
from stream.detection.incidents.anomaly import OPENED, AnomalyIncident
from stream.detection.incidents.summaries import build_anomaly_alert
from stream.detection.parameters import build_channel_parameters, build_detector_parameters
from stream.detection.score_kernel import RowBatch, ServedHead
from stream.detection.state import (
    DetectorScratch,
    DetectorSetup,
    DetectorState,
    RowResult,
    VariantParameters,
)
from stream.holiday_calendar import HolidayCalendar
from stream.localtime import to_local_time
from stream.models.reconstruction.head import ReconstructionHead, hash_names
from stream.state.device_overrides import DeviceOverrides
from stream.state.store import StateStore

_MAX_TIME = np.iinfo(np.int64).max


class AnomalyDetector:
    """Scores rows, and is the `IncidentSource` of the kind `anomaly`."""

    def __init__(
        self, config: Config, store: StateStore, overrides: DeviceOverrides | None = None
    ) -> None:
        self.config, self._store, self.setup = config, store, DetectorSetup.from_config(config)
        self._overrides = overrides or DeviceOverrides(config, store)
        self._get_parameters = self._overrides.create_table(build_detector_parameters)
        self._get_channel_parameters = self._overrides.create_table(build_channel_parameters)
        has_calendar = config.calendar.has_holidays and config.step_ms <= DAY
        self._calendar = HolidayCalendar(config.calendar) if has_calendar else None
        self._scratch = DetectorScratch.from_channel_count(len(config.channel_names))
        self._state = DetectorState(config, store, self.setup.input_indices)
        name_hashes = self.setup.channel_parameters["name_hash"].tolist()
        self._names_by_hash = dict(zip(name_hashes, config.channels, strict=True))
        self.activate_head(None)

    def activate_head(self, head: ReconstructionHead | None) -> None:
        """Reconstruct with `head` from the next row on."""
        self._head = head or ReconstructionHead.create_empty()
        self._served_head = ServedHead(
            self._head.arrays, self._head.create_buffers(), self._head.content_hash
        )

    def score_rows(
        self, rows: Rows, *, is_history: bool = False, is_muted: BoolArray | None = None
    ) -> tuple[Scores, list[Alert]]:
        """Return the scores of `rows` and their alerts, in row order. History opens no incident.

        `is_muted` [row, channel] excludes the values of muted channels.
        """
        results = np.zeros(len(rows), RowResult.dtype)
        incidents = np.empty(len(rows), AnomalyIncident.dtype)
        values = np.where(rows.faulty, np.nan, rows.values)
        local_time = to_local_time(rows.time, self.config.timezone)
        profile_time = self._calendar.shift_holidays(local_time) if self._calendar else local_time
        is_holiday = profile_time != local_time
        is_muted = np.zeros(values.shape, bool) if is_muted is None else is_muted
        # A single memory layout, so that the kernel is compiled once.
        columns: tuple[Any, ...] = rows.slot, rows.time, profile_time, values, is_muted
        slots, time, profile_time, values, muted_cells = (
            np.require(column, requirements=["C", "W"]) for column in columns
        )
        expected, tolerances = np.full((2, *values.shape), np.nan)
        batch = RowBatch(
            slots,
            time,
            profile_time,
            is_holiday,
            values,
            muted_cells,
            self._overrides.find_variants(slots),
            self._find_head_indices(rows),
            is_history,
            expected,
            tolerances,
        )
        variants = VariantParameters(self._get_parameters(), self._get_channel_parameters())
        score_kernel.score_rows(
            self.setup, variants, self._state.devices, self._state.get_device_arrays(),
            self._state.get_input_arrays(), self._served_head, self._scratch, batch, results,
            incidents,
        )  # fmt: skip
        events = results["event"]
        alerts = [
            build_anomaly_alert(
                incidents[row], events[row], rows.device[row], int(time[row]), self._names_by_hash
            )
            for row in np.flatnonzero(events).tolist()
        ]
        fields = {
            name: np.ascontiguousarray(source[name])
            for source in (results, results["explanation"])
            for name in source.dtype.names or ()
            if name in Scores.__dataclass_fields__
        }
        return Scores(**fields, channel_expected=expected, channel_tolerance=tolerances), alerts

    def _find_head_indices(self, rows: Rows) -> IntArray:
        """Return each row's device entry in the head. A device's name is hashed once."""
        name_hashes = self._state.devices["name_hash"]
        if len(new_slots := np.unique(rows.slot[name_hashes[rows.slot] == 0])):
            name_hashes[new_slots] = hash_names(self._store.device_names[new_slots])
        return self._head.find_device_indices(name_hashes[rows.slot])

    def mute_devices(self, slots: IntArray, start_time: int, end_time: int | None) -> None:
        """Stop scoring the rows of `slots` before `end_time`, or indefinitely if it is None."""
        devices = self._state.devices
        # A mute that extends another keeps its start.
        devices["mute_start_time"][slots[devices["muted_until"][slots] < start_time]] = start_time
        devices["muted_until"][slots] = end_time or _MAX_TIME
        devices["is_mute_expired"][slots] = False

    def unmute_devices(self, slots: IntArray) -> None:
        self._state.devices["muted_until"][slots] = 0

    def expire_mutes(self, now: int, slots: IntArray) -> BoolArray:
        """End the mutes that have expired at `now`. Return which of `slots` are still muted.

        Rows from within a mute stay muted, however late they arrive.
        """
        devices = self._state.devices
        end_times, was_expired = devices["muted_until"][slots], devices["is_mute_expired"][slots]
        if len(expired := slots[(end_times != 0) & (end_times <= now) & ~was_expired]):
            self._store.mark_modified(expired)
            devices["is_mute_expired"][expired] = True
        return end_times > now

    def accept_current_state(self, slots: IntArray) -> None:
        """Make the current level and variances of `slots` their baseline."""
        fault_tracking.accept_current_state(
            self._state.devices,
            self._state.get_device_arrays(),
            self._scratch,
            np.ascontiguousarray(slots),
        )

    def store_label(self, slot: int, label: IncidentLabel) -> bool:
        """Apply `label` to the device's later rows. Return whether its incident is still open."""
        arrays, open_alerts = (
            self._state.get_device_arrays(),
            self.get_open_incidents(np.array([slot])),
        )
        is_open = any(alert.id == label.alerts[0].id for alert in open_alerts)
        feedback.store_label(
            arrays.device_feedback[slot, 0], arrays.channel_feedback[slot],
            self.config.channel_names, label, is_open,
        )  # fmt: skip
        if label.verdict == "confirmed":
            self._state.devices["incident"]["evidence_threshold_offset"][slot] = 0
        return is_open

    def get_open_incidents(self, slots: IntArray) -> list[Alert]:
        incidents, devices = self._state.devices["incident"], self._store.device_names
        start_times = incidents["start_time"]
        return [
            build_anomaly_alert(
                incidents[slot], OPENED, devices[slot], int(start_times[slot]), self._names_by_hash
            )
            for slot in slots[incidents["is_open"][slots]].tolist()
        ]

    def close_incidents(self, slots: IntArray) -> None:
        incidents = self._state.devices["incident"]
        for field in (
            "is_open", "is_episode_active", "is_persistent", "evidence", "peak_evidence",
            "peak_score",
        ):  # fmt: skip
            incidents[field][slots] = 0

    def close_channel_incidents(self, slots: IntArray, channel: int) -> None:
        top_hashes = self._state.devices["incident"]["explanation"]["channel"][slots, 0]
        self.close_incidents(
            slots[top_hashes == self.setup.channel_parameters["name_hash"][channel]]
        )
