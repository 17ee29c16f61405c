"""Alerts for forecasts that cross a channel's limit."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.batches.alerts import Alert, Cause, build_channel_alert
from stream.batches.base import BoolArray, FloatArray, IntArray
from stream.batches.forecasts import Forecasts
from stream.config import Config
from stream.config.base import format_duration
from stream.jit import kernel
from stream.state.device_overrides import DeviceOverrides
from stream.state.store import CHANNEL_AXIS, StateField, StateStore

#: The number of consecutive rows for which forecasts must agree before an incident opens, and
#: before it resolves.
_OPEN_AFTER_ROWS, _RESOLVE_AFTER_ROWS = 3, 10
_CLOSED = -(2**62)


class _LimitState(NamedTuple):
    #: [slot, channel]: the start of the open incident or `_CLOSED`, and the number of consecutive
    #: rows whose forecasts contradict that state.
    start_time: IntArray
    opposing_row_count: IntArray


@kernel
def _update_limit_incidents(
    state: _LimitState,
    slots: IntArray,
    origins: IntArray,
    crosses_limit: BoolArray,
    rows_per_forecast: int,
    changed_start_time: IntArray,
) -> None:
    """Write to `changed_start_time` [forecast, channel] where an incident opens or resolves."""
    for index, slot in enumerate(slots):
        for channel in range(crosses_limit.shape[1]):
            cell = (slot, channel)
            is_open = state.start_time[cell] != _CLOSED
            state.opposing_row_count[cell] = (
                state.opposing_row_count[cell] + rows_per_forecast
                if crosses_limit[index, channel] != is_open
                else 0
            )
            if state.opposing_row_count[cell] >= (
                _RESOLVE_AFTER_ROWS if is_open else _OPEN_AFTER_ROWS
            ):
                changed_start_time[index, channel] = (
                    state.start_time[cell] if is_open else origins[index]
                )
                state.start_time[cell] = _CLOSED if is_open else origins[index]
                state.opposing_row_count[cell] = 0


class LimitAlerter:
    """The `IncidentSource` of `forecast_limit` incidents."""

    def __init__(self, config: Config, store: StateStore, overrides: DeviceOverrides) -> None:
        self._config, self._store, self._channel_names = config, store, config.channel_names
        self._overrides = overrides
        #: [variant, channel, side]
        self._get_limits = overrides.create_table(
            lambda variant: np.array([each.limits for each in variant.channels.values()], float)
        )
        self._has_limits = not np.isnan(self._get_limits()).all()
        self._state = store.declare_group(
            "limit_alerts",
            _LimitState,
            start_time=StateField((CHANNEL_AXIS,), np.int64, _CLOSED),
            opposing_row_count=StateField((CHANNEL_AXIS,), np.int64),
        )

    def check_forecasts(
        self, slots: IntArray, forecasts: Forecasts, is_monitored: BoolArray
    ) -> list[Alert]:
        """Return the alerts that open or resolve incidents.

        `is_monitored` [forecast, channel] is false where muted or stopped: no limit is crossed.
        """
        # An incident stored under an earlier config must resolve even if no limit remains.
        if not self._has_limits and (self._state.arrays.start_time[slots] == _CLOSED).all():
            return []
        variants = self._overrides.find_variants(slots)
        limits = self._get_limits()[variants]
        is_beyond_limit = (forecasts.value < limits[..., :1]) | (forecasts.value > limits[..., 1:])
        crosses_limit = is_beyond_limit.any(axis=2) & is_monitored
        changed_start_time = np.full(crosses_limit.shape, _CLOSED)
        _update_limit_incidents(
            self._state.arrays,
            slots,
            forecasts.origin,
            crosses_limit,
            self._config.forecast.every,
            changed_start_time,
        )
        alerts = []
        for index, channel in np.argwhere(changed_start_time != _CLOSED).tolist():
            device, time = forecasts.device[index], int(forecasts.origin[index])
            alert = self._build_alert(device, channel, int(changed_start_time[index, channel]))
            if crosses_limit[index, channel]:
                lead = int(is_beyond_limit[index, channel].argmax())
                value = forecasts.value[index, channel, lead]
                alerts.append(
                    self._describe_crossing(alert, limits[index, channel], lead + 1, value)
                )
            else:
                summary = (
                    f"{self._channel_names[channel]} is no longer forecast to cross its limit."
                )
                alerts.append(replace(alert, event="resolved", time=time, summary=summary))
        return alerts

    def _build_alert(self, device: str, channel: int, start_time: int) -> Alert:
        name = self._channel_names[channel]
        summary = f"{name} is forecast to cross its limit."
        return build_channel_alert("forecast_limit", device, name, start_time, summary)

    def _describe_crossing(
        self, alert: Alert, limits: FloatArray, lead: int, value: float
    ) -> Alert:
        name, (lower, upper) = alert.channels[0].channel, limits
        crossing = f"rise above {upper:g}" if value > upper else f"fall below {lower:g}"
        lead_time = (
            f"{lead} step{'s' * (lead > 1)} ({format_duration(lead * self._config.step_ms)})"
        )
        summary = f"{name} is forecast to {crossing} in {lead_time}."
        return replace(alert, channels=(Cause(name, 1.0, None, float(value)),), summary=summary)

    def close_incidents(self, slots: IntArray) -> None:
        state = self._state.arrays
        state.start_time[slots], state.opposing_row_count[slots] = _CLOSED, 0

    def close_channel_incidents(self, slots: IntArray, channel: int) -> None:
        state = self._state.arrays
        state.start_time[slots, channel], state.opposing_row_count[slots, channel] = _CLOSED, 0

    def get_open_incidents(self, slots: IntArray) -> list[Alert]:
        start_time = self._state.arrays.start_time[slots]
        return [
            self._build_alert(
                self._store.device_names[slots[index]], channel, int(start_time[index, channel])
            )
            for index, channel in np.argwhere(start_time != _CLOSED).tolist()
        ]
