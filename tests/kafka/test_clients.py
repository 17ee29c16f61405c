import pytest

from stream.config import Config
from stream.kafka import clients


@pytest.mark.service
@pytest.mark.parametrize("codec", ["zstd", "lz4", "snappy", "gzip", "none"])
def test_records_are_written_with_configured_codec(broker, codec):
    config = broker.make_config(kafka={"compression": codec})
    broker.create_topic(config.name)
    with clients.create_producer(config) as producer:
        producer.send(config.name, b"1.5," * 1000).get(30)
        assert (producer.config["compression_type"] or "none") == codec
    assert [record.value for record in broker.read_records(config.name)] == [b"1.5," * 1000]


def test_event_hubs_limits_apply_by_default(monkeypatch):
    monkeypatch.setattr(clients.patches, "bootstrap_client", lambda _, settings, timeout: settings)
    config = Config.from_settings({"kafka": {"brokers": "plant.servicebus.invalid:9093"}})
    settings = clients.create_producer(config, max_request_size=2**23)
    assert settings["compression_type"] == "gzip"
    assert settings["max_request_size"] < 1_046_528
    assert settings["request_timeout_ms"] > 20_000
    assert max(settings["connections_max_idle_ms"], settings["metadata_max_age_ms"]) < 240_000
