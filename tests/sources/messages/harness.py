"""Decodes messages with the config that `init` infers for them."""

from stream.autoconfig.input_detection import detect_input_config
from stream.config import Config
from testkit.message_formats import encode_json
from tests.windowing.harness import START_MS, decode_messages, list_readings


def detect_and_decode(documents, keys=None, notes=None, **input_settings):
    """Return the config, the readings with None for a masked value, and the statistics."""
    values = [item if isinstance(item, bytes) else encode_json(item) for item in documents]
    keys, timestamps = keys or [None] * len(values), [START_MS] * len(values)
    config = Config.from_settings({"input": input_settings})
    config = detect_input_config(values, keys, timestamps, config, notes)
    readings, statistics = decode_messages(config, values, keys)
    rows = [(*ids, None if v != v else v) for *ids, v in list_readings(config, readings)]
    return config, rows, statistics
