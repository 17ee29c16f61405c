"""Messages that Confluent's own serializers wrote, and the registry's access control and TLS."""

import json
import ssl
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.message_factory import GetMessageClass

from stream.consumers.record_batch import get_decoder_input
from stream.errors import UserError
from stream.sources.messages import MessageDecoder, SchemaRegistryUnavailableError
from stream.sources.messages.protobuf_schema import build_file_descriptor
from stream.sources.messages.schema_registry import RegisteredSchema
from testkit.message_formats import (
    SCHEMA_ID,
    encode_base64_decimal,
    encode_confluent_avro,
    make_avro_schema,
    serve_schema_registry,
)
from tests.sources.messages.harness import detect_and_decode
from tests.sources.messages.test_avro import VALID_MESSAGE, make_avro_config, make_record_schema
from tests.windowing.harness import START_MS, decode_messages, list_rejections

TIME = datetime.fromtimestamp(START_MS / 1000, UTC)
SERIALIZER_SETTINGS = {"subject.name.strategy.type": "TOPIC"}
MILLISECONDS = {"type": "long", "logicalType": "timestamp-millis"}


@pytest.fixture
def registry():
    with serve_schema_registry() as registry:
        yield registry


@pytest.fixture
def client(registry):
    with SchemaRegistryClient({"url": registry.url}) as client:
        yield client


def serialize(serializer, document, field=MessageField.VALUE):
    """Return the message as the consumer passes it on: after its schema header, if it has one."""
    context = SerializationContext("readings", field, [])
    payload = serializer(document, context)
    record = SimpleNamespace(value=payload, key=None, headers=context.headers, timestamp=0)
    return get_decoder_input([record])[0][0]


def decode_with_registry(registry, messages, keys=None):
    config, readings, statistics = detect_and_decode(messages, keys, registry={"url": registry.url})
    assert not statistics.rejections
    return config.input.format, readings


@pytest.mark.parametrize("settings", [{}, {"schema.id.serializer": header_schema_id_serializer}])
def test_avro_union_of_soft_deleted_references(registry, client, settings):
    references = []
    for name, channel in (("Pump", "x"), ("Fan", "y")):
        schema = make_record_schema(name, device="string", ts=MILLISECONDS, **{channel: "double"})
        client.register_schema(name, Schema(json.dumps(schema), "AVRO"))
        references.append(SchemaReference(name, name, 1))
    union = Schema('["Pump", "Fan"]', "AVRO", references)
    serializer = AvroSerializer(client, union, conf=SERIALIZER_SETTINGS | settings)
    messages = [serialize(serializer, {"device": "a", "ts": TIME, name: 1.5}) for name in "xy"]
    registry.deleted_paths.add("/subjects/Fan/versions/1")
    expected = [("a", START_MS, name, 1.5) for name in "xy"]
    assert decode_with_registry(registry, messages) == ("avro", expected)


def test_avro_date_as_time_and_unused_invalid_values(registry, client):
    amount = {"type": "fixed", "name": "Amount", "size": 4, "logicalType": "decimal"}
    schema = make_record_schema(
        "Day",
        device="string",
        day={"type": "int", "logicalType": "date"},
        valid_until=MILLISECONDS,
        x=amount | {"precision": 6, "scale": 2},
    )
    serializer = AvroSerializer(client, json.dumps(schema), conf=SERIALIZER_SETTINGS)
    document = {"device": "a", "day": date(2026, 1, 1), "valid_until": 2**63 - 1}
    message = serialize(serializer, document | {"x": Decimal("-1.25")})
    assert decode_with_registry(registry, [message])[1] == [("a", START_MS, "x", -1.25)]


def test_avro_default_of_wrong_type_is_ignored(registry):
    schema = make_avro_schema(["x"])
    schema["fields"][0]["default"] = None
    registry.register(SCHEMA_ID, schema)
    assert decode_with_registry(registry, [VALID_MESSAGE])[1] == [("p1", START_MS, "x", 1.5)]


def test_debezium_in_avro_with_avro_key(registry, client):
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}
    row = make_record_schema("Value", ts="long", x=decimal)
    source = make_record_schema("Source", lsn="long", ts_ms="long")
    envelope = make_record_schema(
        "Envelope", before=["null", row], after=["null", "Value"], source=source, op="string"
    )
    after = {"ts": START_MS * 1000, "x": Decimal("1.50")}
    event = {"before": None, "after": after, "source": {"lsn": 1, "ts_ms": START_MS + 9}, "op": "u"}
    message = serialize(
        AvroSerializer(client, json.dumps(envelope), conf=SERIALIZER_SETTINGS), event
    )
    key_schema = json.dumps(make_record_schema("Key", pump="int"))
    key_serializer = AvroSerializer(client, key_schema, conf=SERIALIZER_SETTINGS)
    key = serialize(key_serializer, {"pump": 4}, MessageField.KEY)
    config, readings, _ = detect_and_decode(
        [message] * 2, [key] * 2, registry={"url": registry.url}, time="ts"
    )
    assert (config.input.format, readings) == ("debezium", [("4", START_MS, "x", 1.5)] * 2)


MOTOR_SOURCE = 'syntax = "proto3"; package plant; message Motor { sint32 rpm = 1; }'
READING_SOURCE = """
syntax = "proto3";
package plant;
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "plant/motor.proto";
// import "commented.proto";
message Unused {}
message Envelope {
  message Reading {
    enum Quality { GOOD = 0; BAD = 1; }
    string device = 1;
    google.protobuf.Timestamp time = 2;
    double zero = 3;
    optional double absent = 4;
    google.protobuf.DoubleValue wrapped = 5;
    Motor motor = 6;
    map<string, int64> counts = 7;
    Quality quality = 8;
  }
}
"""


@pytest.mark.parametrize("is_text", [False, True], ids=["descriptor", "text"])
def test_protobuf_with_imports_nested_type_and_zero_values(registry, client, is_text):
    motor = RegisteredSchema(MOTOR_SOURCE, reference_name="plant/motor.proto")
    file = build_file_descriptor(RegisteredSchema(READING_SOURCE), [motor])
    reading_class = GetMessageClass(file.pool.FindMessageTypeByName("plant.Envelope.Reading"))
    fields = {
        "time": TIME,
        "wrapped": {"value": 1.5},
        "motor": {"rpm": -3},
        "counts": {"in": 2**40},
    }
    serializer = ProtobufSerializer(reading_class, client, SERIALIZER_SETTINGS)
    messages = [
        serialize(serializer, reading_class(device="a", quality=quality, **fields))
        for quality in ("GOOD", "BAD")
    ]
    if is_text:
        registry.entries["/subjects/readings-value/versions/1"]["schema"] = READING_SOURCE
        registry.entries["/subjects/plant%2Fmotor.proto/versions/1"]["schema"] = MOTOR_SOURCE
    expected = {"zero": 0, "wrapped": 1.5, "motor.rpm": -3, "counts.in": 2**40}
    assert decode_with_registry(registry, messages) == (
        "protobuf",
        [("a", START_MS, *item) for item in (*expected.items(), *dict.fromkeys(expected).items())],
    )


def test_protobuf_with_kafka_connect_types(registry):
    source = """
        syntax = "proto3";
        import "confluent/meta.proto";
        import "confluent/type/decimal.proto";
        message Row {
          confluent.type.Decimal x = 1
            [(confluent.field_meta) = {params: [{key: "scale", value: "1"}]}];
        }
    """
    registry.register(1, source, schemaType="PROTOBUF")
    message = b"\0\0\0\0\1\0" + b"\x0a\x05" + b"\x0a\x01\x0f\x18\x01"
    assert decode_with_registry(registry, [message], [b"a"])[1] == [("a", START_MS, "x", 1.5)]


def test_protobuf_map_key_that_is_not_utf8_is_malformed(registry):
    source = 'syntax = "proto2"; message Row { map<string, int32> counts = 1; }'
    registry.register(1, source, schemaType="PROTOBUF")
    message = b"\0\0\0\0\1\0" + b"\x0a\x03\x0a\x01a" + b"\x0a\x03\x0a\x01\xff"
    _, statistics = decode_messages(make_avro_config(registry.url), [message])
    assert list_rejections(statistics) == [(0, "malformed")]


def test_json_schema_decodes_decimals_only_with_registry(registry, client):
    decimal = {
        "title": "org.apache.kafka.connect.data.Decimal",
        "connect.parameters": {"scale": "1"},
    }
    schema = {"title": "Row", "type": "object", "properties": {"x": {"oneOf": [decimal]}}}
    serializer = JSONSerializer(json.dumps(schema), client, conf=SERIALIZER_SETTINGS)
    message = serialize(serializer, {"device": "a", "x": encode_base64_decimal(15), "y": 2})
    expected = [("a", START_MS, "x", 1.5), ("a", START_MS, "y", 2)]
    assert decode_with_registry(registry, [message]) == ("json_schema", expected)
    assert detect_and_decode([message])[1] == expected[1:]


def test_forbidden_subject_is_dead_letter_only_if_others_can_be_read(registry):
    registry.register(SCHEMA_ID, make_avro_schema(["x"]))
    registry.forbidden_paths = {"/subjects", "/schemas/ids/8", "/schemas/ids/9"}
    forbidden, other = (encode_confluent_avro(number, "int", 1) for number in (8, 9))
    decoder = MessageDecoder(make_avro_config(registry.url))
    with pytest.raises(UserError, match="rejected the credentials"):
        decoder.decode([forbidden], [None], [0])
    readings, statistics = decoder.decode([forbidden, VALID_MESSAGE], [None] * 2, [0] * 2)
    assert (len(readings), list_rejections(statistics)) == (1, [(0, "unknown_schema")])
    assert "HTTP 403" in statistics.rejections[0].detail
    registry.failure_status = 403
    with pytest.raises(UserError, match="rejected the credentials"):
        decoder.decode([other], [None], [0])


def test_forbidden_subject_is_dead_letter_if_others_are_listed(registry):
    registry.entries["/subjects"], registry.forbidden_paths = ["other"], {"/schemas/ids/7"}
    _, statistics = decode_messages(make_avro_config(registry.url), [VALID_MESSAGE])
    assert list_rejections(statistics) == [(0, "unknown_schema")]


def test_private_ca_is_accepted_but_chain_and_host_name_are_verified(tmp_path):
    command = "openssl req -new -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=registry -addext subjectAltName=IP:127.0.0.1 -CA ca.pem -CAkey ca.key "
        "-keyout server.key -out server.pem",
    ):
        subprocess.run(
            f"{command} {options}".split(), cwd=tmp_path, check=True, capture_output=True
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with serve_schema_registry(context) as registry:
        registry.register(SCHEMA_ID, make_avro_schema(["x"]))
        trusted = {"ca_file": tmp_path / "ca.pem"}
        assert len(decode_messages(make_avro_config(registry.url, **trusted), [VALID_MESSAGE])[0])
        other_host = registry.url.replace("127.0.0.1", "localhost")
        for config in (make_avro_config(registry.url), make_avro_config(other_host, **trusted)):
            with pytest.raises(SchemaRegistryUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
                decode_messages(config, [VALID_MESSAGE])
