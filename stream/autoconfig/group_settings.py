"""Infers the settings that depend on a group's readings: channels, grid and window lengths."""

from dataclasses import replace

from stream.autoconfig.arrival_statistics import ArrivalStatistics
from stream.autoconfig.commented_config import CommentedConfig
from stream.autoconfig.cost_estimates import choose_forecast_interval
from stream.autoconfig.covariate_detection import find_covariates
from stream.autoconfig.window_lengths import choose_window_lengths
from stream.config import Config
from stream.config.base import DAY, HOUR, MINUTE, SECOND, format_duration
from stream.sources.channel_inference import infer_channel_settings


class GroupSettings(CommentedConfig):
    """The resolved `config` of one group, completed from its `arrivals`."""

    def __init__(self, config: Config, arrivals: ArrivalStatistics) -> None:
        super().__init__(config)
        self._arrivals = arrivals
        self.device_count = len(set(arrivals.table.device.tolist()))
        self.add_comments(
            ("step",),
            f"Rows are {self._format_steps(1)} apart. Readings in one step are aggregated.",
        )
        self._add_channel_settings()
        self._add_grid_settings()
        self._add_window_settings()

    def _add_channel_settings(self) -> None:
        for name, settings in infer_channel_settings(self._arrivals.table).items():
            for setting in reversed(settings):
                comment = f"{'Found' if setting.is_confident else 'Check this'}: {setting.reason}."
                self.set_default(("channels", name, setting.key), setting.value, comment)
        for name, setting in find_covariates(self._arrivals.table).items():
            comment = f"Check this: {setting.reason}."
            if setting.is_confident:
                self.set_default(("channels", name, setting.key), setting.value, comment)
            elif setting.key not in self.config.channels[name].model_fields_set:
                self.add_comments(("channels", name), f"{comment} If so, set `input_only: true`.")
        self.add_comments(
            ("channels",),
            "Settings include kind, range, sentinels, hold, direction, min_deviation and limits.",
        )

    def _add_grid_settings(self) -> None:
        has_held_channel = any(channel.hold for channel in self.config.channels.values())
        if self._arrivals.can_close_when_complete and not has_held_channel:
            comment = "Each channel arrives once per step, so a complete row is scored immediately."
            self.set_default("grid.close_when_complete", True, comment)
        if grace_ms := self._arrivals.required_grace_ms:
            comment = f"Readings arrived up to {self._arrivals.lag_steps:.3g} steps out of order."
            self.set_default("grid.grace", format_duration(grace_ms), comment)

    def _add_window_settings(self) -> None:
        lengths = choose_window_lengths(replace(self._arrivals.table, config=self.config))
        cycles = ", ".join(f"{self._format_steps(n)} ({n:,} rows)" for n in lengths.periods)
        cycles = cycles or f"none in {self._format_steps(lengths.searched_row_count)} of one device"
        comment = f"Cycles found: {cycles}. The context is {self._format_steps(lengths.context)}."
        self.set_default("model.context", lengths.context, comment)
        self.set_default(
            "forecast.horizon",
            lengths.horizon,
            f"Forecasts extend {self._format_steps(lengths.horizon)} ahead.",
        )
        interval = choose_forecast_interval(self.config, self.device_count)
        reason = ", to limit broker and CPU load" if interval > 1 else ""
        comment = (
            f"Forecasts are {self._format_steps(interval)} apart{reason}. Every row is scored."
        )
        self.set_default("forecast.every", interval, comment)

    def _format_steps(self, step_count: int) -> str:
        """Return the duration of `step_count` steps in words, such as `1.5 days`."""
        duration_ms = step_count * self.config.step_ms
        units = {"day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1}
        unit = next(unit for unit, unit_ms in units.items() if duration_ms >= unit_ms)
        count = f"{duration_ms / units[unit]:,.1f}".removesuffix(".0")
        return f"{count} {unit}{'' if count == '1' else 's'}"
