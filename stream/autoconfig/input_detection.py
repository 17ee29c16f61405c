"""Infers the `input` settings and the channels from a sample of a topic."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from stream.autoconfig.channel_detection import detect_channels, detect_layout, detect_quality
from stream.autoconfig.device_detection import detect_device, detect_labels
from stream.autoconfig.field_heuristics import (
    FieldValues,
    collect_field_values,
    find_measurement_paths,
    is_time_field,
)
from stream.autoconfig.record_sample import RecordSample
from stream.autoconfig.series_separation import SeriesSeparator
from stream.batches.readings import InputStatistics
from stream.config import Config
from stream.config.input import InputConfig
from stream.errors import UserError
from stream.sources import field_names
from stream.sources.field_names import find_path
from stream.sources.messages import MessageDecoder
from stream.sources.messages.connect import unwrap_connect_envelope
from stream.sources.messages.format_detection import detect_message_format
from stream.sources.messages.formats import MESSAGE_FORMATS, apply_field_presets
from stream.sources.messages.formats.debezium import COMMIT_TIME_FIELD
from stream.sources.messages.parser import MessageParser, RawMessages
from stream.sources.messages.records import extract_records


def detect_input_config(
    values: RawMessages,
    keys: RawMessages,
    timestamps: Sequence[int],
    config: Config,
    notes: list[str] | None = None,
) -> Config:
    """Return `config` with its unset `input` settings and `channels` inferred from the sample.

    Comments for the user are appended to `notes`.
    """
    notes = [] if notes is None else notes
    is_device_explicit = bool({"device", "default_device"} & config.input.model_fields_set)
    if not any(values):
        raise UserError("The topic has no messages from which to infer a format. Send some first.")
    config = config.with_defaults(
        {"input": {"format": detect_message_format(values, config.input)}}
    )
    parser, statistics = MessageParser(config.input), InputStatistics()
    documents = parser.parse_values(values, statistics)
    if not MESSAGE_FORMATS[config.input.format].field_presets:
        config = config.with_defaults({"input": _detect_records_path(documents, config.input)})
    records = extract_records(documents, apply_field_presets(config.input).records, statistics)
    if not records.items:
        raise _make_unusable_sample_error(statistics)
    record_keys = [parser.parse_key(keys[index]) for index in records.origin.tolist()]
    sample = RecordSample(records, record_keys)
    # Each returns the settings that it infers, given those that are known.
    for detect_settings in (_detect_time, detect_layout, detect_quality, detect_device):
        settings = detect_settings(sample, apply_field_presets(config.input))
        config = config.with_defaults({"input": settings})
    separator = SeriesSeparator(records, record_keys, timestamps, is_device_explicit, notes)
    config = separator.separate_series(config)
    if "labels" not in config.input.model_fields_set:
        devices = separator.resolve_records(config).device_index
        config = config.with_defaults({"input": detect_labels(sample, config, devices)})
    if not config.channels:
        known = apply_field_presets(config.input)
        config = config.with_defaults(detect_channels(sample, known, notes))
    readings, statistics = MessageDecoder(config).decode(values, keys, timestamps)
    if not len(readings):
        raise _make_unusable_sample_error(statistics)
    return config


def _make_unusable_sample_error(statistics: InputStatistics) -> UserError:
    causes = Counter(rejection.detail for rejection in statistics.rejections).most_common(1)
    cause = causes[0][0] if causes else "none has a configured channel"
    return UserError(f"No message in the sample is usable: {cause}")


def _detect_records_path(documents: list[Any], input_config: InputConfig) -> dict[str, Any]:
    """Return `records`: the first array of objects with more numbers inside it than outside."""

    def count_measurements(fields: FieldValues) -> int:
        return sum(len(fields[path]) for path in find_measurement_paths(fields, input_config))

    outer_fields = collect_field_values(map(unwrap_connect_envelope, documents))
    outer_count = count_measurements(outer_fields)
    for path, values in outer_fields.items():
        items = (item for value in values if type(value) is list for item in value)
        if count_measurements(collect_field_values(items)) > outer_count:
            return {"records": path}
    return {}


def _detect_time(sample: RecordSample, known: InputConfig) -> dict[str, Any]:
    """Return `time`: a field with a timestamp's name, or else with the most distinct times."""
    if known.time:
        return {}
    fields, names = sample.fields, field_names.TIMESTAMP
    paths = [path for path in fields if path not in known.ignore]
    time_paths = [path for path in paths if is_time_field(path, fields[path], known)]
    # A row's own time precedes its commit time, unless it is constant, as a creation date is.
    if any(path != COMMIT_TIME_FIELD and _varies_per_key(sample, path) for path in time_paths):
        time_paths = [path for path in time_paths if path != COMMIT_TIME_FIELD]
    named_path = find_path(time_paths, names)
    time_path = named_path or max(
        time_paths, key=lambda path: len(set(map(str, fields[path]))), default=None
    )
    unparsed_path = find_path(paths, names if time_path else (*names, "date"))
    if unparsed_path and not named_path:
        raise UserError(
            f"Cannot infer the time format of `{unparsed_path}`, which has values such as "
            f"{str(fields[unparsed_path][0])[:40]!r}. Specify it, as in "
            "--set 'input.time_format=\"%d/%m/%Y %H:%M:%S\"' or --set input.time_unit=ms, "
            "or add the field to input.ignore to use the Kafka records' timestamps."
        )
    return {"time": time_path} if time_path else {}


def _varies_per_key(sample: RecordSample, path: str) -> bool:
    pairs = set(zip(sample.keys, map(str, sample.records.get_column(path)), strict=True))
    return len(pairs) > 1.5 * len(set(sample.keys)) or len(pairs) == len(sample.keys)
