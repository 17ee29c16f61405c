"""Gathers the findings into one config. Whatever the user has set stands as it is."""

import logging
import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from stream.autoconfig.arrival_statistics import Feed, feed_of_file, feed_of_messages
from stream.autoconfig.cost_estimates import estimate, forecast_every
from stream.autoconfig.input_detection import recognise
from stream.autoconfig.window_lengths import propose_windows
from stream.autoconfig.yaml_writer import Comments, render
from stream.config import Config
from stream.config.base import DAY, HOUR, MINUTE, SECOND, format_duration
from stream.config.loader import nested
from stream.consumers.topic_sampler import sample_topic
from stream.sources.channel_inference import find_traits
from stream.sources.files.layout_detection import RARE
from stream.sources.files.raw_table import counted, shown
from stream.sources.files.reader import read_plain_table, remarks
from stream.sources.messages import Decoder

log = logging.getLogger(__name__)

SAMPLE_MESSAGES = 100_000
#: The share of a core that leaves a worker room to catch up.
FULL_LOAD = 0.7
#: Sections in the order in which a reading meets them. Others follow.
ORDER = (
    "name",
    "kafka",
    "input",
    "file",
    "step",
    "timezone",
    "channels",
    "grid",
    "model",
    "forecast",
)


def propose_for_file(path: Path, config: Config) -> str:
    table = read_plain_table(path, config)
    topic = re.sub(r"[^A-Za-z0-9_-]+", "-", path.name.partition(".")[0]).strip("-")[:100]
    proposal = Proposal(feed_of_file(table))
    source = f"{counted(table.summary['used'], 'line')} of {shown(path.name)}"
    proposal.comments[()] += [f"Proposed by `sensorcast init` from {source}.", *remarks(table)]
    proposal.suggest("input.topics", [topic or "sensors"], "For `run`, and where `replay` sends.")
    proposal.suggest("input.time", "time", "The field that `replay` writes and `run` reads.")
    proposal.comments["file",] += [
        f"The file is {table.summary['format']}, {table.summary['layout']}."
    ]
    return proposal.finished()


def propose_for_topic(config: Config) -> str:
    sample = sample_topic(config, SAMPLE_MESSAGES)
    config = recognise(*sample, config)
    readings, accounts = Decoder(config).decode(*sample)
    proposal = Proposal(feed_of_messages(readings, sample[2], config))
    source = f"the newest {counted(len(sample[0]), 'message')} of {', '.join(config.input.topics)}"
    proposal.comments[()] += [f"Proposed by `sensorcast init` from {source}."]
    if (repeats := proposal.feed.repeats) >= RARE:
        doubt = (
            f"Check this: {repeats:.0%} of the readings repeat a time, and would be aggregated. If "
            "they are of several devices or channels, set input.device, or input.channel and value."
        )
        proposal.comments[()].append(doubt)
        log.warning("%s", doubt)
    if accounts.rejections:
        first = accounts.rejections[0]
        proposal.comments[()] += [
            f"{len(accounts.rejections):,} of them would go to the dead-letter topic, "
            f"the first as {first.reason}: {first.detail[:200]}"
        ]
    return proposal.finished()


class Proposal:
    def __init__(self, feed: Feed) -> None:
        self.feed, self.config = feed, feed.table.config
        self.devices = len(set(feed.table.device.tolist()))
        self.comments: Comments = defaultdict(list)

    def suggest(self, setting: str | tuple[str, ...], value: Any, reason: str = "") -> None:
        """Sets a setting and gives the reason, unless it is set already."""
        path = tuple(setting.split(".")) if isinstance(setting, str) else setting
        section = reduce(lambda outer, key: outer.get(key, {}), path[:-1], self.config.given())
        if path[-1] not in section:
            self.config = self.config.overridden(nested(path, value))
            self.comments[path] += [reason] if reason else []

    def finished(self) -> str:
        self.add_source()
        self.add_channels()
        self.add_grid()
        self.add_windows()
        self.add_costs()
        settings = self.without_secrets(self.config.given(), ())
        ordered = {key: settings[key] for key in (*ORDER, *settings) if settings.get(key, {}) != {}}
        return render(ordered, self.comments)

    def add_source(self) -> None:
        source, step = self.config.input, self.lasting(1)
        # Not the bare topic: a consumer group of that name may well be someone else's.
        name = f"sensorcast-{source.topics[0][:150]}"
        self.suggest("name", name, "The consumer group, and the prefix of the output topics.")
        self.suggest("kafka.brokers", self.config.kafka.brokers)
        self.suggest("input.format", source.format)
        self.comments["step",].append(
            f"Rows are {step} apart. Readings in one step are aggregated."
        )
        self.suggest("timezone", "UTC", "Set the plant's zone, if its days follow the local clock.")

    def add_channels(self) -> None:
        for name, traits in find_traits(self.feed.table).items():
            for trait in reversed(traits):
                reason = f"{'Found' if trait.sure else 'Check this'}: {trait.reason}."
                self.suggest(("channels", name, trait.setting), trait.value, reason)
        self.comments["channels",].append(
            "Each may take kind, range, sentinels, hold, direction, min_deviation, limits and more."
        )

    def add_grid(self) -> None:
        holds = any(channel.hold for channel in self.config.channels.values())
        if self.feed.has_whole_rows and not holds:
            reason = "Each channel comes once a step, so a row is scored as soon as it is whole."
            self.suggest("grid.close_when_complete", True, reason)
        if grace := self.feed.grace:
            reason = f"Readings came up to {self.feed.lag:.3g} steps out of order."
            self.suggest("grid.grace", format_duration(grace), reason)

    def add_windows(self) -> None:
        windows = propose_windows(replace(self.feed.table, config=self.config))
        cycles = ", ".join(f"{self.lasting(cycle)} ({cycle:,} rows)" for cycle in windows.cycles)
        found = cycles or f"none in {self.lasting(windows.rows)} of one device"
        reason = f"Cycles found: {found}. The network sees {self.lasting(windows.context)}."
        self.suggest("model.context", windows.context, reason)
        reason = f"Forecasts reach {self.lasting(windows.horizon)} ahead."
        self.suggest("forecast.horizon", windows.horizon, reason)
        every = forecast_every(self.config, self.devices)
        spared = ", to spare the broker and the CPU" if every > 1 else ""
        reason = f"Forecasts are {self.lasting(every)} apart{spared}. Every row is scored."
        self.suggest("forecast.every", every, reason)

    def lasting(self, rows: int) -> str:
        return span(rows * self.config.step_ms)

    def add_costs(self) -> None:
        costs = estimate(self.config, self.devices, self.feed.messages_per_row)
        workers = math.ceil(max(self.devices / costs.devices_per_worker, costs.cores / FULL_LOAD))
        self.comments[()] += [
            "",
            f"Rough estimates for the {counted(self.devices, 'device')} seen:",
            f"- memory: {size(costs.bytes_per_device * self.devices)} of state, at "
            f"{size(costs.bytes_per_device)} a device, on top of each process's own",
            f"- cores: {max(costs.cores, 0.01):.2f} to score, so {counted(workers, 'worker')}; "
            "and one while training",
            f"- output: {size(costs.scores + costs.forecasts)} a day before compression "
            f"(scores {size(costs.scores)}, forecasts {size(costs.forecasts)})",
        ]

    def without_secrets(self, settings: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
        """Configs get committed, so a password stays out and the comment says where it goes."""
        kept = {}
        for key, value in settings.items():
            if isinstance(value, SecretStr):
                variable = "SENSORCAST_" + "__".join((*path, key)).upper()
                self.comments[path].append(f"The {key} is left out: set {variable}.")
                log.warning("The config leaves the %s out. Set %s to run it.", key, variable)
            elif isinstance(value, dict):
                kept[key] = self.without_secrets(value, (*path, key))
            else:
                kept[key] = value
        return kept


def span(milliseconds: int) -> str:
    units = {"day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1}
    unit = next(unit for unit, length in units.items() if milliseconds >= length)
    count = f"{milliseconds / units[unit]:,.1f}".removesuffix(".0")
    return f"{count} {unit}{'' if count == '1' else 's'}"


def size(count: float) -> str:
    power = min(int(math.log10(max(count, 1)) // 3), 4)
    return f"{float(f'{count / 1000**power:.2g}'):g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
