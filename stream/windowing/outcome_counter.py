"""Counts readings by outcome, and creates the rejections for the dead-letter topic."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from stream.batches.readings import InputStatistics, Readings, Rejection
from stream.config.base import format_duration
from stream.state.store import StateStore
from stream.windowing.grid_state import (
    DUPLICATE,
    HELD,
    LATE,
    NO_NUMBER,
    NO_SLOT,
    PENDING,
    SENSOR_FAULT,
    TIME_OUTLIER,
    GridSettings,
    ReadingBuffer,
    RowBuffer,
)

#: The released name of each final outcome, as in metric labels and dead letters.
_OUTCOME_NAMES = {
    HELD: "used",
    NO_NUMBER: "not_a_number",
    SENSOR_FAULT: "sensor_fault",
    DUPLICATE: "duplicate",
    LATE: "late",
    TIME_OUTLIER: "wild_time",
    NO_SLOT: "too_many_devices",
}
#: The outcomes that send a reading's message to the dead-letter topic.
_REJECTED_OUTCOMES = [LATE, TIME_OUTLIER, NO_SLOT]


def _add_count(statistics: InputStatistics, outcome_name: str, reading_count: int) -> None:
    if reading_count:
        statistics.reading_counts[outcome_name] += int(reading_count)


class OutcomeCounter:
    """Adds the outcomes that the grid's kernels report to `InputStatistics`."""

    def __init__(self, settings: GridSettings, store: StateStore) -> None:
        self._store = store
        self._grace_text = format_duration(settings.grace_steps * settings.step_ms)

    def count_readings(
        self, readings: Readings, outcomes: NDArray[np.uint8], statistics: InputStatistics
    ) -> None:
        """Count the readings that entered no row, with at most one rejection per message."""
        counts = np.bincount(outcomes, minlength=max(_OUTCOME_NAMES) + 1)
        for outcome, name in _OUTCOME_NAMES.items():
            _add_count(statistics, name, counts[outcome])
        if not counts[_REJECTED_OUTCOMES].any():
            return
        rejected = np.flatnonzero(np.isin(outcomes, _REJECTED_OUTCOMES))
        _, first_in_message = np.unique(readings.source_index[rejected], return_index=True)
        for index in rejected[first_in_message].tolist():
            outcome, source_index = int(outcomes[index]), int(readings.source_index[index])
            device = readings.device_names[readings.device_index[index]]
            detail = self._describe_outcome(outcome, readings.time[index])
            statistics.rejections.append(
                Rejection(source_index, _OUTCOME_NAMES[outcome], detail, device)
            )

    def count_rows(
        self, out: RowBuffer, batch: ReadingBuffer | None, statistics: InputStatistics
    ) -> None:
        """Count the readings of the rows in `out`, which `batch` or a clock tick produced."""
        counts, is_rejected = out.reading_count[: out.size[0]], out.is_rejected[: out.size[0]]
        _add_count(statistics, "used", int(counts[~is_rejected].sum()))
        if is_rejected.any():
            _add_count(statistics, "wild_time", int(counts[is_rejected].sum()))
            self._reject_messages(out, batch, statistics)

    def _reject_messages(
        self, out: RowBuffer, batch: ReadingBuffer | None, statistics: InputStatistics
    ) -> None:
        """Add one rejection for each message that contributed to a rejected row of `out`.

        A message of an earlier batch is no longer available, so the detail lists the row's values.
        """
        rejected_rows = np.flatnonzero(out.is_rejected[: out.size[0]])
        # By slot and step, the pending readings as (index, source index), last first.
        pending: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        if batch is not None:
            indices = np.flatnonzero(batch.outcome == PENDING)
            indices = indices[np.isin(batch.slot[indices], out.slot[rejected_rows])][::-1]
            columns = indices, batch.slot[indices], batch.step[indices], batch.source_index[indices]
            for index, slot, step, source_index in np.column_stack(columns).tolist():
                pending[slot, step].append((index, source_index))
        rejected_sources = {rejection.source_index for rejection in statistics.rejections}
        for row in rejected_rows.tolist():
            candidates, source_indices = pending[out.slot[row], out.step[row]], []
            while candidates and candidates[-1][0] < out.reading_index[row]:
                source_indices.append(candidates.pop()[1])
            if len(source_indices) < out.reading_count[row]:
                source_indices.append(-1)
            pairs = zip(self._store.channel_names, out.values[row].tolist(), strict=True)
            values = ", ".join(f"{name}={value}" for name, value in pairs if not np.isnan(value))
            timestamp = out.time[row] - out.clock_offset_ms[row]
            detail = f"{self._describe_outcome(TIME_OUTLIER, timestamp)}: {values}"
            device = self._store.device_names[out.slot[row]]
            for source_index in source_indices:
                if source_index < 0 or source_index not in rejected_sources:
                    rejected_sources.add(source_index)
                    statistics.rejections.append(
                        Rejection(source_index, "wild_time", detail, device)
                    )

    def _describe_outcome(self, outcome: int, time: int) -> str:
        if outcome == NO_SLOT:
            return f"the worker is full at {len(self._store)} devices (devices.max, devices.memory)"
        timestamp = f"{np.datetime64(int(time), 'ms')}Z"
        if outcome == LATE:
            return f"the row for {timestamp} is already closed (grid.grace is {self._grace_text})"
        return f"the timestamp {timestamp} is far from the device's adjacent timestamps"
