"""The `replay` command: sends a table's rows to a topic as flat JSON, like a live source."""

import json
import logging
import time
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
import polars as pl
from kafka import KafkaAdminClient, KafkaProducer, errors
from tqdm import tqdm

from stream.batches.base import IntArray
from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.config.base import DAY, SECOND
from stream.errors import UserError
from stream.kafka import (
    MAX_REQUEST_BYTES,
    create_admin_client,
    create_producer,
    create_topics,
    fetch_topic_settings,
    list_input_partitions,
    translate_kafka_errors,
)
from stream.sources.table import ReadingTable
from stream.sources.timestamps import convert_epoch_times

_logger = logging.getLogger(__name__)

#: Bounds the producer's buffer.
_MAX_VALUES_PER_FLUSH = 200_000


def replay_table(table: ReadingTable, config: Config, speed: float | None = None) -> None:
    """Send `table` to the first of `input.topics`.

    `speed` is the ratio of event time to wall-clock time. None sends without delay.
    """
    topic = config.input.topics[0]
    _check_field_names(table, config)
    with translate_kafka_errors(config):
        with create_admin_client(config) as admin:
            topic_settings = _prepare_topic(admin, config)
        use_event_time = _accepts_timestamps(topic_settings, table.time, get_wall_clock_ms())
        if not use_event_time and not config.input.time:
            _report_missing_time_field(config)
        with (
            create_producer(config, **_get_size_limits(topic_settings)) as producer,
            tqdm(total=len(table), unit="row", desc="Sending", disable=None) as progress_bar,
        ):
            max_row_count = max(1, _MAX_VALUES_PER_FLUSH // table.values.shape[1])
            for rows in _schedule_rows(table.time, speed, max_row_count):
                _send_rows(producer, topic, table[rows], config, use_event_time)
                progress_bar.update(rows.stop - rows.start)
    _logger.info("Sent %s rows to %s.", f"{len(table):,}", topic)


def _get_field_names(config: Config) -> tuple[str, ...]:
    """Return the names of the time field and the device fields."""
    return config.input.time or "time", *(config.input.device_fields or ("device",))


def _check_field_names(table: ReadingTable, config: Config) -> None:
    source = config.input
    if source.format != "json" or source.channel or source.fields or source.records:
        _logger.warning("Rows are sent as flat JSON, but `input` specifies a different format.")
    for position, name in enumerate(_get_field_names(config)):
        if name in table.config.channels:
            key = "input.device" if position else "input.time"
            raise UserError(f"Field {name!r} is also a channel name. Set {key} to another name.")


def _report_missing_time_field(config: Config) -> None:
    """Raise if `config` can be used with `run`, which would read the wrong times. Else warn."""
    cause = (
        f"Topic {config.input.topics[0]} would reject or soon delete records that are timestamped "
        "with the rows' times"
    )
    if config.channels or config.groups:
        raise UserError(
            f"{cause}, and without input.time `run` uses record timestamps. "
            "Add `time: time` under `input`."
        )
    _logger.warning("%s, so they get the send time. `run` needs input.time: time.", cause)


def _prepare_topic(admin: KafkaAdminClient, config: Config) -> dict[str, str]:
    """Create the destination topic if it is missing, and return its Kafka settings."""
    topic = config.input.topics[0]
    exists = any(partition.topic == topic for partition in list_input_partitions(admin, config))
    # Retention is based on record timestamps, so any limit could delete old rows at once.
    if not exists and create_topics(admin, {topic: {"configs": {"retention.ms": "-1"}}}):
        _logger.info("Created topic %s with unlimited retention time.", topic)
    settings = fetch_topic_settings(admin, [topic])[topic]
    if "compact" in settings.get("cleanup.policy", ""):
        raise UserError(
            f"Topic {topic} is compacted, so it would retain one row per device. Use another topic."
        )
    return settings


def _accepts_timestamps(topic_settings: dict[str, str], times: IntArray, now_ms: int) -> bool:
    """Return whether the topic accepts, and does not soon delete, records with these `times`."""
    if topic_settings.get("message.timestamp.type") != "CreateTime" or times[0] < 0:
        return False

    def get_limit_ms(name: str) -> float:
        value = int(topic_settings.get(name, -1))
        return value if value >= 0 else np.inf

    max_skew_ms = get_limit_ms("message.timestamp.difference.max.ms")
    # Half of the limit is reserved for the duration of the replay and of its consumers.
    max_age_ms = (
        min(
            get_limit_ms("message.timestamp.before.max.ms"),
            max_skew_ms,
            get_limit_ms("retention.ms"),
        )
        / 2
    )
    max_lead_ms = min(get_limit_ms("message.timestamp.after.max.ms"), max_skew_ms)
    return bool(now_ms - times[0] <= max_age_ms and times[-1] - now_ms <= max_lead_ms)


def _get_size_limits(topic_settings: dict[str, str]) -> dict[str, int]:
    """Return producer settings that keep each batch within the topic's `max.message.bytes`.

    kafka-python fails to split a batch that the broker rejects.
    """
    limit = min(int(topic_settings.get("max.message.bytes", MAX_REQUEST_BYTES)), MAX_REQUEST_BYTES)
    return {"batch_size": limit // 2, "max_request_size": limit}


def _schedule_rows(times: IntArray, speed: float | None, max_row_count: int) -> Iterator[slice]:
    """Yield slices of at most `max_row_count` rows, sleeping until each is due at `speed`."""
    due_seconds = (times - times[0]) / (SECOND * speed) if speed else np.zeros(len(times))
    start_time, start = time.monotonic(), 0
    while start < len(times):
        time.sleep(min(max(0, due_seconds[start] - (time.monotonic() - start_time)), DAY / SECOND))
        due_count = int(np.searchsorted(due_seconds, time.monotonic() - start_time, "right"))
        if (stop := min(due_count, start + max_row_count)) > start:
            yield slice(start, stop)
            start = stop


def _encode_rows(rows: ReadingTable, config: Config) -> list[bytes]:
    """Return a JSON object for each row. Polars writes the shortest digits that round-trip."""
    time_field, *device_fields = _get_field_names(config)
    used_devices, device_index = np.unique(rows.device, return_inverse=True)
    id_parts = [rows.devices[index].split("/", len(device_fields) - 1) for index in used_devices]
    fields = {time_field: _format_times(rows.time, config)}
    for name, parts in zip(device_fields, zip_longest(*id_parts), strict=False):
        encoded_parts = pl.Series([json.dumps(part, ensure_ascii=False) for part in parts])
        fields[name] = encoded_parts.gather(device_index)
    for name in config.input.labels:
        values = [rows.get_device_labels(index).get(name) for index in used_devices]
        encoded_values = [value and json.dumps(value, ensure_ascii=False) for value in values]
        fields.setdefault(name, pl.Series(encoded_values, dtype=pl.String).gather(device_index))
    for name, column in zip(rows.config.channels, rows.values.T, strict=True):
        fields[name] = pl.Series(column, nan_to_null=True)
    members = (
        f"{json.dumps(name, ensure_ascii=False)}:" + column.cast(pl.String)
        for name, column in fields.items()
    )
    bodies = pl.select(pl.concat_str(map(pl.lit, members), separator=",", ignore_nulls=True))
    return ("{" + bodies.to_series() + "}").cast(pl.Binary).to_list()


def _format_times(times: IntArray, config: Config) -> pl.Series:
    """Return epoch milliseconds, or ISO 8601 strings if `run` would misread the numbers."""
    parsed_times = convert_epoch_times(times, config.input.time_unit)
    if not config.input.time_format and np.array_equal(parsed_times, times):
        return pl.Series(times)
    return pl.Series(times).cast(pl.Datetime("ms")).dt.to_string('"%Y-%m-%dT%H:%M:%S%.3fZ"')


def _send_rows(
    producer: KafkaProducer, topic: str, rows: ReadingTable, config: Config, use_event_time: bool
) -> None:
    keys = [rows.devices[index].encode() for index in rows.device.tolist()]
    timestamps: list[Any] = rows.time.tolist() if use_event_time else [None] * len(rows)
    try:
        futures = [
            producer.send(topic, value, key, timestamp_ms=timestamp)
            for value, key, timestamp in zip(
                _encode_rows(rows, config), keys, timestamps, strict=True
            )
        ]
        producer.flush()
        if failed_future := next((future for future in futures if future.failed()), None):
            raise failed_future.exception
    except errors.BrokerResponseError as error:
        if isinstance(error, errors.AuthorizationError):
            raise
        raise UserError(
            f"Topic {topic} rejected a row ({error}). Check the topic's settings."
        ) from None
