"""Decodes mutated messages under a memory limit, and fails if a decoder crashes or hangs.

    python -m benchmarks.decoder_fuzzing [FORMAT]...

Each batch ends with a valid message, whose readings must not be affected.
"""

import json
import logging
import random
import resource
import signal
import time
import traceback
from pathlib import Path
from typing import Any

import click

from stream.autoconfig.input_detection import detect_input_config
from stream.config import Config
from stream.sources.messages import MessageDecoder
from stream.sources.messages.wire_format import get_schema_prefix
from testkit.message_formats import (
    MESSAGE_ENCODERS,
    StubSchemaRegistry,
    encode_confluent_avro,
    encode_json,
    make_avro_schema,
    register_reading_schemas,
    serve_schema_registry,
)

_START_MS, _BATCH_SIZE, _BATCH_TIMEOUT_SECONDS = 1_767_225_600_000, 50, 5
_FIELD_NAMES = (
    "bn", "bt", "bu", "bv", "bs", "bver", "n", "u", "v", "vs", "vb", "s", "t", "x_", "Messages",
    "MessageType", "Payload", "Value", "Body", "Type", "UaType", "Status", "StatusCode", "Code",
    "Symbol", "SourceTimestamp", "ServerTimestamp", "Timestamp", "PublisherId", "DataSetWriterId",
    "DataSetWriterName", "end_device_ids", "uplink_message", "decoded_payload", "f_port", "result",
    "data", "schema", "payload", "fields", "field", "name", "parameters", "scale", "value",
    "quality", "op", "after", "source", "ts_ms", "$date", "device", "ts", "x", "__time_offset",
)  # fmt: skip
_VALUES = (
    None, True, False, 0, -1, 19, 2**31, 2**64, 10**400, 1.5, 1e308, float("nan"), float("inf"), "",
    "\0", "\ud800", "x" * 300, "AQ==", "c", "d", "ua-keyframe", "Bad", "2026-01-01T00:00:00Z", "{}",
    "org.apache.kafka.connect.data.Decimal", "io.debezium.time.Date", "urn:dev:ow:1", "/1/2/3",
)  # fmt: skip
_PROTOBUF_SOURCE = """
syntax = "proto2";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "confluent/type/decimal.proto";
message Reading {
  optional string device = 1; optional int64 ts = 2; optional double x = 3; optional double y = 4;
  repeated Reading children = 5; map<string, int32> counts = 6;
  optional google.protobuf.Timestamp sent = 7; optional confluent.type.Decimal amount = 8;
  optional google.protobuf.Struct extra = 9;
}
"""
#: Fields 5 to 9.
_PROTOBUF_FIELDS = bytes.fromhex(
    "2a021001 32050a01611001 3a020801 42030a0101 4a090a070a016112022001"
)


def _generate_value(rng: random.Random) -> Any:
    kind, size = rng.random(), rng.randrange(4)
    if kind < 0.15:
        return {rng.choice(_FIELD_NAMES): _generate_value(rng) for _ in range(size)}
    return [_generate_value(rng) for _ in range(size)] if kind < 0.25 else rng.choice(_VALUES)


def _mutate_document(rng: random.Random, document: Any) -> Any:
    if not isinstance(document, dict | list) or not document or rng.random() < 0.08:
        return _generate_value(rng)
    key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if isinstance(document, dict) and rng.random() < 0.25:
        document[rng.choice(_FIELD_NAMES)] = (
            document.pop(key) if rng.random() < 0.3 else _generate_value(rng)
        )
    else:
        document[key] = _mutate_document(rng, document[key])
    return document


def _mutate_message(rng: random.Random, message: bytes) -> bytes:
    prefix = get_schema_prefix(message) if rng.random() < 0.999 else b""
    body = message[len(prefix) :]
    if body.startswith((b"{", b"[")) and rng.random() < 0.8:
        document = json.loads(body)
        for _ in range(rng.randint(1, 6)):
            document = _mutate_document(rng, document)
        return prefix + encode_json(document)
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(body))
        chunk = rng.choice([rng.randbytes(rng.randrange(5)), b"\xff", body[start : start + 9]])
        repeat_count = rng.choices([1, 10, 20_000], [900, 99, 1])[0]
        body = body[:start] + chunk * repeat_count + body[start + rng.randrange(4) :]
    return prefix + body


def _make_seed_message(name: str, registry: StubSchemaRegistry) -> tuple[bytes, bytes | None]:
    """Return a valid value and key. The binary formats get a field of each kind of type."""
    values = {"x": 1.5, "y": 2.5}
    message, key = MESSAGE_ENCODERS[name]("line.p1", _START_MS, values)[0]
    if name == "avro":
        decimal = {"logicalType": "decimal", "precision": 4, "scale": 1}
        fields = {
            "items": ({"type": "array", "items": ["null", "float", "boolean"]}, [None, 1.0, True]),
            "counts": ({"type": "map", "values": "long"}, {"a": 1}),
            "state": ({"type": "enum", "name": "State", "symbols": ["ON"]}, "ON"),
            "day": ({"type": "int", "logicalType": "date"}, 1),
            "amount": ({"type": "bytes", **decimal}, b"\1"),
            "price": ({"type": "fixed", "name": "Price", "size": 2, **decimal}, b"\0\1"),
        }
        schema = make_avro_schema(list(values))
        schema["fields"] += [{"name": field, "type": kind} for field, (kind, _) in fields.items()]
        registry.register(1, schema)
        document = {field: value for field, (_, value) in fields.items()}
        document |= {"device": "p1", "ts": _START_MS, **values}
        return encode_confluent_avro(1, schema, document), key
    if name == "protobuf":
        registry.register(2, _PROTOBUF_SOURCE, schemaType="PROTOBUF")
        return b"\0\0\0\0\2" + message[5:] + _PROTOBUF_FIELDS, key
    return message, key


def _fuzz_format(
    name: str, registry: StubSchemaRegistry, seconds: float, rng: random.Random
) -> int:
    """Print the number of messages, and return the number of distinct failures."""
    message, key = _make_seed_message(name, registry)
    base_config = Config.from_settings({"input": {"registry": {"url": registry.url}}})
    decoder = MessageDecoder(detect_input_config([message], [key], [_START_MS], base_config))
    deadline, message_count, failures = time.monotonic() + seconds, 0, set()
    while time.monotonic() < deadline:
        values = [_mutate_message(rng, message) for _ in range(_BATCH_SIZE)] + [message]
        keys = [_mutate_message(rng, key or b"p1") for _ in range(_BATCH_SIZE)] + [key]
        message_count += _BATCH_SIZE
        signal.setitimer(signal.ITIMER_PROF, _BATCH_TIMEOUT_SECONDS)
        try:
            readings, _ = decoder.decode(values, keys, [_START_MS] * len(values))
            assert 1.5 in readings.value[readings.source_index == _BATCH_SIZE]
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (failure := (type(error), frame.filename, frame.lineno)) not in failures:
                failures.add(failure)
                traceback.print_exc(-4)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{name}: {message_count:,} messages, {len(failures)} distinct failures", flush=True)
    return len(failures)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MESSAGE_ENCODERS)))
@click.option("--seconds", default=120.0, show_default=True, help="For each format.")
@click.option("--megabytes", default=512, show_default=True, help="Memory beyond the imports.")
@click.option("--seed", default=0, show_default=True)
def main(names: tuple[str, ...], seconds: float, megabytes: int, seed: int) -> None:
    logging.disable()
    with serve_schema_registry() as registry:
        register_reading_schemas(registry, ["x", "y"])
        # Thread pools reserve address space on first use, so the limit is set after one run.
        _fuzz_format("flat", registry, 0.01, random.Random(seed))
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + megabytes * 2**20,) * 2)
        failure_count = sum(
            _fuzz_format(name, registry, seconds, random.Random(seed))
            for name in names or MESSAGE_ENCODERS
        )
    if failure_count:
        raise click.ClickException(f"{failure_count} distinct failures")


if __name__ == "__main__":
    main()
