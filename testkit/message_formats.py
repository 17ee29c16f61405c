"""Encoders of a row in each message format, and a stub schema registry."""

import json
import struct
import threading
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from ssl import SSLContext
from typing import Any
from urllib.parse import parse_qs, unquote
from uuid import UUID

import fastavro

ChannelValueMap = dict[str, float]
#: A value and a key.
EncodedMessage = tuple[bytes, bytes | None]
SCHEMA_ID, _PROTOBUF_SCHEMA_ID, _JSON_SCHEMA_ID = 7, 107, 207


def encode_json(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _format_iso_time(time: int) -> str:
    return datetime.fromtimestamp(time / 1000, UTC).isoformat().replace("+00:00", "Z")


def encode_flat(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [(encode_json({"device": device, "ts": time, **values}), None)]


def encode_nested(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [(encode_json({"ts": time, "values": values}), device.encode())]


def encode_nested_array(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [(encode_json([{"ts": time, "values": values}]), device.encode())]


def encode_one_reading(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [
        (
            encode_json(
                {"device": device, "tag": name, "value": value, "ts": _format_iso_time(time)}
            ),
            None,
        )
        for name, value in values.items()
    ]


def _make_telegraf_metric(device: str, time: int, values: ChannelValueMap) -> dict[str, Any]:
    return {"name": "pump", "tags": {"device": device}, "fields": values, "timestamp": time // 1000}


def encode_telegraf(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [(encode_json(_make_telegraf_metric(device, time, values)), None)]


def encode_telegraf_batch(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [(encode_json({"metrics": [_make_telegraf_metric(device, time, values)]}), None)]


def encode_connect(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    fields = [{"type": "double", "field": name} for name in values]
    schema = {"type": "struct", "fields": [{"type": "int64", "field": "ts"}, *fields]}
    key = {"schema": {"type": "string"}, "payload": device}
    return [(encode_json({"schema": schema, "payload": {"ts": time, **values}}), encode_json(key))]


def encode_kepware(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    tags = [{"id": f"{device}.{name}", "v": v, "q": True, "t": time} for name, v in values.items()]
    return [(encode_json({"timestamp": time + 250, "values": tags}), None)]


def encode_prometheus(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    samples = [
        {"timestamp": _format_iso_time(time), "value": repr(value), "name": name}
        | {"labels": {"__name__": name, "instance": device, "job": "pumps"}}
        for name, value in values.items()
    ]
    return [(encode_json(sample), None) for sample in samples]


def encode_influx(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    fields = ",".join(f"{name}={value!r}" for name, value in values.items())
    return [(f"pump,device={device} {fields} {time * 10**6}\n".encode(), None)]


def make_avro_schema(channels: list[str]) -> dict[str, Any]:
    fields = [
        {"name": "device", "type": "string"},
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        *({"name": name, "type": ["null", "double"]} for name in channels),
    ]
    return {"type": "record", "name": "Reading", "fields": fields}


def encode_confluent_avro(schema_id: int, schema: Any, document: Any) -> bytes:
    body = BytesIO()
    fastavro.schemaless_writer(body, schema, document)
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


def encode_avro(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    document = {"device": device, "ts": time, **values}
    return [(encode_confluent_avro(SCHEMA_ID, make_avro_schema(list(values)), document), None)]


def _encode_varint(number: int) -> bytes:
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + _encode_varint(number >> 7)
    )


def encode_protobuf(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    """Encode the message type of `register_reading_schemas`, whose message index is 0."""
    body = b"\x0a" + _encode_varint(len(device)) + device.encode() + b"\x10" + _encode_varint(time)
    for number, value in enumerate(values.values(), 3):
        body += _encode_varint(number << 3 | 1) + struct.pack("<d", value)
    return [(b"\0" + _PROTOBUF_SCHEMA_ID.to_bytes(4) + b"\0" + body, None)]


def encode_json_schema(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    return [(b"\0" + _JSON_SCHEMA_ID.to_bytes(4) + encode_flat(device, time, values)[0][0], None)]


def register_reading_schemas(registry: StubSchemaRegistry, channels: list[str]) -> None:
    """Register the schemas of the encoders that need the registry."""
    fields = "".join(f"double {name} = {number};" for number, name in enumerate(channels, 3))
    source = f'syntax = "proto3"; message Reading {{ string device = 1; int64 ts = 2; {fields} }}'
    registry.register(SCHEMA_ID, make_avro_schema(channels))
    registry.register(_PROTOBUF_SCHEMA_ID, source, schemaType="PROTOBUF")
    registry.register(_JSON_SCHEMA_ID, {"type": "object"}, schemaType="JSON")


def encode_senml(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    first, *others = ({"n": name, "u": "Cel", "v": value} for name, value in values.items())
    return [(encode_json([{"bn": f"{device}:", "bt": time / 1000, **first}, *others]), None)]


def encode_opcua(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    source_time = _format_iso_time(time)
    data_set = {
        "DataSetWriterId": device,
        "SequenceNumber": time // 1000 % 2**16,
        "MetaDataVersion": {"MajorVersion": 1, "MinorVersion": 2},
        "Timestamp": _format_iso_time(time + 250),
        "MessageType": "ua-deltaframe",
        "Payload": {
            name: {"Value": v, "SourceTimestamp": source_time} for name, v in values.items()
        },
    }
    header = {"MessageId": str(time), "MessageType": "ua-data", "PublisherId": "gateway"}
    return [(encode_json(header | {"Messages": [data_set]}), None)]


def encode_things_stack(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    uplink = {
        "f_port": 2,
        "f_cnt": time // 1000 % 2**16,
        "frm_payload": "AQIDBA==",
        "decoded_payload": values,
        "rx_metadata": [{"gateway_ids": {"gateway_id": "roof"}, "rssi": -80, "snr": 6.5}],
        "settings": {"data_rate": {"lora": {"bandwidth": 125000}}, "frequency": "868100000"},
    }
    ids = {"device_id": device, "application_ids": {"application_id": "pumps"}}
    message = {
        "end_device_ids": ids,
        "received_at": _format_iso_time(time),
        "uplink_message": uplink,
    }
    return [(encode_json(message), None)]


def encode_base64_decimal(unscaled: int) -> str:
    return b64encode(unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)).decode()


def encode_debezium(device: str, time: int, values: ChannelValueMap) -> list[EncodedMessage]:
    """Encode an update of a table with one row per device, in a Connect envelope."""
    columns = [
        {"type": "string", "field": "device"},
        {"type": "int64", "name": "io.debezium.time.MicroTimestamp", "field": "ts"},
        *({"type": "double", "optional": True, "field": name} for name in values),
    ]
    structs = [{"type": "struct", "fields": columns, "field": name} for name in ("before", "after")]
    event = {
        "before": {"device": device, "ts": (time - 1000) * 1000, **dict.fromkeys(values, 0)},
        "after": {"device": device, "ts": time * 1000, **values},
        "source": {"connector": "postgresql", "ts_ms": time + 250, "table": "pumps", "lsn": time},
        "op": "u",
        "ts_ms": time + 300,
    }
    envelope = {"schema": {"type": "struct", "fields": structs}, "payload": event}
    return [(encode_json(envelope), encode_json({"device": device}))]


#: The encoders whose messages need `register_reading_schemas`.
REGISTRY_FORMATS = ("avro", "protobuf", "json_schema")
MESSAGE_ENCODERS: dict[str, Callable[[str, int, ChannelValueMap], list[EncodedMessage]]] = {
    encoder.__name__.removeprefix("encode_"): encoder
    for encoder in (
        encode_flat,
        encode_nested,
        encode_nested_array,
        encode_one_reading,
        encode_telegraf,
        encode_telegraf_batch,
        encode_connect,
        encode_kepware,
        encode_prometheus,
        encode_influx,
        encode_avro,
        encode_protobuf,
        encode_json_schema,
        encode_senml,
        encode_opcua,
        encode_things_stack,
        encode_debezium,
    )
}


class StubSchemaRegistry(HTTPServer):
    """Serves `entries` by path. It can require an Authorization header, or fail with a status."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _RegistryRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.entries: dict[str, Any] = {}
        self.required_authorization: str | None = None
        self.failure_status: int | None = None
        self.forbidden_paths: set[str] = set()
        #: Entries that exist only with `deleted=true`.
        self.deleted_paths: set[str] = set()
        self.request_count = 0

    def register(self, schema_id: int, schema: Any, **entry_fields: Any) -> None:
        is_source = entry_fields.get("schemaType") == "PROTOBUF"
        entry = {"schema": schema if is_source else json.dumps(schema), **entry_fields}
        self.entries[f"/schemas/ids/{schema_id}"] = entry


class _RegistryRequestHandler(BaseHTTPRequestHandler):
    server: StubSchemaRegistry

    def do_GET(self) -> None:
        registry = self.server
        registry.request_count += 1
        path, _, query = self.path.partition("?")
        entry = registry.entries.get(path)
        if path in registry.deleted_paths and parse_qs(query).get("deleted") != ["true"]:
            entry = None
        status, body = (200, entry) if entry else (404, {"error_code": 40403})
        if path in registry.forbidden_paths:
            status, body = 403, {"error_code": 40301}
        if (
            registry.required_authorization
            and self.headers["Authorization"] != registry.required_authorization
        ):
            status, body = 401, {"error_code": 401}
        if registry.failure_status:
            status, body = registry.failure_status, {}
        self._send_json(status, body)

    def do_POST(self) -> None:
        """Register or look up a schema, as Confluent's serializers do. Each has one version."""
        subject, entries = self.path.partition("?")[0].split("/")[2], self.server.entries
        schema_id = 1000 + len(entries)
        entry = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        entry |= {"id": schema_id, "guid": str(UUID(int=schema_id))}
        entry |= {"subject": unquote(subject), "version": 1}
        entry = entries.setdefault(f"/subjects/{subject}/versions/1", entry)
        entries[f"/schemas/ids/{entry['id']}"] = entries[f"/schemas/guids/{entry['guid']}"] = entry
        self._send_json(200, entry)

    def _send_json(self, status: int, body: Any) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(encode_json(body))

    def log_message(self, *_: Any) -> None:
        """Suppress the request log."""


@contextmanager
def serve_schema_registry(tls_context: SSLContext | None = None) -> Iterator[StubSchemaRegistry]:
    with StubSchemaRegistry() as registry:
        if tls_context:
            registry.socket = tls_context.wrap_socket(registry.socket, server_side=True)
            registry.url = registry.url.replace("http:", "https:")
        threading.Thread(target=registry.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield registry
        finally:
            registry.shutdown()
