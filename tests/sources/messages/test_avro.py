import base64
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.config import Config
from stream.errors import UserError
from stream.sources.messages import MessageDecoder, SchemaRegistryUnavailableError
from testkit.message_formats import (
    SCHEMA_ID,
    encode_avro,
    encode_confluent_avro,
    make_avro_schema,
    serve_schema_registry,
)
from tests.sources.messages.strategies import corrupt_message
from tests.windowing.harness import START_MS, decode_messages, list_readings, list_rejections

((VALID_MESSAGE, _),) = encode_avro("p1", START_MS, {"x": 1.5})


@pytest.fixture
def registry():
    with serve_schema_registry() as registry:
        registry.register(SCHEMA_ID, make_avro_schema(["x"]))
        yield registry


def make_avro_config(url, channels=("x",), device="device", **credentials):
    settings = {
        "format": "avro",
        "time": "ts",
        "device": device,
        "registry": {"url": url, **credentials},
    }
    return Config.from_settings({"channels": list(channels), "input": settings})


def make_record_schema(name, **fields):
    field_schemas = [{"name": field, "type": field_type} for field, field_type in fields.items()]
    return {"type": "record", "name": name, "fields": field_schemas}


def test_schemas_are_cached_and_unknown_ids_are_rejected(registry):
    unknown_schema_message = b"\0\0\0\0\x63" + VALID_MESSAGE[5:]
    decoder = MessageDecoder(make_avro_config(registry.url))
    for _ in range(2):
        messages = [
            VALID_MESSAGE,
            unknown_schema_message,
            VALID_MESSAGE[:-1],
            VALID_MESSAGE + b"!",
            b"{}",
            VALID_MESSAGE,
        ]
        readings, statistics = decoder.decode(messages, [None] * 6, [0] * 6)
        assert readings.source_index.tolist() == [0, 5]
        assert list_rejections(statistics) == [
            (1, "unknown_schema"),
            *((index, "malformed") for index in (2, 3, 4)),
        ]
    assert registry.request_count == 2


def test_decodes_references_logical_types_and_keys(registry):
    amount = {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2}
    motor, micros = (
        make_record_schema("Motor", x=amount),
        {"type": "long", "logicalType": "timestamp-micros"},
    )
    registry.entries["/subjects/motor%2Fv/versions/1"] = {"schema": json.dumps(motor)}
    references = [{"name": "Motor", "subject": "motor/v", "version": 1}]
    registry.register(
        8, make_record_schema("Pump", ts=micros, motor="Motor"), references=references
    )
    registry.register(9, "string")
    document = {"ts": START_MS * 1000, "motor": {"x": Decimal("61.25")}}
    value = encode_confluent_avro(8, make_record_schema("Pump", ts=micros, motor=motor), document)
    config = make_avro_config(registry.url, ["motor.x"], device=None)
    readings, _ = decode_messages(config, [value], [encode_confluent_avro(9, "string", "p1")])
    assert list_readings(config, readings) == [("p1", START_MS, "motor.x", 61.25)]


@pytest.mark.parametrize("status", [500, 503, 429, 404, 200])
def test_batch_can_be_retried_after_registry_outage(registry, status):
    decoder, registry.failure_status = MessageDecoder(make_avro_config(registry.url)), status
    with pytest.raises(SchemaRegistryUnavailableError, match=f"HTTP {status}"):
        decoder.decode([VALID_MESSAGE], [None], [0])
    registry.failure_status = None
    assert len(decoder.decode([VALID_MESSAGE], [None], [0])[0]) == 1


def test_stopped_registry_raises_unavailable(registry):
    registry.shutdown()
    registry.server_close()
    with pytest.raises(SchemaRegistryUnavailableError, match="unavailable"):
        decode_messages(make_avro_config(registry.url), [VALID_MESSAGE])


def test_credentials_are_sent_but_never_printed(registry, tmp_path):
    registry.required_authorization = "Basic " + base64.b64encode(b"me:right-secret").decode()
    (tmp_path / "password").write_text("right-secret\n")
    config = make_avro_config(registry.url, username="me", password_file=tmp_path / "password")
    assert len(decode_messages(config, [VALID_MESSAGE])[0]) == 1
    config = make_avro_config(registry.url, username="me", password="wrong-secret")
    with pytest.raises(UserError, match="rejected the credentials") as login_error:
        decode_messages(config, [VALID_MESSAGE])
    with pytest.raises(UserError, match="credentials") as config_error:
        make_avro_config(registry.url.replace("//", "//me:wrong-secret@"))
    assert not isinstance(login_error.value, SchemaRegistryUnavailableError)
    assert "secret" not in f"{login_error.value} {config_error.value}"
    assert "secret" not in f"{config!r} {config.get_explicit_settings()}"


@pytest.mark.parametrize(
    ("schema", "entry_fields", "cause"),
    [
        (make_record_schema("Chain", next=["null", "Chain"]), {}, "recursive"),
        (
            make_record_schema("Many", items={"type": "array", "items": "null"}),
            {},
            "zero-size items",
        ),
        (make_record_schema("Odd", x="no-such-type"), {}, "no-such-type"),
        ({"type": "record"}, {}, "invalid Avro"),
        ("message {", {"schemaType": "PROTOBUF"}, "invalid Protobuf"),
        ('import "../x.proto";', {"schemaType": "PROTOBUF"}, "without a reference"),
        ("<xs:schema/>", {"schemaType": "XSD"}, "XSD, is not supported"),
    ],
)
def test_unsafe_or_invalid_schema_is_rejected(registry, schema, entry_fields, cause):
    registry.register(SCHEMA_ID, schema, **entry_fields)
    (rejection,) = decode_messages(make_avro_config(registry.url), [VALID_MESSAGE])[1].rejections
    assert rejection.reason == "unknown_schema"
    assert cause in rejection.detail


def test_corrupt_messages_do_not_crash_the_decoder(registry):
    decoder = MessageDecoder(make_avro_config(registry.url))

    @given(
        st.lists(
            corrupt_message(VALID_MESSAGE) | st.binary().map(VALID_MESSAGE[:5].__add__), max_size=8
        )
    )
    def check_batch(invalid_messages):
        count = len(invalid_messages) + 1
        readings, _ = decoder.decode(
            [*invalid_messages, VALID_MESSAGE], [None] * count, [0] * count
        )
        assert (readings.source_index[-1], readings.value[-1]) == (len(invalid_messages), 1.5)

    check_batch()


def test_proxy_environment_variables_are_respected(registry, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.invalid")
    with serve_schema_registry() as proxy:
        # A proxy receives the absolute URL as the request path.
        proxy.entries = {registry.url + path: entry for path, entry in registry.entries.items()}
        monkeypatch.setenv("http_proxy", proxy.url)
        assert len(decode_messages(make_avro_config(registry.url), [VALID_MESSAGE])[0]) == 1
        assert (proxy.request_count, registry.request_count) == (1, 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert len(decode_messages(make_avro_config(registry.url), [VALID_MESSAGE])[0]) == 1
        assert (proxy.request_count, registry.request_count) == (1, 1)
